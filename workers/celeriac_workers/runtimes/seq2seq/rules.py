"""What a job's params allow as the next token."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from celeriac_workers.runtimes.text.decoding import Decoding


@dataclass(slots=True, eq=False)
class Row:
    """One sequence being decoded."""

    decoding: Decoding
    tokens: list[int]
    """The start token, then the new ones."""
    slot: int = -1
    """Its index in a step's input and logits."""
    score: float = 0.0
    """A beam's log-probability so far."""


def apply_rules(scores: Tensor, rows: Iterable[Row], end_tokens: Sequence[int]) -> None:
    """Penalise, ban and force tokens in place, with a few tensor operations for all the rows."""
    width = scores.shape[1]
    repeated: list[int] = []
    penalties: list[float] = []
    banned: list[int] = []
    forced: dict[int, int] = {}
    for row in rows:
        decoding, tokens, offset = row.decoding, row.tokens, row.slot * width
        if decoding.repetition_penalty != 1:
            seen = set(tokens)
            repeated += [offset + token for token in seen]
            penalties += [decoding.repetition_penalty] * len(seen)
        if size := decoding.no_repeat_ngram_size:
            banned += [offset + token for token in repeating_tokens(tokens, size)]
        if len(tokens) <= decoding.min_new_tokens:
            banned += [offset + token for token in end_tokens]
        if (token := forced_token(decoding, len(tokens))) is not None:
            forced[row.slot] = token

    flat = scores.view(-1)
    if repeated:
        places = torch.tensor(repeated, device=scores.device)
        before, penalty = flat[places], scores.new_tensor(penalties)
        flat[places] = torch.where(before < 0, before * penalty, before / penalty)
    if banned:
        flat[banned] = -math.inf
    if forced:
        scores[list(forced)] = -math.inf
        scores[list(forced), list(forced.values())] = 0


def repeating_tokens(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` which `tokens` already holds."""
    if size == 1:
        return tokens
    last, tail = tokens[-1], tokens[1 - size :]
    return [
        tokens[end]
        for end in range(size - 1, len(tokens))
        if tokens[end - 1] == last and tokens[end + 1 - size : end] == tail
    ]


def forced_token(decoding: Decoding, step: int) -> int | None:
    """The only token allowed as the `step`th new one, counting from 1."""
    if step == decoding.max_new_tokens and decoding.forced_eos_token_id is not None:
        return decoding.forced_eos_token_id
    return decoding.forced_bos_token_id if step == 1 else None
