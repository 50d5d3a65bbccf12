"""Pick the next tokens of every job in a step: greedily, by sampling, or for beams."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from celeriac_workers.runtimes.generation import rules
from celeriac_workers.runtimes.generation.codec import Logprob
from celeriac_workers.runtimes.generation.distribution import (
    WARPERS,
    Shape,
    draw,
    draw_distinct,
    random_bits,
)
from celeriac_workers.runtimes.generation.job import Job
from celeriac_workers.runtimes.generation.search import Choice

SETTINGS = {*rules.SETTINGS, *WARPERS, "renormalize_logits"}
"""The rarer settings of transformers that are implemented here."""


class Member(NamedTuple):
    """A job, and its rows in the step's scores."""

    job: Job
    rows: range


Choices = dict[Job, list[Choice]]


def choose(jobs: Sequence[Job], logits: Tensor) -> Choices:
    """`logits` has the rows of each job in turn, and is overwritten. No job is changed.

    Jobs of one kind are handled together, since each read from a GPU waits for it.
    """
    starts = accumulate((len(job.search.rows) for job in jobs), initial=0)
    members = [
        Member(job, range(start, start + len(job.search.rows)))
        for job, start in zip(jobs, starts, strict=False)
    ]
    greedy: list[Member] = []
    beams: list[Member] = []
    sampled_beams: list[Member] = []
    sampled: dict[Shape, list[Member]] = defaultdict(list)
    logprobs = {}
    for member in members:
        decoding = member.job.search.decoding
        if decoding.num_beams > 1:
            (sampled_beams if decoding.do_sample else beams).append(member)
        else:
            (sampled[Shape.of(decoding)] if decoding.do_sample else greedy).append(member)
        if decoding.logprobs is not None:
            logprobs[member.job] = _own(member, logits).log_softmax(-1)

    scores = _apply_rules(members, beams + sampled_beams, logits)
    choices = _greedy(greedy, scores) | _beams(beams, scores)
    for shape, alike in sampled.items():
        choices |= _sample(alike, shape, scores)
    for member in sampled_beams:
        choices[member.job] = _sample_beams(member, scores)
    for job, own in logprobs.items():
        choices[job] = _with_logprobs(job, choices[job], own)
    return choices


def _own(member: Member, scores: Tensor) -> Tensor:
    return scores[member.rows.start : member.rows.stop]


def _gather(members: Sequence[Member], scores: Tensor) -> Tensor:
    rows = [row for member in members for row in member.rows]
    return scores if len(rows) == len(scores) else scores[rows]


def _apply_rules(members: Sequence[Member], beams: Sequence[Member], scores: Tensor) -> Tensor:
    # As in transformers, the rules see a beam's log-probabilities, and other rows' raw logits.
    if len(beams) == len(members):
        scores = scores.log_softmax(-1)
    elif rows := [row for member in beams for row in member.rows]:
        scores[rows] = scores[rows].log_softmax(-1)

    rare = [
        (it.job.rare_rules, it.job.search, _own(it, scores)) for it in members if it.job.rare_rules
    ]
    for processors, search, own in rare:
        rules.apply_processors(processors.before, search, own)
    rules.apply_common_rules([member.job.search for member in members], scores)
    for processors, search, own in rare:
        rules.apply_processors(processors.after, search, own)
    for member in members:
        member.job.constrain(scores, member.rows)
    return scores


def _greedy(members: Sequence[Member], scores: Tensor) -> Choices:
    if not members:
        return {}
    # NumPy's argmax is vectorized and torch's is not.
    best = (scores.numpy() if scores.is_cpu else scores).argmax(-1).tolist()
    return {job: [Choice(job.search.rows[0], best[rows.start])] for job, rows in members}


def _sample(members: Sequence[Member], shape: Shape, scores: Tensor) -> Choices:
    candidates, tokens = shape.candidates(_gather(members, scores))
    bits = [
        random_bits(job.seed, row.number, job.search.steps)
        for job, _ in members
        for row in job.search.rows
    ]
    drawn = iter(tokens.gather(1, draw(candidates, bits))[:, 0].tolist())
    return {job: [Choice(row, next(drawn)) for row in job.search.rows] for job, _ in members}


def _beams(members: Sequence[Member], scores: Tensor) -> Choices:
    if not members:
        return {}
    for member in members:
        if member.job.search.decoding.extras.get("renormalize_logits"):
            _own(member, scores).copy_(_own(member, scores).log_softmax(-1))
    # One row may supply all of its job's survivors, behind every end token.
    count = max(len(rows) + len(job.search.end_tokens) for job, rows in members)
    top = _gather(members, scores).topk(min(count, scores.shape[1]))
    so_far = scores.new_tensor([[row.score] for job, _ in members for row in job.search.rows])
    # Summed in float32, as transformers does, so that close calls fall the same way.
    by_row = zip(top.indices.tolist(), (top.values + so_far).tolist(), strict=True)
    return {
        job: _best_first(
            [Choice(row, *it) for row in job.search.rows for it in zip(*next(by_row), strict=True)]
        )
        for job, _ in members
    }


def _sample_beams(member: Member, scores: Tensor) -> list[Choice]:
    search = member.job.search
    per_row = max(2, 1 + len(search.end_tokens))
    candidates, tokens = Shape.of(search.decoding).candidates(_own(member, scores), per_row)
    if search.decoding.extras.get("renormalize_logits"):
        candidates = candidates.log_softmax(-1)
    totals = (candidates + scores.new_tensor([[row.score] for row in search.rows])).flatten()
    bits = random_bits(member.job.seed, search.steps)
    drawn = draw_distinct(totals, per_row * len(search.rows), bits)
    rows = [search.rows[index // tokens.shape[1]] for index in drawn.tolist()]
    return _best_first(
        [*map(Choice, rows, tokens.flatten()[drawn].tolist(), totals[drawn].tolist())]
    )


def _best_first(choices: list[Choice]) -> list[Choice]:
    return sorted(choices, key=lambda choice: -choice.score)


def _with_logprobs(job: Job, choices: list[Choice], logprobs: Tensor) -> list[Choice]:
    search = job.search
    if search.steps < len(search.replay):
        choices = [Choice(search.rows[0], search.replay[search.steps])]
    rows = [search.rows.index(choice.row) for choice in choices]
    reports = logprobs_of(
        logprobs, rows, [it.token for it in choices], search.decoding.logprobs or 0
    )
    return [it._replace(logprob=report) for it, report in zip(choices, reports, strict=True)]


def logprobs_of(logprobs: Tensor, rows: list[int], tokens: list[int], count: int) -> list[Logprob]:
    """For each token in its row, with that row's `count` likeliest."""
    top = torch.topk(logprobs, min(count, logprobs.shape[1]))
    likeliest = [
        [*zip(*it, strict=True)]
        for it in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
    values = logprobs[rows, tokens].tolist()
    return [Logprob(value, likeliest[row]) for row, value in zip(rows, values, strict=True)]
