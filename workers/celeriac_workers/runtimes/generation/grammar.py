"""Hold an answer to a JSON schema while it is generated, with llguidance."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from celeriac.errors import InvalidInput

# Where any whitespace is allowed, a small model can write nothing else until its limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    """Follows one sequence through a grammar. At its end, only an end token is allowed."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def copy(self) -> "Matcher":
        return Matcher(self._state.deep_copy())

    def advance(self, token: int) -> None:
        self._state.consume_token(token)

    def constrain(self, scores: Tensor) -> None:
        """In place. Where other rules have banned all that the grammar allows, it wins."""
        by_token = torch.frombuffer(bytearray(self._state.compute_logit_bias()), dtype=torch.uint8)
        is_banned = (by_token[: len(scores)] == 0).to(scores.device)
        scores.clamp_(min=torch.finfo(scores.dtype).min / 2**16).masked_fill_(is_banned, -math.inf)

    def check(self, tokens: Sequence[int]) -> None:
        """A grammar that meets one of llguidance's limits ends its sequence early."""
        state = self._state.deep_copy()
        state.consume_tokens(list(tokens))
        if state.is_error() or not state.is_accepting():
            raise InvalidInput(
                "The answer could not be held to its schema, which is too complex, or needs "
                "characters that this model can't write."
            )


class Grammars:
    """For one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._end_tokens = end_tokens

    def for_value(self, schema: Mapping[str, Any]) -> Matcher:
        return self._compile(f"start: {_json(schema)}", "The param 'json_schema'")

    def for_call(self, parameters: Mapping[str, Mapping[str, Any]]) -> Matcher:
        """`{"name": ..., "arguments": ...}`, given each function's schema by its name."""
        calls = [
            json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') + f' {_json(schema)} "}}"'
            for name, schema in parameters.items()
        ]
        return self._compile(f"start: {' | '.join(calls)}", 'A tool\'s "parameters"')

    def _compile(self, grammar: str, subject: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        state = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if state.is_error():
            cause = state.get_error().partition("\n")[0].partition("): ")
            raise InvalidInput(f"{subject} can't be enforced: {cause[2] or cause[0]:.300}")
        return Matcher(state)

    @cached_property
    def _vocabulary(self) -> Any:
        """Takes up to a second, which a model that never meets a schema is spared."""
        from llguidance.hf import from_tokenizer

        size = max(self._vocabulary_size, len(self._tokenizer))
        try:
            if not self._end_tokens:
                raise ValueError("it has no end token")
            return from_tokenizer(self._tokenizer, size, self._end_tokens)
        except ValueError as error:
            raise InvalidInput(
                f"This model's tokenizer can't be held to a schema: {error!s:.200}"
            ) from None


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"
