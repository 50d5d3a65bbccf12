"""Generation through transformers' own `generate`, for the models that the engine can't run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Annotated, Params, Predictor
from celeriac_workers.runtimes.generation.codec import Codec, Generated, Task, too_large
from celeriac_workers.runtimes.generation.decoding import Decoding
from celeriac_workers.runtimes.generation.memory import cache_capacity
from celeriac_workers.runtimes.generation.rules import biases, has_biases
from celeriac_workers.runtimes.generation.sampler import logprobs_of
from celeriac_workers.runtimes.networks.choice import sample_tokens
from celeriac_workers.runtimes.text.padding import ALONE, BatchLimits, batches_by_length, pad

# A further call repeats every decode step, so it is worth much padding to avoid.
MAX_PADDING = 2048

STOCK_FIELDS = list(takewhile(lambda name: name != "seed", (it.name for it in fields(Decoding))))
SAMPLING_SETTINGS = {"temperature", "top_k", "top_p", "min_p", "typical_p"}
BEAM_SETTINGS = {"length_penalty", "early_stopping"}
READ_THE_INPUT = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}
READ_THE_CONTEXT = {"bad_words_ids", "sequence_bias"}


class StockGenerator(Predictor):
    def __init__(self, model: Any, tokenizer: Any, codec: Codec) -> None:
        self.examples = codec.examples
        self._model = model
        self._tokenizer = tokenizer
        self._codec = codec
        settings = model.generation_config
        fillers = [settings.pad_token_id, *codec.decodings.end_tokens, 0]
        self._filler: int = next(token for token in fillers if token is not None)
        self._max_tokens = cache_capacity(model.device) // _cache_bytes_per_token(model)
        # Every call states its lengths in new tokens, and transformers warns if it finds both.
        settings.max_length = settings.min_length = None
        # Every call states these too, so that a job can turn one off by leaving it out.
        for name in codec.decodings.own_extras:
            setattr(settings, name, None)
        self._reads_padding = not codec.has_encoder and self._does_padding_change_logits()

    @torch.inference_mode()
    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        tasks = [self._codec.read(input, params, self._max_tokens) for input in inputs]
        # Here each sequence has its own copy of the prompt.
        if any(task.decoding.rows * _span(task) > self._max_tokens for task in tasks):
            raise too_large()
        outputs = {}
        for call in self._calls(tasks):
            generated = self._generate([tasks[index] for index in call])
            for index, sequences in zip(call, generated, strict=True):
                output, usage = self._codec.write(tasks[index], sequences)
                outputs[index] = Annotated(output, tasks[index].prompt.warnings, usage)
        return [outputs[index] for index in range(len(tasks))]

    def _calls(self, tasks: Sequence[Task]) -> Iterator[list[int]]:
        """Indexes into `tasks`. Equal params can still give different limits on length."""
        left = list(range(len(tasks)))
        while left:
            decoding = tasks[left[0]].decoding
            alike = [index for index in left if tasks[index].decoding == decoding]
            left = [index for index in left if tasks[index].decoding != decoding]
            spans = [_span(tasks[index]) for index in alike]
            for batch in batches_by_length(spans, self._limits(decoding)):
                yield [alike[place] for place in batch]

    def _limits(self, decoding: Decoding) -> BatchLimits:
        if decoding.do_sample and decoding.seed is not None:
            # A call has one stream of random numbers, so a seeded job goes alone.
            return ALONE
        # These settings look at runs of the input's tokens, and would take padding for text.
        sees_padding = bool(READ_THE_INPUT & decoding.extras.keys()) or (
            not self._codec.has_encoder
            and (
                self._reads_padding
                or decoding.no_repeat_ngram_size > 0
                or decoding.forced_bos_token_id is not None
                or bool(READ_THE_CONTEXT & decoding.extras.keys())
            )
        )
        return BatchLimits(self._max_tokens // decoding.rows, 0 if sees_padding else MAX_PADDING)

    @torch.inference_mode()
    def _does_padding_change_logits(self) -> bool:
        """Some recurrent layers ignore the attention mask."""
        tokens = sample_tokens(8, self._model.get_input_embeddings().num_embeddings)
        try:
            alone, padded = [
                self._model.generate(
                    **pad(prompts, self._filler, self._model.device, True),
                    max_new_tokens=1,
                    pad_token_id=self._filler,
                    output_logits=True,
                    return_dict_in_generate=True,
                    tokenizer=self._tokenizer,
                ).logits[0][0]
                for prompts in ([tokens[:2]], [tokens[:2], tokens])
            ]
        except Exception:
            return True  # The safe guess. Jobs may bring params with which it does run.
        rounding = max(1e-4, 4 * torch.finfo(self._model.dtype).eps)
        return not (padded - alone).norm() <= rounding * alone.norm()

    def _generate(self, tasks: Sequence[Task]) -> list[list[Generated]]:
        """Each task's sequences, best first."""
        decoding, device, has_encoder = (
            tasks[0].decoding,
            self._model.device,
            self._codec.has_encoder,
        )
        inputs = pad([it.prompt.tokens for it in tasks], self._filler, device, not has_encoder)
        hooks = _Hooks(self._codec, tasks)
        try:
            with _seeded(decoding.seed, device):
                generated = self._model.generate(
                    **inputs,
                    **_arguments(decoding),
                    logits_processor=[hooks.adjust_scores],
                    stopping_criteria=[hooks.have_stopped] if decoding.stop else None,
                    pad_token_id=self._filler,
                    return_dict_in_generate=False,
                    tokenizer=self._tokenizer,
                )
        except ValueError as error:
            raise InvalidInput(f"transformers refused these params: {error}") from error
        rows = iter(hooks.new_tokens(generated))
        return [
            [self._with_logprobs(task, next(rows)) for _ in range(decoding.num_return_sequences)]
            for task in tasks
        ]

    def _with_logprobs(self, task: Task, tokens: list[int]) -> Generated:
        if task.decoding.logprobs is None:
            return Generated(tokens)
        read = torch.tensor([task.context + tokens[:-1]], device=self._model.device)
        inputs = {"input_ids": read}
        if self._codec.has_encoder:
            inputs = {"input_ids": read.new_tensor([task.prompt.tokens]), "decoder_input_ids": read}
        logprobs = self._model(**inputs).logits[0, -len(tokens) :].float().log_softmax(-1)
        rows = list(range(len(tokens)))
        return Generated(tokens, logprobs_of(logprobs, rows, tokens, task.decoding.logprobs))


