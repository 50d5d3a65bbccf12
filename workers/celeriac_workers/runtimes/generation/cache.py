"""Attention keys and values of every running job, in one pool."""

from collections.abc import Sequence

import torch

SCRATCH_SLOT = 0
"""Is never handed out. A step's padding writes there."""


class Cache:
    """A slot holds one token's keys and values, in every layer.

    Each sequence has a table of its slots, so nothing moves when a job leaves or a beam forks, and
    a job holds only as many as it has tokens. A slot must be written before it is read.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.bytes_per_slot = sum(2 * heads * size for heads, size in shapes) * dtype.itemsize
        self.layers = [
            torch.empty(2, heads, 1, size, dtype=dtype, device=device) for heads, size in shapes
        ]
        """Each by key or value, head, slot and feature."""
        self.size = 0
        """The slots that can be handed out before the pool has to grow."""
        self._highest = SCRATCH_SLOT
        self._freed: list[int] = []

    @property
    def taken(self) -> int:
        return self._highest - len(self._freed)

    def take(self, count: int) -> list[int]:
        """Freed slots go first: a CPU pays only for the pages that it has touched."""
        kept = max(0, len(self._freed) - count)
        slots = self._freed[kept:]
        del self._freed[kept:]
        first, self._highest = self._highest + 1, self._highest + count - len(slots)
        return [*slots, *range(first, self._highest + 1)]

    def free(self, slots: Sequence[int]) -> None:
        self._freed += slots

    def clear(self) -> None:
        """Free every slot and give the memory back."""
        self._highest, self._freed = SCRATCH_SLOT, []
        self.resize(0)

    def resize(self, size: int) -> None:
        kept = min(self._highest, self.size) + 1
        # Layer by layer, so that the pool never exists twice.
        for index, old in enumerate(self.layers):
            _, heads, _, head_size = old.shape
            self.layers[index] = old.new_empty(2, heads, size + 1, head_size)
            self.layers[index][:, :, :kept] = old[:, :, :kept]
        self.size = size
