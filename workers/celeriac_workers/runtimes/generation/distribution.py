"""The distribution that a sampled token is drawn from, and the draw."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from celeriac_workers.runtimes.generation.decoding import Decoding

WARPERS: dict[str, Callable[..., Any]] = {
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
"""The rarer settings, in transformers' order."""


class Shape(NamedTuple):
    """The settings that shape a distribution. Rows with equal ones are shaped together."""

    temperature: float
    top_k: int
    top_p: float
    warpers: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, decoding: Decoding) -> "Shape":
        given = [(name, decoding.extras[name]) for name in WARPERS if name in decoding.extras]
        # transformers ignores the others outside this range.
        rare = tuple((name, it) for name, it in given if 0 < it < 1 or (name, it) == ("min_p", 1))
        return cls(decoding.temperature, decoding.top_k, decoding.top_p, rare)

    def candidates(self, scores: Tensor, fewest: int = 1) -> tuple[Tensor, Tensor]:
        """Scores and their tokens, by row. Most tokens that can't be drawn are left out."""
        scores, width = scores / self.temperature, scores.shape[1]
        tokens = torch.arange(width, device=scores.device).expand_as(scores)
        if self.top_k:
            scores, tokens = scores.topk(min(max(self.top_k, fewest), width))
        if self.top_p < 1:
            chances = scores.softmax(-1)
            if not self.top_k:
                # Sorting a whole vocabulary is slow, and tokens under this can't add up to matter.
                count = int((chances >= (1 - self.top_p) / width).sum(-1).max())
                scores, tokens = scores.topk(min(max(count, fewest), width))
                chances = chances.gather(1, tokens)
            has_enough = chances.cumsum(-1) >= self.top_p
            scores[:, fewest:].masked_fill_(has_enough[:, fewest - 1 : -1], -math.inf)
        for name, value in self.warpers:
            # Given no choice at all, a warper would index past the end.
            scores = scores.masked_fill(~(scores.amax(-1, keepdim=True) > -math.inf), 0)
            scores = WARPERS[name](value, min_tokens_to_keep=fewest)(None, scores)
        return scores, tokens


def random_bits(seed: int | str, *place: int) -> int:
    """53 of them, which depend on the seed and the place alone, and not on any earlier draw."""
    digest = hashlib.blake2b(repr((seed, *place)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 11


def draw(scores: Tensor, bits: Sequence[int]) -> Tensor:
    """A column with an index for each row. Unlike `multinomial`, it can't raise on a job's NaN."""
    reached = scores.softmax(-1).cumsum(-1)
    # Above 0, or a leading token with no chance could be drawn.
    shares = scores.new_tensor([[(it + 1) / 2**53] for it in bits])
    return torch.searchsorted(reached, shares * reached[:, -1:]).clamp_(max=scores.shape[1] - 1)


def draw_distinct(scores: Tensor, count: int, bits: int) -> Tensor:
    """Indexes into a vector, drawn without replacement: the best after adding Gumbel noise."""
    noise = torch.empty(len(scores)).exponential_(generator=torch.Generator().manual_seed(bits))
    return (scores - noise.log_().to(scores.device)).topk(min(count, len(scores))).indices