class _Hooks:
    """Applies, within one call, the params that transformers lacks or would apply to padding."""

    def __init__(self, codec: Codec, tasks: Sequence[Task]) -> None:
        self._decoding = tasks[0].decoding
        self._end_tokens = codec.decodings.end_tokens
        self._first_new = max(len(task.context) for task in tasks)
        self._starts = [self._first_new - len(task.context) for task in tasks]
        watched = tasks if self._decoding.stop else []
        self._streams = [codec.stream(task) for task in watched for _ in range(task.decoding.rows)]
        rows = [task for task in tasks for _ in range(task.decoding.rows)]
        self._grammars = [task.grammar and task.grammar.copy() for task in rows]
        self._stopped_after: dict[int, int] = {}

    def adjust_scores(self, tokens: Tensor, scores: Any) -> Any:
        if (penalty := self._decoding.repetition_penalty) != 1:
            # Padding that repeats the row's last token adds nothing to the penalty.
            starts = tokens.new_tensor(self._starts).repeat_interleave(self._decoding.rows)
            is_real = torch.arange(tokens.shape[1], device=tokens.device) >= starts[:, None]
            seen: Any = tokens.where(is_real, tokens[:, -1:])
            scores = RepetitionPenaltyLogitsProcessor(penalty)(seen, scores)
        if has_biases(self._decoding):
            for row, new in zip(scores, tokens[:, self._first_new :].tolist(), strict=True):
                added = biases(self._decoding, new)
                row[list(added)] += row.new_tensor(list(added.values()))
        for row, grammar in enumerate(self._grammars):
            if grammar:
                if tokens.shape[1] > self._first_new:
                    grammar.advance(int(tokens[row, -1]))
                grammar.constrain(scores[row])
        if not self._decoding.do_sample:
            return scores
        # Params can ban every token, and sampling from none would break a GPU's context.
        return scores.masked_fill(~(scores.amax(-1, keepdim=True) > -torch.inf), 0)

    def have_stopped(self, tokens: Tensor, scores: Tensor, **_: Any) -> Tensor:
        count = tokens.shape[1] - self._first_new
        for row, stream in enumerate(self._streams):
            stream.extend(tokens[row, self._first_new + stream.token_count :].tolist())
            if stream.has_stopped():
                self._stopped_after.setdefault(row, count)
        stopped = [row in self._stopped_after for row in range(len(tokens))]
        return torch.tensor(stopped, device=tokens.device)

    def new_tokens(self, generated: Tensor) -> Iterator[list[int]]:
        """Each row's, without the padding after its end."""
        for row, tokens in enumerate(generated[:, self._first_new :].tolist()):
            ends = [index + 1 for index, token in enumerate(tokens) if token in self._end_tokens]
            yield tokens[: min([*ends, self._stopped_after.get(row, len(tokens))])]


def _span(task: Task) -> int:
    return len(task.prompt.tokens) + task.decoding.max_new_tokens


def _arguments(decoding: Decoding) -> dict[str, Any]:
    """Leaves out the settings that don't apply, which transformers would warn about."""
    unused = set() if decoding.do_sample else set(SAMPLING_SETTINGS)
    if decoding.num_beams == 1:
        unused |= BEAM_SETTINGS
    settings = {name: getattr(decoding, name) for name in STOCK_FIELDS} | dict(decoding.extras)
    settings["repetition_penalty"] = 1.0  # The hooks apply it.
    return {name: value for name, value in settings.items() if name not in unused}


def _cache_bytes_per_token(model: Any) -> int:
    """A generous estimate: a key and a value of the full width in every layer."""
    config = model.config.get_text_config()
    layers, width = getattr(config, "num_hidden_layers", 24), getattr(config, "hidden_size", 1024)
    return int(2 * layers * width * model.dtype.itemsize)


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed one call, and leave later ones as unpredictable as they were."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
