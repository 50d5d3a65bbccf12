"""An encoder over sequences that lie end to end, so that none is padded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend, Segments, indexes
from celeriac_workers.runtimes.networks.blocks import Layer

Embed = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From tokens, their positions and any token types to the first layer's input."""


@dataclass(frozen=True)
class Encoder:
    backend: Backend
    device: torch.device
    embed: Embed
    layers: Sequence[Layer]

    def __call__(
        self,
        sequences: Sequence[list[int]],
        types: Sequence[list[int]] | None = None,
        only_first: bool = False,
    ) -> Tensor:
        """A row for each token, or with `only_first` for the first of each sequence."""
        lengths = [len(tokens) for tokens in sequences]
        hidden = self.embed(
            indexes(np.concatenate(sequences), self.device),
            indexes(np.concatenate([np.arange(length) for length in lengths]), self.device),
            indexes(np.concatenate(types), self.device) if types else None,
        )
        return self.transform(hidden, lengths, only_first)

    def transform(self, hidden: Tensor, lengths: Sequence[int], only_first: bool = False) -> Tensor:
        """Runs the layers on the first one's input, which it may overwrite."""
        starts = indexes(np.cumsum([0, *lengths]), self.device)
        rows = torch.arange(sum(lengths), device=self.device)
        segments = Segments(starts, starts, rows, max(lengths))
        for layer in self.layers:
            attention = layer.attention
            queries = attention.project(hidden)
            # The projection itself serves as the cache, with a slot for each row.
            by_head = queries.view(len(rows), 3, attention.heads.queries, -1)
            keys_and_values = by_head[:, 1:].permute(1, 2, 0, 3)
            if only_first and layer is self.layers[-1]:
                queries, hidden = queries[starts[:-1]], hidden[starts[:-1]]
                segments = Segments(torch.arange(len(starts), device=self.device), starts, rows, 1)
            mixed = self.backend.attend(queries, keys_and_values, segments, attention.heads)
            hidden = layer.feed_forward(attention.output(mixed, hidden))
        return hidden
