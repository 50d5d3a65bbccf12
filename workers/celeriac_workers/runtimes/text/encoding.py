"""Run an encoder on a batch: unpadded on the CPU kernels if its family has them, or else stock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.networks.bert import bert_encoder, is_bert
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.choice import Backends, sample_tokens
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.networks.stand_ins import replace_linears
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.padding import encoder_batches

# Enough for a matrix product to reach full speed, and few enough to stay in the CPU's cache.
TOKENS_PER_PASS = 512
CHECKED_LENGTHS = (13, 3)

Run = Callable[[Sequence[list[int]]], list[Tensor]]
"""Gives each sequence the model's first output: its logits, or a vector for each of its tokens."""


@torch.inference_mode()
def fastest(checkpoint: Checkpoint, setup: Setup, on_encoder: Callable[[Encoder], Run]) -> Run:
    """`on_encoder` computes the model's output from our encoder's."""
    model, backends = checkpoint.model, Backends(checkpoint.model, setup)
    stock = _padded(checkpoint)
    # BART's and T5's classifiers read the end token, and raise without exactly one.
    end = getattr(model.config, "eos_token_id", None)
    end = end if isinstance(end, int) else 0
    samples = [
        [*(it for it in sample_tokens(length, checkpoint.vocabulary_size) if it != end), end]
        for length in CHECKED_LENGTHS
    ]

    if model.device.type == "cpu" and is_bert(model.config):
        expected = torch.cat(stock(samples))

        def attempt(backend: Backend) -> Run:
            run = _in_passes(on_encoder(bert_encoder(model, backend)))
            backends.check(torch.cat(run(samples)), expected)
            return run

        with suppress(Unsupported):
            return backends.first_that_works(attempt)
    replace_linears(model, backends, lambda: torch.cat(stock(samples)))
    return stock


def _in_passes(run: Run) -> Run:
    return lambda sequences: [it for part in _passes(sequences) for it in run(part)]


def _passes(sequences: Sequence[list[int]]) -> Iterator[Sequence[list[int]]]:
    start = tokens = 0
    for end, sequence in enumerate(sequences, 1):
        tokens += len(sequence)
        if tokens >= TOKENS_PER_PASS or end == len(sequences):
            yield sequences[start:end]
            start, tokens = end, 0


def _padded(checkpoint: Checkpoint) -> Run:
    model: Any = checkpoint.model
    filler = getattr(model.config, "pad_token_id", None)
    # A decoder finds the token to classify by the padding after it, so it can't batch without.
    alone = filler is None and model is not model.base_model

    def run(sequences: Sequence[list[int]]) -> list[Tensor]:
        outputs = {}
        for indexes, inputs in encoder_batches(sequences, filler, model.device, alone):
            for index, output in zip(indexes, model(**inputs)[0], strict=True):
                outputs[index] = output[: len(sequences[index])] if output.dim() > 1 else output
        return [outputs[index] for index in range(len(sequences))]

    return run
