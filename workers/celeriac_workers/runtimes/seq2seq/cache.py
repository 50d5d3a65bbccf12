"""Attention keys and values for a changing set of sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from celeriac_workers.runtimes.seq2seq.attention import Reach, cheapest_reach

SHORTEST = 32
# What one more attention call costs on a CPU, in bytes of cache that it could read meanwhile.
CALL_COST_BYTES = 512 << 10


def bucket(count: int) -> int:
    """Round up to 1, 2, 3, 4, 6, 8, 12, 16, ..., so that sizes are few and change seldom."""
    step = 1 << max(0, count.bit_length() - 2)
    return -(-count // step) * step


def allocated_tokens(slots: int, length: int) -> int:
    """The tokens' worth of memory that a cache takes when it grows to this size."""
    return bucket(slots) * bucket(max(length, SHORTEST))


class Cache:
    """One slot per sequence. Slots in use come first, so a step reads a view and gathers nothing.

    Everything past a slot's length is zero. Masking alone would not do: a NaN left by an earlier
    sequence survives multiplication by zero.
    """

    def __init__(
        self, layers: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.lengths: list[int] = []
        self.bytes_per_token = layers * 2 * heads * head_size * dtype.itemsize
        # Layer, key or value, slot, head, position, feature.
        self._data = torch.zeros(layers, 2, 0, heads, 0, head_size, dtype=dtype, device=device)

    def add(self, lengths: Sequence[int]) -> int:
        """Open a slot of each length. Returns the index of the first."""
        first = len(self.lengths)
        self._reserve(first + len(lengths), max([*self.lengths, *lengths]))
        self.lengths += lengths
        return first

    def lengthen(self) -> None:
        """Give every slot one more position."""
        self._reserve(len(self.lengths), max(self.lengths) + 1)
        self.lengths = [length + 1 for length in self.lengths]

    def view(self) -> Tensor:
        """The slots in use, as far as the longest."""
        return self._data[:, :, : len(self.lengths), :, : max(self.lengths)]

    def reach(self) -> Reach:
        if not self._data.is_cpu:
            return Reach(max(self.lengths))
        bytes_per_position = self.bytes_per_token // len(self._data)
        return cheapest_reach(self.lengths, CALL_COST_BYTES // bytes_per_position)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Each target must be as long as its source."""
        used = self._data[:, :, :, :, : max(self.lengths[slot] for slot in sources)]
        used[:, :, targets] = used[:, :, sources]

    def remove(self, slot: int) -> None:
        """Free a slot. The last one moves into its place."""
        last = len(self.lengths) - 1
        used = self._data[:, :, :, :, : max(self.lengths[slot], self.lengths[last])]
        if slot != last:
            used[:, :, slot] = used[:, :, last]
        used[:, :, last] = 0
        self.lengths[slot] = self.lengths[last]
        self.lengths.pop()

    def clear(self) -> None:
        """Free every slot and give the memory back."""
        self.lengths = []
        self._data = self._zeros(0, 0)

    def _reserve(self, slots: int, length: int) -> None:
        if slots <= self._data.shape[2] and length <= self._data.shape[4]:
            return
        # Sized for now rather than for the largest past, which the memory budget doesn't count.
        grown = self._zeros(bucket(slots), bucket(max(length, SHORTEST)))
        if self.lengths:
            grown[:, :, : len(self.lengths), :, : max(self.lengths)] = self.view()
        self._data = grown

    def _zeros(self, slots: int, length: int) -> Tensor:
        layers, _, _, heads, _, head_size = self._data.shape
        return self._data.new_zeros(layers, 2, slots, heads, length, head_size)
