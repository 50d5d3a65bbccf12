"""Attention over cache slots of different lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True, slots=True)
class Reach:
    """How far each slot is read. A CPU pays for every padded position, so long slots go apart."""

    shared: int
    """The length of the call that covers all slots."""
    long_slots: Sequence[tuple[int, int]] = ()
    """The slots that are longer than that, with their lengths."""


def cheapest_reach(lengths: Sequence[int], call_cost: int) -> Reach:
    """`call_cost` is in positions."""
    longest_first = sorted(enumerate(lengths), key=lambda slot: -slot[1])
    costs, apart = [], 0
    for _, length in longest_first:
        costs.append(apart + length * len(lengths))
        apart += length + call_cost
    count = costs.index(min(costs))
    return Reach(longest_first[count][1], longest_first[:count])


def attend(queries: Tensor, cache: Tensor, bias: Tensor, reach: Reach, scale: float) -> Tensor:
    """`cache` holds one layer's keys and values. `bias` hides what lies past each slot's length."""
    keys, values = cache[:, :, :, : reach.shared].unbind()
    mixed = scaled_dot_product_attention(
        queries, keys, values, bias[..., : reach.shared], scale=scale
    )
    for slot, length in reach.long_slots:
        one = slice(slot, slot + 1)
        keys, values = cache[:, one, :, :length].unbind()
        mixed[one] = scaled_dot_product_attention(
            queries[one], keys, values, bias[one, ..., :length], scale=scale
        )
    return mixed
