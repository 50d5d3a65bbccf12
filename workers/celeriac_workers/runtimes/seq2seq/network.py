"""One decode step over a model's own submodules, with a position of its own for each row.

It calls no attention `forward` and no cache class of transformers, which change between releases.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding

from celeriac_workers.runtimes.seq2seq.attention import Reach, attend
from celeriac_workers.runtimes.seq2seq.cache import Cache

Transform = Callable[[Tensor], Tensor]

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


@dataclass(frozen=True, slots=True)
class Layout:
    """Which rows belong to which job. A job's rows share one slot of the cross-attention cache."""

    job_rows: Tensor
    """Jobs by width: each job's rows, repeated up to the width of the widest job."""
    row_places: Tensor
    """Where each row is in the flattened `job_rows`."""
    input_mask: Tensor
    """Added to cross-attention's scores, to hide what lies past each job's input."""
    input_reach: Reach


@dataclass(frozen=True, slots=True)
class Past:
    """Where each row stands in the self-attention cache, in one step."""

    rows: Tensor
    positions: Tensor
    bias: Tensor
    reach: Reach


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
        return Cache(len(self.layers), self.heads, self.head_size, self.dtype, self.device)

    def encode(self, inputs: dict[str, Tensor], cross: Tensor) -> None:
        """Encode a padded batch, and write its keys and values to a view of its cache slots."""
        with sdpa_kernel(KERNELS):
            encoded = self._model.get_encoder()(**inputs)[0]
        padding = inputs["attention_mask"][:, None, :, None] == 0
        for layer, (keys, values) in zip(self.layers, cross, strict=True):
            keys.copy_(self._split_heads(layer.cross.key(encoded)))
            values.copy_(self._split_heads(layer.cross.value(encoded)))
        cross.masked_fill_(padding, 0)

    def decode(
        self, tokens: Tensor, positions: Tensor, own: Cache, cross: Cache, layout: Layout
    ) -> Tensor:
        """Each row's logits for its next token. `own` must have room for `positions`.

        It reads no tensor back from the device, so a CUDA graph can capture it.
        """
        rows = torch.arange(len(tokens), device=self.device)
        distances = positions[:, None] - torch.arange(max(own.lengths), device=self.device)
        bias = self._position_bias(distances).masked_fill(distances[:, None, None] < 0, -math.inf)
        past = Past(rows, positions, bias, own.reach())
        hidden = self._embed(tokens, positions)
        with sdpa_kernel(KERNELS):
            for layer, own_cache, cross_cache in zip(
                self.layers, own.view(), cross.view(), strict=True
            ):
                look_back = partial(self._look_back, layer.own, own_cache, past)
                look_across = partial(self._look_across, layer.cross, cross_cache, layout)
                hidden = self._block(hidden, layer.own.norm, look_back)
                hidden = self._block(hidden, layer.cross.norm, look_across)
                hidden = self._block(hidden, layer.feed_forward_norm, layer.feed_forward)
        return self._logits(hidden).float()

    def _block(self, hidden: Tensor, norm: Transform, transform: Transform) -> Tensor:
        if self.norms_first:
            return hidden + transform(norm(hidden))
        return norm(hidden + transform(hidden))

    def _look_back(self, attention: Attention, cache: Tensor, past: Past, hidden: Tensor) -> Tensor:
        by_head = (-1, self.heads, self.head_size)
        cache[0, past.rows, :, past.positions] = attention.key(hidden).view(by_head)
        cache[1, past.rows, :, past.positions] = attention.value(hidden).view(by_head)
        queries = attention.query(hidden).view(by_head).unsqueeze(2)
        mixed = attend(queries, cache, past.bias, past.reach, self.attention_scale)
        return attention.output(mixed.flatten(1))

    def _look_across(
        self, attention: Attention, cache: Tensor, layout: Layout, hidden: Tensor
    ) -> Tensor:
        queries = self._split_heads(embedding(layout.job_rows, attention.query(hidden)))
        mixed = attend(queries, cache, layout.input_mask, layout.input_reach, self.attention_scale)
        by_place = mixed.transpose(1, 2).reshape(-1, self.heads * self.head_size)
        return attention.output(embedding(layout.row_places, by_place))

    def _split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.view(len(hidden), -1, self.heads, self.head_size).transpose(1, 2)

    def _position_bias(self, distances: Tensor) -> Tensor:
        """Added to self-attention's scores, given how far back each row's keys lie."""
        return torch.zeros_like(distances, dtype=self.dtype)[:, None, None]

    @abstractmethod
    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def _logits(self, hidden: Tensor) -> Tensor: ...
