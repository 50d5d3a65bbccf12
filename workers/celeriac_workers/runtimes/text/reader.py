"""Turn a job's input into token ids that the model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.networks.choice import sample_tokens
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.checks import (
    BOOLEAN,
    STRING,
    Check,
    checked_options,
    integer,
    list_of,
    member_warnings,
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

OPTIONS = {"prefix": STRING, "truncate": BOOLEAN}


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    warnings: tuple[str, ...] = ()
    types: list[int] | None = None
    """Which text of a pair each token belongs to, if the tokenizer tells its model."""

    @property
    def length(self) -> int:
        return len(self.tokens)


class Reader:
    """Applies `prefix`, `max_input_tokens` and `truncate`, and checks the model's other options."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: Mapping[str, Any],
        other_options: Mapping[str, Check] | None = None,
    ) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary_size = checkpoint.vocabulary_size
        own = {**OPTIONS, "max_input_tokens": limit_check(checkpoint)}
        options = checked_options(options, {**own, **(other_options or {})})
        self.prefix: str = options.get("prefix", "")
        self._truncate: bool = options.get("truncate", True)
        self.max_tokens: int = options.get("max_input_tokens") or default_limit(checkpoint)

    def read(
        self, input: Any, room: int | None = None, lead: str = "", truncate: bool = True
    ) -> Prompt:
        """`room` lowers the limit on tokens for this input. `lead` goes before even the prefix."""
        limit = self.max_tokens if room is None else min(room, self.max_tokens)
        texts, warnings = [text_of(input)], member_warnings(input)
        return self._read(texts, lead + self.prefix, warnings, limit, truncate)

    def read_texts(self, texts: Sequence[str], prefix: str, warnings: tuple[str, ...]) -> Prompt:
        """One text, or a pair, of which the longer is cut first."""
        return self._read(texts, prefix, warnings, self.max_tokens, truncate=True)

    def _read(
        self,
        whole: Sequence[str],
        prefix: str,
        warnings: tuple[str, ...],
        limit: int,
        truncate: bool,
    ) -> Prompt:
        texts = [clip(text, limit, self._tokenizer.truncation_side) for text in whole]
        truncated = texts != list(whole)
        texts[0] = prefix + texts[0]
        tokens, types = self._encode(texts, limit + 1)
        truncated |= len(tokens) > limit
        if truncated and not (truncate and self._truncate):
            raise too_long(limit)
        if len(tokens) > limit:
            tokens, types = self._encode(texts, limit)
        return Prompt(tokens, (*warnings, "input_truncated") if truncated else warnings, types)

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

    def tokenize(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        return self._encode([text], limit, add_special_tokens)[0]

    def _encode(
        self, texts: Sequence[str], limit: int, add_special_tokens: bool = True
    ) -> tuple[list[int], list[int] | None]:
        check_unicode(texts)
        # As a batch, since the tokenizer would otherwise drop a second text that is empty.
        encoded = self._tokenizer(
            *([text] for text in texts),
            add_special_tokens=add_special_tokens,
            truncation=True,
            max_length=limit,
            return_attention_mask=False,
        )
        (tokens,), (types,) = encoded["input_ids"], encoded.get("token_type_ids", [None])
        check_tokens(tokens, self._vocabulary_size)
        return tokens, types


def sample_texts(tokenizer: Any) -> tuple[str, str]:
    """A long and a short one for a check at load, in words that any vocabulary knows."""
    long, short = (
        tokenizer.decode(sample_tokens(count, tokenizer.vocab_size), skip_special_tokens=True)
        for count in (13, 3)
    )
    return f"{long} {EXAMPLES[0]}", f"{short} Yes."


def clip(text: str, limit: int, side: str) -> str:
    """Cuts off at that side what could not fit in `limit` tokens."""
    length = limit * CHARACTERS_PER_TOKEN
    return text[-length:] if side == "left" else text[:length]


def check_unicode(texts: Sequence[str]) -> None:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError:
        raise InvalidInput("The input is not valid Unicode: it has a lone surrogate.") from None


def check_tokens(tokens: list[int], vocabulary_size: float) -> None:
    if not tokens:
        raise InvalidInput("The input is empty.")
    if max(tokens) >= vocabulary_size:
        raise InvalidInput("The input holds a special token that the model doesn't know.")


def too_long(limit: int) -> InvalidInput:
    return InvalidInput(f"The input is too long: this model takes up to {limit} tokens.")


def limit_check(checkpoint: Checkpoint) -> Check:
    """Of the option `max_input_tokens`."""
    shortest = checkpoint.tokenizer.num_special_tokens_to_add() + 1
    return integer(shortest, checkpoint.positions or MAX_INPUT_TOKENS)


def default_limit(checkpoint: Checkpoint) -> int:
    trained_length = checkpoint.tokenizer.model_max_length
    if checkpoint.positions is not None:
        return int(min(checkpoint.positions, trained_length))
    # A tokenizer without a limit reports an astronomical one.
    return int(trained_length) if trained_length <= MAX_INPUT_TOKENS else DEFAULT_INPUT_TOKENS
