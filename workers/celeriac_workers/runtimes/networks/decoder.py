"""A decoder over a cache, with or without an encoder before it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend, Linear
from celeriac_workers.runtimes.networks.blocks import Layer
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
        store, attend = self.backend.store, self.backend.attend
        hidden = self.embed(step.tokens, step.positions)
        rotation = self.rotation(step.positions)
        for layer, cached in zip(self.layers, cache, strict=True):
            own, cross = layer.attention, layer.cross_attention
            projected = own.project(hidden)
            if own.normalize_heads:
                own.normalize_heads(projected)
            store(projected, cached, step.slots, rotation if own.rotates else None)
            hidden = own.output(attend(projected, cached, step.own, own.heads), hidden)
            if cross and step.cross:
                mixed = attend(cross.project(hidden), cached, step.cross, cross.heads)
                hidden = cross.output(mixed, hidden)
            hidden = layer.feed_forward(hidden)
        return self.head(hidden if step.outputs is None else hidden[step.outputs]).float()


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
