"""Pick each job's next tokens: greedily, by sampling, or by beam search."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from celeriac_workers.runtimes.seq2seq.rules import Row, apply_rules
from celeriac_workers.runtimes.text.decoding import Decoding

# Only the first beam counts at the first step, or all would pick the same token.
UNSTARTED = -1e9


class Candidate(NamedTuple):
    score: float
    parent: Row
    token: int


class Fork(NamedTuple):
    """The row in the slot `target` now continues the sequence in `source`."""

    source: int
    target: int


class Search:
    """A job's rows. Each takes one token a step, until all have ended."""

    def __init__(self, decoding: Decoding, start_token: int, end_tokens: Sequence[int]) -> None:
        self.decoding = decoding
        self.rows = [Row(decoding, [start_token]) for _ in range(decoding.rows)]
        self.result: list[list[int]] | None = None
        """Once it is over, each sequence's new tokens. Any after an end token mean nothing."""
        self._end_tokens = end_tokens


class Greedy(Search):
    def extend(self, token: int) -> None:
        tokens = self.rows[0].tokens
        tokens.append(token)
        if token in self._end_tokens or len(tokens) > self.decoding.max_new_tokens:
            self.result = [tokens[1:]]


class Sampling(Search):
    def __init__(
        self, decoding: Decoding, start_token: int, end_tokens: Sequence[int], device: torch.device
    ) -> None:
        super().__init__(decoding, start_token, end_tokens)
        self._open = set(self.rows)
        # A stream of its own, so that the job's draws don't depend on its neighbours.
        self._random = torch.Generator(device)
        if decoding.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(decoding.seed)

    def draw(self, scores: Tensor) -> Tensor:
        own = scores[[row.slot for row in self.rows]] / self.decoding.temperature
        chances = _narrow(own, self.decoding.top_k, self.decoding.top_p).softmax(-1)
        # An exponential race draws as `multinomial` does, but can't raise on one job's NaN.
        noise = torch.empty_like(chances).exponential_(generator=self._random)
        return likeliest(chances.div_(noise))

    def extend(self, tokens: Sequence[int]) -> None:
        for row, token in zip(self.rows, tokens, strict=True):
            row.tokens.append(token)
            if token in self._end_tokens:
                self._open.discard(row)
        if not self._open or len(self.rows[0].tokens) > self.decoding.max_new_tokens:
            self.result = [row.tokens[1:] for row in self.rows]


class Beams(Search):
    def __init__(self, decoding: Decoding, start_token: int, end_tokens: Sequence[int]) -> None:
        super().__init__(decoding, start_token, end_tokens)
        for row in self.rows[1:]:
            row.score = UNSTARTED
        self._finished: list[tuple[float, list[int]]] = []

    def extend(self, candidates: list[Candidate]) -> list[Fork]:
        width, step = len(self.rows), len(self.rows[0].tokens)
        out_of_steps = step == self.decoding.max_new_tokens
        candidates.sort(key=lambda candidate: -candidate.score)
        for score, parent, token in candidates[:width]:
            if out_of_steps or token in self._end_tokens:
                self._finished.append((self._rank(score, step), [*parent.tokens[1:], token]))
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]

        survivors = [it for it in candidates if it.token not in self._end_tokens][:width]
        if out_of_steps or self._is_settled(survivors[0].score, step):
            best = self._finished[: self.decoding.num_return_sequences]
            self.result = [tokens for _, tokens in best]
            return []
        return self._seat(survivors)

    def _rank(self, score: float, length: int) -> float:
        return score / math.pow(length, self.decoding.length_penalty)

    def _is_settled(self, best_open_score: float, step: int) -> bool:
        decoding = self.decoding
        if len(self._finished) < decoding.num_beams:
            return False
        if decoding.early_stopping is True:
            return True
        length_helps = decoding.early_stopping == "never" and decoding.length_penalty > 0
        hoped = self._rank(best_open_score, decoding.max_new_tokens if length_helps else step)
        return hoped <= self._finished[-1][0]

    def _seat(self, survivors: Sequence[Candidate]) -> list[Fork]:
        """A parent's first child keeps its row, so only further children are forks."""
        parents = {survivor.parent for survivor in survivors}
        spare = [row for row in self.rows if row not in parents]
        sequences = [[*parent.tokens, token] for _, parent, token in survivors]
        forks = []
        for (score, parent, _), tokens in zip(survivors, sequences, strict=True):
            if parent in parents:
                parents.remove(parent)
                row = parent
            else:
                row = spare.pop()
                forks.append(Fork(parent.slot, row.slot))
            row.score, row.tokens = score, tokens
        return forks


