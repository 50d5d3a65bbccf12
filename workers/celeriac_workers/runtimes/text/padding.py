"""Batch sequences of different lengths without paying much for padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchLimits:
    tokens: int
    """The most tokens in one call, padding included."""
    padding: int
    """The most padding in one call: about as many tokens as a further call would cost."""


# A CPU is busy with a few hundred tokens and pays in full for padding. A GPU pays for calls.
CPU_LIMITS = BatchLimits(tokens=1024, padding=32)
GPU_LIMITS = BatchLimits(tokens=16_384, padding=4096)
ALONE = BatchLimits(tokens=0, padding=0)


def batches_by_length(lengths: Sequence[int], limits: BatchLimits) -> list[list[int]]:
    """Indexes into `lengths`, in batches within the limits. One that exceeds them goes alone."""
    batches: list[list[int]] = []
    real_tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        real_tokens += lengths[index]
        padded_tokens = (len(batches[-1]) + 1) * lengths[index] if batches else 0
        if 0 < padded_tokens <= min(limits.tokens, real_tokens + limits.padding):
            batches[-1].append(index)
        else:
            batches.append([index])
            real_tokens = lengths[index]
    return batches


def pad(
    sequences: Sequence[list[int]], filler: int, device: torch.device, left: bool = False
) -> dict[str, Tensor]:
    """The `input_ids` and `attention_mask` of one model call."""
    width = max(map(len, sequences))

    def widen(row: list[int], value: int) -> list[int]:
        gap = [value] * (width - len(row))
        return gap + row if left else row + gap

    ids = [widen(tokens, filler) for tokens in sequences]
    mask = [widen([1] * len(tokens), 0) for tokens in sequences]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }


def limits_on(device: torch.device) -> BatchLimits:
    return CPU_LIMITS if device.type == "cpu" else GPU_LIMITS
