"""From new tokens to text. A token's text depends on its neighbours, so none is decoded alone."""

from collections.abc import Sequence
from typing import Any

# The decoded window starts afresh after this many tokens, so that a step's cost stays flat.
WINDOW_TOKENS = 8
# Cleaning up spaces rewrites up to this many characters before a new one, as in " n't".
CLEANUP_REACH = 3


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.cleans_up = bool(tokenizer.clean_up_tokenization_spaces)
        as_bytes = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        # A run of byte tokens is decoded as a whole, and special tokens don't end one.
        self._open_tokens = {*as_bytes, *tokenizer.all_special_ids}

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def as_context(self, prompt: list[int]) -> list[int]:
        """Without the bytes at its end: one bad byte in the answer would garble their whole run."""
        return prompt[: self.closed_length(prompt)] or prompt

    def closed_length(self, tokens: list[int]) -> int:
        """How many there are before any open tokens at the end."""
        count = len(tokens)
        while count and tokens[count - 1] in self._open_tokens:
            count -= 1
        return count

    def after(self, context: list[int], tokens: list[int], skip_special_tokens: bool = True) -> str:
        """The text that `tokens` add to that of `context`."""
        before = self.decode(context, skip_special_tokens) if context else ""
        return _added(before, self.decode(context + tokens, skip_special_tokens))


class TextStream:
    """One sequence's text as it grows. What `take` has given is never changed by later tokens."""

    def __init__(self, detokenizer: Detokenizer, context: list[int], stops: Sequence[str]) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._context, self._context_text = context, detokenizer.decode(context)
        self._settled = ""
        self._window: list[int] = []
        self._window_text = ""
        self._open: list[int] = []
        self._searched = 0
        self.token_count = 0
        self.taken = 0

    def extend(self, tokens: list[int]) -> None:
        self.token_count += len(tokens)
        self._open += tokens
        if not (closed := self._detokenizer.closed_length(self._open)):
            return
        self._window, self._open = self._window + self._open[:closed], self._open[closed:]
        text = self._window_text = self._decode(self._window)
        if len(self._window) >= WINDOW_TOKENS and 0 < self._final_length(text) == len(text):
            self._context, self._context_text = self._window, self._detokenizer.decode(self._window)
            self._settled, self._window, self._window_text = self._settled + text, [], ""

    def has_stopped(self) -> bool:
        recent = self._decode(self._window + self._open) if self._open else self._window_text
        text = self._settled[max(0, self._searched - max(map(len, self._stops))) :] + recent
        self._searched = len(self._settled)
        return any(stop in text for stop in self._stops)

    def take(self) -> str:
        """The new text, less any end that may still change or turn out to begin a stop string."""
        text = (self._settled + self._window_text)[self.taken :]
        text = text[: self._final_length(text)]
        text = text[: sure_length(text, self._stops)]
        self.taken += len(text)
        return text

    def _decode(self, tokens: list[int]) -> str:
        return _added(self._context_text, self._detokenizer.decode(self._context + tokens))

    def _final_length(self, text: str) -> int:
        # The first bytes of a character decode as the replacement character.
        end = len(text.rstrip("\N{REPLACEMENT CHARACTER}"))
        while self._detokenizer.cleans_up and {*text[max(0, end - CLEANUP_REACH) : end]} & {*" '"}:
            end -= 1
        return end


def sure_length(text: str, stops: Sequence[str]) -> int:
    """How much of `text` can't turn out to be part of a stop string."""
    text = before_stop(text, stops)
    starts = range(max(0, len(text) - max(map(len, stops), default=0)), len(text))
    return next((at for at in starts if any(it.startswith(text[at:]) for it in stops)), len(text))


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=len(text))]


def _added(before: str, after: str) -> str:
    """New tokens can change the end of the text before them, as when a space is cleaned up."""
    kept = len(before)
    while not after.startswith(before[:kept]):
        kept -= 1
    return after[kept:]
