"""Generation through transformers' own `generate`, in batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params, Predictor
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.decoding import FIELDS, Decoding, Decodings
from celeriac_workers.runtimes.text.memory import cache_capacity
from celeriac_workers.runtimes.text.padding import ALONE, BatchLimits, batches_by_length, pad
from celeriac_workers.runtimes.text.reader import EXAMPLES, Prompt, Reader

# A further call repeats every decode step, so it is worth much padding to avoid.
MAX_PADDING = 2048

SAMPLING_SETTINGS = {"temperature", "top_k", "top_p", "min_p", "typical_p"}
BEAM_SETTINGS = {"length_penalty", "early_stopping"}
READ_THE_INPUT = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}


class Generator(Predictor):
    """Serves encoder-decoder and decoder-only models."""

    examples = EXAMPLES

    def __init__(self, checkpoint: Checkpoint, reader: Reader) -> None:
        self._model = checkpoint.model
        self._reader = reader
        self._positions = checkpoint.positions
        self._has_encoder: bool = self._model.config.is_encoder_decoder
        self.decodings = Decodings(checkpoint)
        fillers = [self._model.generation_config.pad_token_id, *self.decodings.end_tokens, 0]
        self._filler: int = next(token for token in fillers if token is not None)
        self._max_tokens = cache_capacity(self._model.device) // _cache_bytes_per_token(self._model)
        # Every call states its lengths in new tokens, and transformers warns if it finds both.
        self._model.generation_config.max_length = self._model.generation_config.min_length = None

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        jobs = [self.prepare(input, params) for input in inputs]
        outputs: dict[int, Any] = {}
        for call in self.plan(jobs):
            prompts = [jobs[index][0] for index in call]
            outputs.update(zip(call, self.generate(prompts, jobs[call[0]][1]), strict=True))
        return [prompt.with_warnings(outputs[index]) for index, (prompt, _) in enumerate(jobs)]

    def prepare(self, input: Any, params: Params) -> tuple[Prompt, Decoding]:
        """Check and tokenize one job."""
        decoding = self.decodings.resolve(params)
        if self._has_encoder:
            prompt = self._reader.read(input)
        else:
            prompt = self._reader.read(input, self._room_for_prompt(params, decoding))
            decoding = self.decodings.resolve(params, len(prompt.tokens))
        if decoding.rows * _span(prompt, decoding) > self._max_tokens:
            raise InvalidInput(
                "This job needs more memory than the model has. Shorten its input, or lower "
                "'max_new_tokens', 'num_beams' or 'num_return_sequences'."
            )
        return prompt, decoding

    def plan(self, jobs: Sequence[tuple[Prompt, Decoding]]) -> list[list[int]]:
        """Indexes into `jobs`, grouped into the calls that they can share."""
        calls = []
        left = list(range(len(jobs)))
        while left:
            decoding = jobs[left[0]][1]
            alike = [index for index in left if jobs[index][1] == decoding]
            left = [index for index in left if jobs[index][1] != decoding]
            spans = [_span(*jobs[index]) for index in alike]
            for batch in batches_by_length(spans, self._limits(decoding)):
                calls.append([alike[place] for place in batch])
        return calls

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[dict[str, Any]]:
        """Make one call of a plan."""
        device = self._model.device
        inputs = pad([it.tokens for it in prompts], self._filler, device, not self._has_encoder)
        try:
            with _seeded(decoding.seed, device):
                generated = self._model.generate(
                    **inputs,
                    **_arguments(decoding),
                    logits_processor=[_leave_a_choice] if decoding.do_sample else None,
                    pad_token_id=self._filler,
                    return_dict_in_generate=False,
                )
        except ValueError as error:
            raise InvalidInput(f"transformers refused these params: {error}") from error
        first_new = 1 if self._has_encoder else inputs["input_ids"].shape[1]
        by_prompt = generated[:, first_new:].unflatten(0, (len(prompts), -1))
        return [self.decodings.output(sequences, decoding) for sequences in by_prompt.tolist()]

    def _room_for_prompt(self, params: Params, decoding: Decoding) -> int | None:
        counts_prompt = params.get("max_length") and not params.get("max_new_tokens")
        if self._positions is None or counts_prompt:
            return None
        return self._positions - decoding.max_new_tokens

    def _limits(self, decoding: Decoding) -> BatchLimits:
        if decoding.do_sample and decoding.seed is not None:
            # A call has one stream of random numbers, so a seeded job goes alone.
            return ALONE
        # These settings look at the input's tokens, and would take padding for text.
        sees_padding = bool(READ_THE_INPUT & decoding.extras.keys()) or (
            not self._has_encoder
            and (
                decoding.repetition_penalty != 1
                or decoding.no_repeat_ngram_size > 0
                or decoding.forced_bos_token_id is not None
                or "bad_words_ids" in decoding.extras
            )
        )
        return BatchLimits(self._max_tokens // decoding.rows, 0 if sees_padding else MAX_PADDING)


def _span(prompt: Prompt, decoding: Decoding) -> int:
    return len(prompt.tokens) + decoding.max_new_tokens


def _arguments(decoding: Decoding) -> dict[str, Any]:
    """Leaves out the settings that don't apply, which transformers would warn about."""
    unused = {"seed"}
    if not decoding.do_sample:
        unused |= SAMPLING_SETTINGS
    if decoding.num_beams == 1:
        unused |= BEAM_SETTINGS
    settings = {name: getattr(decoding, name) for name in FIELDS} | dict(decoding.extras)
    return {name: value for name, value in settings.items() if name not in unused}


def _leave_a_choice(tokens: Tensor, scores: Tensor) -> Tensor:
    """Params can ban every token, and sampling from none would break a GPU's context."""
    has_choice = scores.amax(-1, keepdim=True) > -torch.inf
    return scores.masked_fill(~has_choice, 0)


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
