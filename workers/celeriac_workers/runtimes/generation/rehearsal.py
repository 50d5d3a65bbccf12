"""The check at load: a few steps of two sequences, whose logits the stock model gives as well."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from celeriac_workers.kernels.interface import indexes
from celeriac_workers.runtimes.generation.cache import Cache
from celeriac_workers.runtimes.networks.choice import sample_tokens
from celeriac_workers.runtimes.networks.decoder import (
    EncoderDecoder,
    EncoderInput,
    Forward,
    Network,
)
from celeriac_workers.runtimes.networks.step import Chunk, step_of

PROMPT_LENGTHS = (19, 2)
INPUT_LENGTHS = (5, 18)
# Several, since a graph that ignored its inputs would get the first one right.
DECODE_STEPS = 3


class Rehearsal:
    def __init__(self, model: Any, vocabulary_size: int, features: Sequence[Tensor] = ()) -> None:
        """An encoder of sound is given two windows of `features`, by position, frame and band."""
        self._model = model
        self._sequences = [
            sample_tokens(it + DECODE_STEPS, vocabulary_size) for it in PROMPT_LENGTHS
        ]
        self._inputs: Sequence[EncoderInput] = features or [
            sample_tokens(length, vocabulary_size) for length in INPUT_LENGTHS
        ]

    def on_model(self) -> Tensor:
        """The logits after each prompt and each further token, by step and sequence."""
        model, logits = self._model, []
        for tokens, input in zip(self._sequences, self._inputs, strict=True):
            ids = torch.tensor([tokens], device=model.device)
            if isinstance(input, Tensor):
                features = input.flatten(0, 1).T[None].to(model.device, model.dtype)
                tensors = {"input_features": features, "decoder_input_ids": ids}
            elif model.config.is_encoder_decoder:
                tensors = {"input_ids": ids.new_tensor([input]), "decoder_input_ids": ids}
            else:
                tensors = {"input_ids": ids}
            logits.append(model(**tensors, use_cache=False).logits[0, -1 - DECODE_STEPS :])
        return _centred(torch.stack(logits, dim=1))

    def on_network(self, network: Network, forward: Forward) -> Tensor:
        cache = Cache(network.cache_shapes, network.dtype, network.device)
        tables = [np.array(cache.take(len(tokens))) for tokens in self._sequences]
        encoded = [np.array(cache.take(len(input))) for input in self._inputs]
        cache.resize(cache.taken)
        has_encoder = isinstance(network, EncoderDecoder)
        if isinstance(network, EncoderDecoder):
            slots = indexes(np.concatenate(encoded), network.device)
            network.encode(self._inputs, slots, cache.layers)

        logits = []
        for step in range(1 + DECODE_STEPS):
            chunks = []
            for index, length in enumerate(PROMPT_LENGTHS):
                end = length + step
                tokens = self._sequences[index][end - 1 if step else 0 : end]
                cross = encoded[index] if has_encoder else None
                chunks.append(Chunk(tokens, tables[index][:end], cross, outputs=1))
            logits.append(forward(step_of(chunks, network.device), cache.layers).clone())
        return _centred(torch.stack(logits))


def _centred(logits: Tensor) -> Tensor:
    """A large offset that all tokens share, as in GPT-2, would hide any difference."""
    return logits.float() - logits.float().mean(-1, keepdim=True)
