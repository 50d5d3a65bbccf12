"""One decode step over a model's own submodules, with a position of its own for each row.

It calls no attention `forward` and no cache class of transformers, which change between releases.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from celeriac_workers.runtimes.seq2seq.attention import Gathered, Sparse, View
from celeriac_workers.runtimes.seq2seq.cache import Cache, store

Transform = Callable[[Tensor], Tensor]
Attend = Gathered | Sparse

# Not cuDNN's kernel, which builds a plan for each new shape: here, at every step.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Transform
    query: Transform
    key: Transform
    value: Transform
    output: Transform


@dataclass(frozen=True, slots=True)
class Layer:
    own: Attention
    cross: Attention
    feed_forward_norm: Transform
    feed_forward: Transform


class Step(NamedTuple):
    """The input of one decode step. Adjacent rows that share an input form groups of one size."""

    tokens: Tensor
    positions: Tensor
    own_places: Tensor
    """By row and position: where its tokens so far are in the cache, this one included."""
    input_places: Tensor
    """By group and position."""
    input_lengths: Tensor

    @property
    def group_size(self) -> int:
        return len(self.tokens) // len(self.input_lengths)


class Network(ABC):
    layers: list[Layer]
    heads: int
    head_size: int
    attention_scale: float
    norms_first: bool
    """Whether a block normalises its input, or else its sum with the residual."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocabulary_size: int = model.config.vocab_size
        self.pad_token: int | None = model.config.pad_token_id
        settings = model.generation_config
        start = settings.decoder_start_token_id
        self.start_token: int = settings.bos_token_id if start is None else start

    def new_cache(self) -> Cache:
        # A CPU's sparse kernels take nothing narrower.
        dtype = torch.float32 if self.device.type == "cpu" else self.dtype
        return Cache(len(self.layers), self.heads, self.head_size, dtype, self.device)

    def encode(self, inputs: dict[str, Tensor], cache: Cache, places: Tensor) -> None:
        """Encode a padded batch. `places` has one for each real token, row after row."""
        with sdpa_kernel(KERNELS):
            encoded = self._model.get_encoder()(**inputs)[0][inputs["attention_mask"] == 1]
        for layer, cached in zip(self.layers, cache.layers, strict=True):
            store(cached, places, layer.cross.key(encoded), layer.cross.value(encoded))

    def decode(self, step: Step, cache: Cache) -> Tensor:
        """Each row's logits for its next token. Running a step twice does no harm."""
        kind = Sparse if self.device.type == "cpu" else Gathered
        return self.decode_with(kind, Step(*(tensor.to(self.device) for tensor in step)), cache)

    def decode_with(self, kind: type[Attend], step: Step, cache: Cache) -> Tensor:
        """`step` must be on the device."""
        columns = torch.arange(step.own_places.shape[1], device=self.device)
        bias = self._position_bias(step.positions[:, None] - columns)
        scale = self.attention_scale
        own = kind(View(step.own_places, step.positions + 1, 1, scale, bias), cache.layers[0])
        cross = kind(
            View(step.input_places, step.input_lengths, step.group_size, scale), cache.layers[0]
        )
        new_places = step.own_places.gather(1, step.positions[:, None])[:, 0]

        hidden = self._embed(step.tokens, step.positions)
        with sdpa_kernel(KERNELS):
            for layer, cached in zip(self.layers, cache.layers, strict=True):
                look_back = partial(_look_back, layer.own, own, cached, new_places)
                look_across = partial(_look, layer.cross, cross, cached)
                hidden = self._block(hidden, layer.own.norm, look_back)
                hidden = self._block(hidden, layer.cross.norm, look_across)
                hidden = self._block(hidden, layer.feed_forward_norm, layer.feed_forward)
        return self._logits(hidden).float()

    def _block(self, hidden: Tensor, norm: Transform, transform: Transform) -> Tensor:
        if self.norms_first:
            return hidden + transform(norm(hidden))
        return norm(hidden + transform(hidden))

    def _position_bias(self, distances: Tensor) -> Tensor | None:
        """Added to self-attention's scores, by head, given how far back each row's keys lie."""
        return None

    @abstractmethod
    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def _logits(self, hidden: Tensor) -> Tensor: ...


def _look(attention: Attention, attend: Attend, cached: Tensor, hidden: Tensor) -> Tensor:
    return attention.output(attend(attention.query(hidden), cached))


def _look_back(
    attention: Attention, attend: Attend, cached: Tensor, new_places: Tensor, hidden: Tensor
) -> Tensor:
    store(cached, new_places, attention.key(hidden), attention.value(hidden))
    return _look(attention, attend, cached, hidden)
