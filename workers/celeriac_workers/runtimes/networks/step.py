"""The input of one pass through a decoder: new tokens of many sequences, end to end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Segments, Slots, indexes


class Chunk(NamedTuple):
    """The tokens of one sequence that a step reads: its latest, or a part of its prompt."""

    tokens: list[int]
    slots: Slots
    """Of the whole sequence up to the last of these."""
    encoded: Slots | None
    """Of its encoder's output."""
    outputs: int
    """How many rows of logits its last token gives. Beams start from several equal ones."""


class Step(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where each token's keys and values go."""
    own: Segments
    cross: Segments | None
    outputs: Tensor | None
    """The tokens whose logits are wanted. None if every sequence has one token and wants them."""


def step_of(chunks: Sequence[Chunk], device: torch.device) -> Step:
    counts = [len(chunk.tokens) for chunk in chunks]
    own = Segments.of(counts, [chunk.slots for chunk in chunks], device)
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    for chunk in chunks:
        first = len(chunk.slots) - len(chunk.tokens)
        tokens += chunk.tokens
        positions += range(first, len(chunk.slots))
        slots += chunk.slots[first:].tolist()

    wanted = [chunk.outputs for chunk in chunks]
    outputs = None
    if not {*counts, *wanted} <= {1}:
        outputs = indexes(np.repeat(np.cumsum(counts) - 1, wanted), device)
    return Step(
        indexes(tokens, device),
        indexes(positions, device),
        indexes(slots, device),
        own,
        _cross_segments(chunks, device),
        outputs,
    )


def _cross_segments(chunks: Sequence[Chunk], device: torch.device) -> Segments | None:
    """A job's beams are one segment, so that its encoder's output is read once for them all."""
    counts: list[int] = []
    tables: list[Slots] = []
    for chunk in chunks:
        if chunk.encoded is None:
            return None
        if not tables or chunk.encoded is not tables[-1]:
            counts.append(0)
            tables.append(chunk.encoded)
        counts[-1] += len(chunk.tokens)
    return Segments.of(counts, tables, device)