def can_search(decoding: Decoding) -> bool:
    """Whether the searches here implement all of a job's settings."""
    return not decoding.extras and not (decoding.do_sample and decoding.num_beams > 1)


def start_search(
    decoding: Decoding, start_token: int, end_tokens: Sequence[int], device: torch.device
) -> Search:
    if decoding.do_sample:
        return Sampling(decoding, start_token, end_tokens, device)
    return (Beams if decoding.num_beams > 1 else Greedy)(decoding, start_token, end_tokens)


def advance(searches: Sequence[Search], logits: Tensor, end_tokens: Sequence[int]) -> list[Fork]:
    """Extend every search by one token, reading from the device once for each kind of search."""
    greedy = [search for search in searches if isinstance(search, Greedy)]
    sampling = [search for search in searches if isinstance(search, Sampling)]
    beams = [search for search in searches if isinstance(search, Beams)]

    # As in transformers, the rules see a beam's log-probabilities, and other rows' raw logits.
    beam_slots = [row.slot for search in beams for row in search.rows]
    if len(beam_slots) == len(logits):
        logits = logits.log_softmax(-1)
    elif beam_slots:
        logits[beam_slots] = logits[beam_slots].log_softmax(-1)
    apply_rules(logits, (row for search in searches for row in search.rows), end_tokens)

    if greedy:
        best = likeliest(logits).tolist()
        for search in greedy:
            search.extend(best[search.rows[0].slot])
    if sampling:
        drawn = iter(torch.cat([sampler.draw(logits) for sampler in sampling]).tolist())
        for sampler in sampling:
            sampler.extend([next(drawn) for _ in sampler.rows])
    return _advance_beams(beams, logits, len(end_tokens)) if beams else []


def _advance_beams(beams: Sequence[Beams], scores: Tensor, end_token_count: int) -> list[Fork]:
    # One row may supply all of its job's survivors, behind every end token.
    count = max(len(search.rows) for search in beams) + end_token_count
    top = scores.topk(min(count, scores.shape[1]))
    so_far = [0.0] * len(scores)
    for search in beams:
        for row in search.rows:
            so_far[row.slot] = row.score
    # Summed in float32, as transformers does, so that close calls fall the same way.
    totals = (top.values + scores.new_tensor(so_far)[:, None]).tolist()
    tokens = top.indices.tolist()
    forks = []
    for search in beams:
        candidates = [
            Candidate(total, row, token)
            for row in search.rows
            for total, token in zip(totals[row.slot], tokens[row.slot], strict=True)
        ]
        forks += search.extend(candidates)
    return forks


def likeliest(scores: Tensor) -> Tensor:
    if scores.is_cpu:
        # NumPy's argmax is vectorised and torch's is not.
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def _narrow(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the `top_k` best tokens, then the fewest of those whose chances reach `top_p`."""
    if not top_k and top_p == 1:
        return scores
    best, tokens = scores.topk(min(top_k or scores.shape[1], scores.shape[1]))
    if top_p < 1:
        reached = best.softmax(-1).cumsum(-1) >= top_p
        best[:, 1:].masked_fill_(reached[:, :-1], -math.inf)
    return torch.full_like(scores, -math.inf).scatter_(1, tokens, best)
