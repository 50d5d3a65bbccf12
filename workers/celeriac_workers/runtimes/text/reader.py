"""Turn a job's input into token ids that the model can take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Annotated
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.checks import (
    BOOLEAN,
    STRING,
    Check,
    checked_options,
    integer,
    list_of,
    text_of,
)

EXAMPLES = (
    "The harbour reopened on Monday after a week of storms.",
    "The council has approved a new library beside the railway station. Building starts in "
    "spring and should take two years, during which the old branch stays open.",
)

# The most that a model with relative positions may be set to read, and what it reads by default
# when its tokenizer names no limit either.
MAX_INPUT_TOKENS = 16_384
DEFAULT_INPUT_TOKENS = 512

# Tokenizing megabytes would stall every other job. Prose has about four characters a token, so a
# cut at this many leaves more than the model can take.
CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    warnings: tuple[str, ...] = ()

    def with_warnings(self, output: Any) -> Any:
        """The output as `Predictor.predict` returns it."""
        return Annotated(output, self.warnings) if self.warnings else output


class Reader:
    """Applies `prefix`, `max_input_tokens` and `truncate`, and checks the model's other options."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: Mapping[str, Any],
        trained_length: int | None = None,
        lower_case: bool = False,
        other_options: Mapping[str, Check] | None = None,
    ) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._lower_case = lower_case
        self._vocabulary_size = checkpoint.vocabulary_size
        shortest = self._tokenizer.num_special_tokens_to_add() + 1
        longest = checkpoint.positions or MAX_INPUT_TOKENS
        own = {
            "prefix": STRING,
            "truncate": BOOLEAN,
            "max_input_tokens": integer(shortest, longest),
        }
        options = checked_options(options, {**own, **(other_options or {})})
        self.prefix: str = options.get("prefix", "")
        self._truncate: bool = options.get("truncate", True)
        self.max_tokens: int = options.get("max_input_tokens") or _default_limit(
            checkpoint.positions, trained_length or self._tokenizer.model_max_length
        )

    def read(
        self, input: Any, room: int | None = None, lead: str = "", truncate: bool = True
    ) -> Prompt:
        """`room` lowers the limit on tokens for this input. `lead` goes before even the prefix."""
        limit = self.max_tokens if room is None else min(room, self.max_tokens)
        whole = text_of(input)
        text = self._clip(whole, limit * CHARACTERS_PER_TOKEN)
        truncated, text = len(text) < len(whole), lead + self.prefix + text
        tokens = self.tokenize(text, limit + 1)
        truncated |= len(tokens) > limit
        if truncated and not (truncate and self._truncate):
            raise too_long(limit)
        if len(tokens) > limit:
            tokens = self.tokenize(text, limit)
        return Prompt(tokens, ("input_truncated",) if truncated else ())

    def read_token_ids(self, input: dict[str, Any], limit: int) -> Prompt:
        """They are taken as they are, and never cut."""
        tokens = input["token_ids"]
        if self.prefix or len(input) > 1:
            raise InvalidInput('"token_ids" go with no other member, to a model with no prefix.')
        if isinstance(tokens, list) and len(tokens) > limit:
            raise too_long(limit)
        check = list_of(integer(0, self._vocabulary_size - 1), limit)
        if not check.accepts(tokens):
            raise InvalidInput(f'"token_ids" must be {check.expected}.')
        return Prompt(list(tokens))

    def _clip(self, text: str, length: int) -> str:
        return text[-length:] if self._tokenizer.truncation_side == "left" else text[:length]

    def tokenize(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidInput("The input is not valid Unicode: it has a lone surrogate.") from None
        tokens: list[int] = self._tokenizer.encode(
            text.lower() if self._lower_case else text,
            add_special_tokens=add_special_tokens,
            truncation=True,
            max_length=limit,
        )
        if not tokens:
            raise InvalidInput("The input is empty.")
        if max(tokens) >= self._vocabulary_size:
            raise InvalidInput("The input holds a special token that the model doesn't know.")
        return tokens


def too_long(limit: int) -> InvalidInput:
    return InvalidInput(f"The input is too long: this model takes up to {limit} tokens.")


def _default_limit(positions: int | None, trained_length: int) -> int:
    if positions is not None:
        return min(positions, trained_length)
    # A tokenizer without a limit reports an astronomical one.
    return trained_length if trained_length <= MAX_INPUT_TOKENS else DEFAULT_INPUT_TOKENS
