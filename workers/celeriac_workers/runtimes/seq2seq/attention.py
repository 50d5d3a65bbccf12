"""Attention of one query per row over scattered places of the cache, in two ways."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, scaled_dot_product_attention

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


@dataclass(frozen=True, slots=True)
class View:
    """What the rows attend to. They come in groups of one size, whose rows read the same places."""

    places: Tensor
    """By group and position, ascending. Past its length, a group repeats one of its places."""
    lengths: Tensor
    group_size: int
    scale: float
    bias: Tensor | None = None
    """Added to the scores, by head, group and position."""

    def is_read(self) -> Tensor:
        positions = torch.arange(self.places.shape[1], device=self.places.device)
        return positions < self.lengths[:, None]


class Gathered:
    """For a GPU: copies each group's places side by side, for torch's fused kernel.

    No shape depends on a tensor's values, so a CUDA graph can capture it.
    """

    def __init__(self, view: View, any_layer: Tensor) -> None:
        self._view = view
        self._addresses = view.places[:, None] + _head_offsets(any_layer)
        bias = any_layer.new_zeros(1, *view.places.shape) if view.bias is None else view.bias
        masked = bias.masked_fill(~view.is_read(), -math.inf)
        self._bias = masked.transpose(0, 1).contiguous()[:, :, None]

    def __call__(self, queries: Tensor, layer: Tensor) -> Tensor:
        _, heads, _, head_size = layer.shape
        keys, values = (embedding(self._addresses, half) for half in layer.flatten(1, 2))
        by_group = queries.view(-1, self._view.group_size, heads, head_size).transpose(1, 2)
        mixed = scaled_dot_product_attention(
            by_group, keys, values, self._bias, scale=self._view.scale
        )
        return mixed.transpose(1, 2).reshape(queries.shape)


class Sparse:
    """For a CPU, which would pay in full for copies and padding: reads each place where it is."""

    def __init__(self, view: View, any_layer: Tensor) -> None:
        _, heads, size, _ = any_layer.shape
        self._scale = view.scale
        is_read = view.is_read().repeat_interleave(view.group_size, 0)
        self._cells = is_read.flatten().nonzero()[:, 0]
        self._grid = any_layer.new_full((heads, *is_read.shape), -math.inf)

        def read_cells(by_group: Tensor) -> Tensor:
            by_row = by_group.repeat_interleave(view.group_size, -2)
            return by_row.flatten(-2).index_select(-1, self._cells)

        # Head by head, so that a job's beams find the keys that they share in the CPU's cache.
        self._addresses = (read_cells(view.places) + _head_offsets(any_layer)).flatten()
        counts = view.lengths.repeat_interleave(view.group_size).repeat(heads)
        self._starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        bias = torch.zeros(len(self._addresses)) if view.bias is None else read_cells(view.bias)
        self._bias = torch.sparse_csr_tensor(
            self._starts,
            self._addresses,
            bias.flatten().to(any_layer.dtype),
            size=(len(counts), heads * size),
            check_invariants=False,
        )

    def __call__(self, queries: Tensor, layer: Tensor) -> Tensor:
        _, heads, _, head_size = layer.shape
        keys, values = layer.flatten(1, 2)
        by_head = queries.view(-1, heads, head_size).transpose(0, 1).flatten(0, 1).to(keys.dtype)
        scores = torch.sparse.sampled_addmm(self._bias, by_head, keys.T, alpha=self._scale)
        cells = self._cells.expand(heads, -1)
        self._grid.flatten(1).scatter_(1, cells, scores.values().view(heads, -1))
        weights = self._grid.softmax(-1).flatten(1).gather(1, cells)
        mixed = embedding_bag(
            self._addresses,
            values,
            self._starts,
            mode="sum",
            per_sample_weights=weights.flatten(),
            include_last_offset=True,
        )
        return mixed.view(heads, -1, head_size).transpose(0, 1).flatten(1).to(queries.dtype)


def _head_offsets(layer: Tensor) -> Tensor:
    """A column: where each head's places start, once heads and places are flattened."""
    _, heads, size, _ = layer.shape
    return torch.arange(0, heads * size, size, device=layer.device)[:, None]
