"""From a request to tokens, and from the generated tokens to its output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params, Usage
from celeriac_workers.runtimes.generation.chat import is_conversation, read_conversation
from celeriac_workers.runtimes.generation.decoding import Decoding, Decodings
from celeriac_workers.runtimes.generation.detokenizer import Detokenizer, TextStream, before_stop
from celeriac_workers.runtimes.generation.grammar import Grammars, Matcher
from celeriac_workers.runtimes.generation.languages import Languages
from celeriac_workers.runtimes.generation.params import REST_OF_CONTEXT
from celeriac_workers.runtimes.generation.tools import (
    CallParsers,
    CallStream,
    Tools,
    read_tools,
    with_chosen_calls,
    with_forced_call,
)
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
    tools: Tools | None = None
    grammar: Matcher | None = None
    """At its start. Each sequence advances a copy."""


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
        self._grammars = Grammars(
            self._tokenizer, checkpoint.output_vocabulary_size, self.decodings.end_tokens
        )
        self._parsers = CallParsers(self._tokenizer, checkpoint.model.config)
        self.examples: Sequence[Any] = EXAMPLES
        if self._tokenizer.chat_template and not self._reader.prefix:
            self.examples = [{"messages": [{"role": "user", "content": it}]} for it in EXAMPLES]

    def read(self, input: Any, params: Params, slots: int) -> Task:
        """`slots` is how many tokens one job may keep in memory."""
        decoding = self.decodings.resolve(params)
        self._languages.set_source(params.get("src_lang"))
        lead, decoding = self._languages.with_target(params.get("tgt_lang"), decoding)
        tools = read_tools(input, params)
        prompt = self._read_prompt(input, params, decoding, lead, tools)
        context, lengths = prompt.tokens, decoding
        if not self.has_encoder:
            lengths = self.decodings.resolve(params, len(context))
        elif decoding.decoder_start_token_id is None:
            raise InvalidInput("This model names no token to start from. Give it a 'tgt_lang'.")
        else:
            context = [decoding.decoder_start_token_id]

        most = lengths.max_new_tokens
        if self._shared_positions:
            most = min(most, self._shared_positions - len(context))
        fitting = (slots - len(prompt.tokens) - self.has_encoder) // decoding.rows
        if params.get("max_new_tokens") == REST_OF_CONTEXT:
            most = min(most, fitting)
        if not 0 < most <= fitting:
            raise too_large()
        least = min(most, lengths.min_new_tokens)
        decoding = replace(decoding, max_new_tokens=most, min_new_tokens=least)
        return Task(prompt, decoding, context, tools, self._grammar(params, decoding, tools))

    def stream(self, task: Task) -> TextStream:
        """Of all that the model writes."""
        return TextStream(self._detokenizer, self._text_context(task), task.decoding.stop)

    def prose_stream(self, task: Task) -> TextStream | CallStream | None:
        """Of the output's `text`. A forced call has none."""
        if not task.tools:
            return self.stream(task)
        if task.tools.forced:
            return None
        return self._parsers.start(task.tools, task.prompt.tokens, task.decoding.stop)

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
        for sequence in sequences:
            if task.grammar and sequence.tokens[-1] in self.decodings.end_tokens:
                task.grammar.check(sequence.tokens[:-1])
        if task.tools and task.tools.forced:
            output = with_forced_call(output)
        elif task.tools:
            stream = self._parsers.start(task.tools, task.prompt.tokens, decoding.stop)
            output = with_chosen_calls(output, task.tools, stream, best.tokens)
        if len(texts) > 1:
            output["texts"] = texts
        if decoding.logprobs is not None:
            output["logprobs"] = self._logprobs(context, best)
        return output, Usage(len(task.prompt.tokens), sum(len(it.tokens) for it in sequences))

    def _grammar(self, params: Params, decoding: Decoding, tools: Tools | None) -> Matcher | None:
        schema = params.get("json_schema")
        if tools and decoding.rows > 1:
            raise InvalidInput("\"tools\" need 'num_beams' and 'num_return_sequences' to be 1.")
        if tools and not tools.forced:
            if schema is not None:
                raise InvalidInput(
                    "With 'json_schema', no tool could be called. Set 'tool_choice' to \"none\"."
                )
            self._parsers.check()
            return None
        if not tools and schema is None:
            return None
        if decoding.num_beams > 1 or decoding.stop:
            raise InvalidInput(
                "'json_schema' and a forced tool call need 'num_beams' to be 1, and no 'stop'."
            )
        return (
            self._grammars.for_call(tools.forced)
            if tools
            else self._grammars.for_value(params["json_schema"])
        )

    def _read_prompt(
        self, input: Any, params: Params, decoding: Decoding, lead: str, tools: Tools | None
    ) -> Prompt:
        positions, limit = self._shared_positions, self._reader.max_tokens
        limit = min(limit, positions - 1) if positions else limit
        if is_conversation(input):
            return read_conversation(input, tools, self._tokenizer, self._reader, limit)
        if isinstance(input, dict) and "token_ids" in input and "text" not in input:
            return self._reader.read_token_ids(input, limit)

        room = None
        counts_prompt = params.get("max_length") and not params.get("max_new_tokens")
        if params.get("max_new_tokens") == REST_OF_CONTEXT:
            room = limit
        elif positions and not counts_prompt:
            room = positions - min(
                decoding.max_new_tokens, max(RESERVED_NEW_TOKENS, positions // 2)
            )
        prompt = self._reader.read(input, room, lead, params.get("truncate") is not False)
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
