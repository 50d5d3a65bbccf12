"""What a backend computes. Activations are matrices with a row for each token, and no padding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)

Slots = NDArray[np.int64]
"""Where a sequence's tokens are in the cache, by position."""
Embedding = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    """A layer norm, or an RMS norm if it doesn't subtract the mean."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    subtracts_mean: bool


@dataclass(frozen=True)
class Dense:
    """`norm_after(residual + activation(norm_before(x) @ weight.T + bias))`"""

    weight: Tensor
    bias: Tensor | None = None
    activation: Activation = "none"
    is_gated: bool = False
    """Whether the activation takes the first half of the outputs, and multiplies the second."""
    norm_before: Norm | None = None
    norm_after: Norm | None = None


class Linear(ABC):
    """A `Dense`, ready to run."""

    @abstractmethod
    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """May overwrite `residual`."""

    @abstractmethod
    def weight_rows(self, indexes: Tensor) -> Tensor:
        """For an embedding that is tied to this layer, which then needs no copy of the weight."""


class Heads(NamedTuple):
    """How a layer attends. Query heads share the heads of keys and values in equal groups."""

    queries: int
    scale: float
    is_causal: bool = False
    window: int = 0
    """If causal, a query sees at most this many keys, its own included. 0 for no limit."""
    bias: Tensor | None = None
    """Added to the scores, by head and by the key's position less the query's. Its middle column
    is for a distance of 0, and its outer ones serve all greater distances."""


@dataclass(frozen=True, eq=False)
class Segments:
    """Which queries attend to which keys.

    Segment i has the rows from `query_starts[i]` up to `query_starts[i + 1]`, and likewise a part
    of `slots`. Its last query is at the position of its last key.
    """

    query_starts: Tensor
    key_starts: Tensor
    slots: Tensor
    max_queries: int
    """No segment has more."""

    def __post_init__(self) -> None:
        for tensor in (self.query_starts, self.key_starts, self.slots):
            if tensor.dtype != torch.int64 or tensor.dim() != 1 or not tensor.is_contiguous():
                raise ValueError("Segments take contiguous vectors of int64.")
        if not 0 < len(self.query_starts) == len(self.key_starts):
            raise ValueError("Segments take as many starts of queries as of keys, and an end.")

    @classmethod
    def of(
        cls, queries: Sequence[int], tables: Sequence[Slots], device: torch.device
    ) -> "Segments":
        """From each segment's count of queries, and its slots."""
        return cls(
            indexes([*accumulate(queries, initial=0)], device),
            indexes([*accumulate(map(len, tables), initial=0)], device),
            indexes(np.concatenate(tables), device),
            max(queries),
        )


def indexes(values: Sequence[int] | Slots, device: torch.device) -> Tensor:
    # NumPy reads a list several times as fast as torch does.
    return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device)


@dataclass(frozen=True, slots=True)
class Attention:
    project: Linear
    """Gives queries, keys and values side by side. In cross-attention, only the queries."""
    output: Linear
    heads: Heads
    rotates: bool = False
    """Whether it has rotary position embeddings."""
    normalize_heads: Callable[[Tensor], None] | None = None
    """Works on the projection, in place."""


@dataclass(frozen=True, slots=True)
class FeedForward:
    expand: Linear
    contract: Linear

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.contract(self.expand(hidden), hidden)


@dataclass(frozen=True, slots=True)
class Layer:
    attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None


class Places(NamedTuple):
    """Where a step's tokens stand, which is the same for every layer."""

    slots: Tensor
    rotation: Tensor | None
    own: Segments
    cross: Segments | None


DecoderLayers = Callable[[Tensor, Places, Sequence[Tensor]], Tensor]
"""From the first layer's input, which it may overwrite, and each layer's cache to the output."""


class Backend(ABC):
    """`cache` is one layer's, by key or value, head, slot and feature."""

    name: str
    """Completes the sentence "It runs on ..."."""

    @abstractmethod
    def linear(self, dense: Dense) -> Linear: ...

    @abstractmethod
    def embedding(self, weight: Tensor) -> Embedding: ...

    @abstractmethod
    def store(
        self, projected: Tensor, cache: Tensor, slots: Tensor, rotation: Tensor | None = None
    ) -> None:
        """Write each token's keys and values to its slot.

        A row of `projected` has any queries, then the keys, then the values. A row of `rotation`
        has half a head of cosines and then of sines, by which queries and keys turn in place.
        """

    @abstractmethod
    def attend(self, projected: Tensor, cache: Tensor, segments: Segments, heads: Heads) -> Tensor:
        """A row of `projected` starts with its queries. Rows in no segment get any values."""

    def decoder(self, layers: Sequence[Layer]) -> DecoderLayers:
        def run(hidden: Tensor, places: Places, cache: Sequence[Tensor]) -> Tensor:
            for layer, cached in zip(layers, cache, strict=True):
                own, cross = layer.attention, layer.cross_attention
                projected = own.project(hidden)
                if own.normalize_heads:
                    own.normalize_heads(projected)
                rotation = places.rotation if own.rotates else None
                self.store(projected, cached, places.slots, rotation)
                hidden = own.output(self.attend(projected, cached, places.own, own.heads), hidden)
                if cross and places.cross:
                    mixed = self.attend(cross.project(hidden), cached, places.cross, cross.heads)
                    hidden = cross.output(mixed, hidden)
                hidden = layer.feed_forward(hidden)
            return hidden

        return run
