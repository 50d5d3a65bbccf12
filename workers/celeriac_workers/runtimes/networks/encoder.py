"""An encoder over sequences that lie end to end, so that none is padded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend, Heads, Layer, Linear, Segments, indexes

Embed = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From tokens, their positions and any token types to the first layer's input."""


class FirstTokenAttention:
    """A classifier's last attention, in which only each sequence's first token has a query.

    The weights of the keys are applied to that query, and those of the values to the mixed
    inputs, so no other token is projected. The keys' bias shifts all of a query's scores alike.
    """

    def __init__(self, backend: Backend, heads: Heads, query: Linear, key: Any, value: Any) -> None:
        self._backend, self._heads, self._query = backend, heads, query
        self._keys, self._values = (
            it.weight.unflatten(0, (heads.queries, -1)).clone() for it in (key, value)
        )
        self._value_bias = value.bias.clone()

    def __call__(self, firsts: Tensor, hidden: Tensor, segments: Segments) -> Tensor:
        by_head = (len(firsts), self._heads.queries, -1)
        queries = torch.einsum("nhs,hsw->nhw", self._query(firsts).view(by_head), self._keys)
        # The inputs serve every head, as both its keys and its values.
        cache = hidden.expand(2, 1, -1, -1)
        mixed = self._backend.attend(queries.flatten(1).contiguous(), cache, segments, self._heads)
        values = torch.einsum("nhw,hsw->nhs", mixed.view(by_head), self._values)
        return values.flatten(1).contiguous().add_(self._value_bias)


@dataclass(frozen=True)
class Encoder:
    backend: Backend
    device: torch.device
    embed: Embed
    layers: Sequence[Layer]
    only_first: FirstTokenAttention | None = None

    def __call__(self, sequences: Sequence[list[int]], types: Sequence[list[int]] = ()) -> Tensor:
        """A row for each token, or with `only_first` for the first of each sequence."""
        lengths = [len(tokens) for tokens in sequences]
        hidden = self.embed(
            indexes(np.concatenate(sequences), self.device),
            indexes(np.concatenate([np.arange(length) for length in lengths]), self.device),
            indexes(np.concatenate(types), self.device) if types else None,
        )
        return self.transform(hidden, lengths)

    def transform(self, hidden: Tensor, lengths: Sequence[int]) -> Tensor:
        """Runs the layers on the first one's input, which it may overwrite."""
        starts = indexes(np.cumsum([0, *lengths]), self.device)
        rows = torch.arange(sum(lengths), device=self.device)
        for layer in self.layers:
            attention = layer.attention
            if self.only_first and layer is self.layers[-1]:
                segments = Segments(torch.arange(len(starts), device=self.device), starts, rows, 1)
                hidden, all_tokens = hidden[starts[:-1]], hidden
                mixed = self.only_first(hidden, all_tokens, segments)
            else:
                queries = attention.project(hidden)
                # The projection itself serves as the cache, with a slot for each row.
                by_head = queries.view(len(rows), 3, attention.heads.queries, -1)
                keys_and_values = by_head[:, 1:].permute(1, 2, 0, 3)
                segments = Segments(starts, starts, rows, max(lengths))
                mixed = self.backend.attend(queries, keys_and_values, segments, attention.heads)
            hidden = layer.feed_forward(attention.output(mixed, hidden))
        return hidden
