"""Attention keys and values of every running job, in one pool."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Places = NDArray[np.int64]


class Cache:
    """A place holds one token's keys and values, in every layer.

    Rows name the places that they read, so nothing moves when a job leaves or a beam forks, and a
    CUDA graph finds the pool where it was. A place must be written before it is read.
    """

    def __init__(
        self, layers: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.bytes_per_place = layers * 2 * heads * head_size * dtype.itemsize
        self.layers = [
            torch.empty(2, heads, 0, head_size, dtype=dtype, device=device) for _ in range(layers)
        ]
        """Each by key or value, head, place and feature."""
        self.moves = 0
        """How often the pool has been allocated anew."""
        self._is_taken = np.zeros(0, dtype=bool)

    def reserve(self, count: int, budget_bytes: int) -> None:
        """Make sure of `count` free places. The pool grows ahead of need, within the budget."""
        needed = int(self._is_taken.sum()) + count
        if needed > len(self._is_taken):
            self._resize(max(needed, min(2 * needed, budget_bytes // self.bytes_per_place)))

    def take(self, count: int) -> Places:
        """In ascending order. The lowest go first: a CPU pays only for pages that it touches."""
        places = np.flatnonzero(~self._is_taken)[:count]
        self._is_taken[places] = True
        return places

    def free(self, places: Places) -> None:
        self._is_taken[places] = False

    def clear(self) -> None:
        """Free every place and give the memory back."""
        self._is_taken[:] = False
        self._resize(0)

    def _resize(self, size: int) -> None:
        self.moves += 1
        in_use = int(np.flatnonzero(self._is_taken).max(initial=-1)) + 1
        # Layer by layer, so that the pool never exists twice.
        for index, old in enumerate(self.layers):
            _, heads, _, head_size = old.shape
            self.layers[index] = old.new_empty(2, heads, size, head_size)
            self.layers[index][:, :, :in_use] = old[:, :, :in_use]
        self._is_taken = np.pad(self._is_taken[:in_use], (0, size - in_use))


def store(layer: Tensor, places: Tensor, keys: Tensor, values: Tensor) -> None:
    """Write one row of `keys` and of `values` to each place, in one of the cache's layers."""
    _, heads, _, head_size = layer.shape
    for half, rows in zip(layer, (keys, values), strict=True):
        half.index_copy_(1, places, rows.view(-1, heads, head_size).transpose(0, 1).to(half.dtype))
