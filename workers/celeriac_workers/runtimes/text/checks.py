"""Checks of the JSON values in a job's input and params and a model's options."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from celeriac.errors import ConfigError, InvalidInput

PAIR = "text_pair"
# They come with the text when a generator's or a transcriber's output feeds the next model.
OUTPUT_MEMBERS = frozenset(
    {"tokens", "finish_reason", "texts", "logprobs", "reasoning"}
    | {"language", "duration_s", "segments"}
)


@dataclass(frozen=True)
class Check:
    expected: str
    """Completes the sentence "It must be ..."."""
    accepts: Callable[[Any], bool]


BOOLEAN = Check("true or false", lambda value: isinstance(value, bool))
STRING = Check("a string", lambda value: isinstance(value, str))


def integer(low: int, high: int) -> Check:
    return Check(
        f"an integer from {low} to {high}",
        lambda value: type(value) is int and low <= value <= high,
    )


def number(low: float, high: float) -> Check:
    return Check(
        f"a number from {low:g} to {high:g}",
        lambda value: type(value) in (int, float) and low <= value <= high,
    )


def list_of(item: Check, longest: int) -> Check:
    return Check(
        f"a list of 1 to {longest} items, each {item.expected}",
        lambda value: (
            isinstance(value, list) and 0 < len(value) <= longest and all(map(item.accepts, value))
        ),
    )


def text_of(input: Any, refused: Collection[str] = (PAIR,)) -> str:
    """`refused` are members that are part of the question: an answer without them is wrong."""
    text = input.get("text") if isinstance(input, dict) else input
    if not isinstance(text, str):
        raise InvalidInput('The input must be a string, or an object with a string in "text".')
    if others := _beside_text(input).intersection(refused):
        raise InvalidInput(f'This model can\'t take "{min(others)}" beside "text".')
    return text


def member_warnings(input: Any, also_read: Collection[str] = ()) -> tuple[str, ...]:
    """For members that the model leaves unread, such as a row's id or a misspelt name."""
    unread = _beside_text(input).difference(also_read, OUTPUT_MEMBERS)
    return ("input_members_ignored",) if unread else ()


def _beside_text(input: Any) -> set[str]:
    members = input.items() if isinstance(input, dict) and "text" in input else ()
    return {name for name, value in members if value is not None} - {"text"}


def checked_params(params: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """The params that are not null. Raises `InvalidInput` for the first bad one."""
    return _checked(params, checks, "param", InvalidInput)


def checked_options(options: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """The options that are not null. Raises `ConfigError` for the first bad one."""
    return _checked(options, checks, "option", ConfigError)


def _checked(
    values: Mapping[str, Any], checks: Mapping[str, Check], noun: str, error: type[Exception]
) -> dict[str, Any]:
    for name, value in values.items():
        if name not in checks:
            shown = str(name)[:60]
            raise error(f"Unknown {noun} {shown!r}. {_hint(shown, sorted(checks))}")
        if value is not None and not checks[name].accepts(value):
            raise error(f"The {noun} {name!r} must be {checks[name].expected}.")
    return {name: value for name, value in values.items() if value is not None}


def _hint(name: str, known: list[str]) -> str:
    if nearest := get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"This model takes {', '.join(known) or 'none'}."
