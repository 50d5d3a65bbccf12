"""Run an encoder on a batch: unpadded on the CPU kernels if its family has them, or else stock."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend
from celeriac_workers.runtimes.base import is_out_of_memory
from celeriac_workers.runtimes.lists import Row
from celeriac_workers.runtimes.networks.bert import bert_encoder, is_bert
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.choice import Backends
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.networks.stand_ins import replace_linears
from celeriac_workers.runtimes.text.padding import ALONE, BatchLimits, batches_by_length, limits_on
from celeriac_workers.runtimes.text.reader import Prompt

logger = logging.getLogger(__name__)

# Enough for a matrix product to reach full speed, and few enough to stay in the CPU's cache.
TOKENS_PER_PASS = 512

R = TypeVar("R", bound=Row)
Run = Callable[[Sequence[R]], Tensor]
"""Gives each row's output, in order: its logits, its vector or its score."""


def encode(encoder: Encoder, prompts: Sequence[Prompt]) -> Tensor:
    types = [prompt.types for prompt in prompts if prompt.types]
    return encoder([prompt.tokens for prompt in prompts], types)


def fused(
    model: Any,
    backends: Backends,
    on_encoder: Callable[[Encoder, Sequence[Prompt]], Tensor],
    samples: Sequence[Prompt],
    expected: Tensor,
) -> Run[Prompt]:
    """`on_encoder` computes the output with our encoder. Raises `Unsupported` if it differs."""

    def attempt(backend: Backend) -> Run[Prompt]:
        encoder = bert_encoder(model, backend)

        @torch.inference_mode()
        def run(prompts: Sequence[Prompt]) -> Tensor:
            return torch.cat([on_encoder(encoder, part) for part in _passes(prompts)])

        backends.check(run(samples), expected)
        return run

    try:
        return backends.first_that_works(attempt)
    except Unsupported as reason:
        logger.warning("The fused layers are off, because %s.", reason)
        raise


def can_fuse(model: Any) -> bool:
    return model.device.type == "cpu" and is_bert(model.config)


def stock(
    model: Any,
    backends: Backends,
    call: Run[R],
    samples: Sequence[R],
    kind_of: Callable[[R], Hashable],
) -> Run[R]:
    """`call` is the library's own, for one padded batch of rows of one kind."""
    alone = _in_batches(call, ALONE, kind_of)
    replace_linears(model, backends, lambda: alone(samples))
    expected = alone(samples)
    try:
        padded = _in_batches(call, BatchLimits(2**31, 2**31), kind_of)
        backends.check(padded(samples), expected)
    except Exception as error:
        # The same rows have just run alone, so whatever went wrong, padding did it.
        if is_out_of_memory(error):
            raise
        logger.warning("Each text runs alone, because the model can't take padding: %s", error)
        return alone
    return _in_batches(call, limits_on(model.device), kind_of)


def _passes(prompts: Sequence[Prompt]) -> Iterator[Sequence[Prompt]]:
    start = tokens = 0
    for end, prompt in enumerate(prompts, 1):
        tokens += prompt.length
        if tokens >= TOKENS_PER_PASS or end == len(prompts):
            yield prompts[start:end]
            start, tokens = end, 0


def _in_batches(call: Run[R], limits: BatchLimits, kind_of: Callable[[R], Hashable]) -> Run[R]:
    @torch.inference_mode()
    def run(rows: Sequence[R]) -> Tensor:
        by_kind: dict[Hashable, list[int]] = {}
        for index, row in enumerate(rows):
            by_kind.setdefault(kind_of(row), []).append(index)
        outputs: dict[int, Tensor] = {}
        for members in by_kind.values():
            for batch in batches_by_length([rows[index].length for index in members], limits):
                indexes = [members[place] for place in batch]
                outputs |= zip(indexes, call([rows[index] for index in indexes]), strict=True)
        return torch.stack([outputs[index] for index in range(len(rows))])

    return run
