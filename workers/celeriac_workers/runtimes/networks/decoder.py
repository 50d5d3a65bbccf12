"""A decoder over a cache, with or without an encoder before it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend, DecoderLayers, Layer, Linear, Places
from celeriac_workers.runtimes.networks.step import Step

Forward = Callable[[Step, Sequence[Tensor]], Tensor]
"""From a step and the cache's layers to float32 logits. Running a step twice does no harm."""

EncoderInput = list[int] | Tensor
"""Tokens, or features. It has an item for each position of the encoder's output."""


class Network(ABC):
    """What the engine needs of a generator."""

    cache_shapes: Sequence[tuple[int, int]]
    """For each layer, the number and the size of its heads of keys."""

    def __init__(self, model: Any, backend: Backend) -> None:
        self.backend = backend
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype

    @abstractmethod
    def forward(self, step: Step, cache: Sequence[Tensor]) -> Tensor: ...


class Decoder(Network):
    """A family sets these members, and keeps no reference to the stock model."""

    embed: Callable[[Tensor, Tensor], Tensor]
    """From tokens and their positions to the first layer's input."""
    layers: Sequence[Layer]
    head: Linear

    def rotation(self, positions: Tensor) -> Tensor | None:
        return None

    def forward(self, step: Step, cache: Sequence[Tensor]) -> Tensor:
        places = Places(step.slots, self.rotation(step.positions), step.own, step.cross)
        hidden = self._run_layers(self.embed(step.tokens, step.positions), places, cache)
        return self.head(hidden if step.outputs is None else hidden[step.outputs]).float()

    @cached_property
    def _run_layers(self) -> DecoderLayers:
        return self.backend.decoder(self.layers)


class EncoderDecoder(Decoder):
    encoder: Callable[[Sequence[Any]], Tensor]
    """From inputs to a row for each of their positions."""
    cross_projections: Sequence[Linear]
    """For each layer, from the encoder's output to its keys and values."""

    def encode(
        self, inputs: Sequence[EncoderInput], slots: Tensor, cache: Sequence[Tensor]
    ) -> None:
        """`slots` has one for each position, input after input."""
        encoded = self.encoder(inputs)
        for project, cached in zip(self.cross_projections, cache, strict=True):
            self.backend.store(project(encoded), cached, slots)
