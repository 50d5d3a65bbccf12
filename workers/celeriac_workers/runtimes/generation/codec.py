"""From a request to tokens, and from the generated tokens to its output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params, Usage
from celeriac_workers.runtimes.generation.chat import is_conversation, read_conversation
from celeriac_workers.runtimes.generation.decoding import Decoding, Decodings
from celeriac_workers.runtimes.generation.detokenizer import Detokenizer, TextStream, before_stop
from celeriac_workers.runtimes.generation.languages import Languages
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.checks import BOOLEAN
from celeriac_workers.runtimes.text.reader import EXAMPLES, Prompt, Reader

# A prompt is cut to make room for this many new tokens, or for half the context if that is more.
RESERVED_NEW_TOKENS = 1024


class Logprob(NamedTuple):
    """Of one generated token, as the model gave it, before any penalty or temperature."""

    value: float
    likeliest: list[tuple[int, float]]


class Generated(NamedTuple):
    tokens: list[int]
    """The new ones, up to the one that ended the sequence."""
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True, slots=True)
class Task:
    """A request, checked and tokenized."""

    prompt: Prompt
    decoding: Decoding
    context: list[int]
    """What the decoder starts from: the prompt, or after an encoder the start token."""


class Codec:
    """It keeps no reference to the model, whose weights a network may replace."""

    def __init__(self, checkpoint: Checkpoint, options: Mapping[str, Any]) -> None:
        self.has_encoder: bool = checkpoint.model.config.is_encoder_decoder
        self._tokenizer = checkpoint.tokenizer
        if not self.has_encoder:
            # The model continues the end of a prompt, so that is the part to keep.
            self._tokenizer.truncation_side = "left"
        self._reader = Reader(checkpoint, options, other_options={"cuda_graphs": BOOLEAN})
        self._shared_positions = None if self.has_encoder else checkpoint.positions
        self._languages = Languages(self._tokenizer)
        self._detokenizer = Detokenizer(self._tokenizer)
        self.decodings = Decodings(checkpoint)
        self.examples: Sequence[Any] = EXAMPLES
        if self._tokenizer.chat_template and not self._reader.prefix:
            self.examples = [{"messages": [{"role": "user", "content": it}]} for it in EXAMPLES]

    def read(self, input: Any, params: Params) -> Task:
        decoding = self.decodings.resolve(params)
        self._languages.set_source(params.get("src_lang"))
        lead, decoding = self._languages.with_target(params.get("tgt_lang"), decoding)
        prompt = self._read_prompt(input, params, decoding, lead)
        if self.has_encoder:
            if decoding.decoder_start_token_id is None:
                raise InvalidInput("This model names no token to start from. Give it a 'tgt_lang'.")
            return Task(prompt, decoding, [decoding.decoder_start_token_id])

        lengths = self.decodings.resolve(params, len(prompt.tokens))
        most = lengths.max_new_tokens
        if self._shared_positions:
            most = min(most, self._shared_positions - len(prompt.tokens))
        least = min(most, lengths.min_new_tokens)
        decoding = replace(decoding, max_new_tokens=most, min_new_tokens=least)
        return Task(prompt, decoding, prompt.tokens)

    def stream(self, task: Task) -> TextStream:
        return TextStream(self._detokenizer, self._text_context(task), task.decoding.stop)

    def write(self, task: Task, sequences: Sequence[Generated]) -> tuple[dict[str, Any], Usage]:
        """`sequences` has the best one first."""
        decoding, best, context = task.decoding, sequences[0], self._text_context(task)
        uncut = [self._detokenizer.after(context, sequence.tokens) for sequence in sequences]
        texts = [before_stop(text, decoding.stop) for text in uncut]
        at_limit = len(best.tokens) == decoding.max_new_tokens
        was_forced = at_limit and decoding.forced_eos_token_id is not None
        has_ended = best.tokens[-1] in self.decodings.end_tokens and not was_forced
        output: dict[str, Any] = {
            "text": texts[0],
            "tokens": len(best.tokens),
            "finish_reason": "stop" if has_ended or texts[0] != uncut[0] else "length",
        }
        if len(texts) > 1:
            output["texts"] = texts
        if decoding.logprobs is not None:
            output["logprobs"] = self._logprobs(context, best)
        return output, Usage(len(task.prompt.tokens), sum(len(it.tokens) for it in sequences))

    def _read_prompt(self, input: Any, params: Params, decoding: Decoding, lead: str) -> Prompt:
        positions = self._shared_positions
        if is_conversation(input):
            limit = self._reader.max_tokens
            limit = min(limit, positions - 1) if positions else limit
            return read_conversation(input, self._tokenizer, self._reader, limit)

        room = None
        counts_prompt = params.get("max_length") and not params.get("max_new_tokens")
        if positions and not counts_prompt:
            room = positions - min(
                decoding.max_new_tokens, max(RESERVED_NEW_TOKENS, positions // 2)
            )
        prompt = self._reader.read(input, room, lead)
        if self._tokenizer.chat_template:
            return Prompt(prompt.tokens, (*prompt.warnings, "chat_template_not_applied"))
        return prompt

    def _text_context(self, task: Task) -> list[int]:
        return [] if self.has_encoder else self._detokenizer.as_context(task.context)

    def _logprobs(self, context: list[int], sequence: Generated) -> list[dict[str, Any]]:
        def entry(before: list[int], token: int, value: float) -> dict[str, Any]:
            text = self._detokenizer.after(before, [token], skip_special_tokens=False)
            return {"token": text, "id": token, "logprob": value}

        entries, before = [], context[-1:]
        for token, logprob in zip(sequence.tokens, sequence.logprobs, strict=True):
            top = [entry(before, *alternative) for alternative in logprob.likeliest]
            entries.append(entry(before, token, logprob.value) | {"top": top})
            before = [token]
        return entries


def too_large() -> InvalidInput:
    return InvalidInput(
        "This job needs more memory than the model has. Shorten its input, or lower "
        "'max_new_tokens', 'num_beams' or 'num_return_sequences'."
    )
