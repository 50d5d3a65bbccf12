"""How many steps a generator's jobs take before they stop by themselves. Pure.

A job that reached its limit, was dropped or still runs only shows that it would have taken more.
The Kaplan-Meier estimate counts it as that, so one curve serves jobs with any limit.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Lengths = tuple[int, ...]
"""The 1st, 3rd, ... 99th percentile."""

_POINTS = 50
# Jobs that have never been seen to stop are taken to run this many times as long as any has.
_UNSEEN = 2


class Observed(NamedTuple):
    steps: int
    has_stopped: bool


def estimate(jobs: Iterable[Observed]) -> Lengths:
    # One that stopped at a length comes before one that went on from it.
    ordered = sorted(jobs, key=lambda job: (job.steps, not job.has_stopped))
    lengths: list[int] = []
    going_on = 1.0
    for index, job in enumerate(ordered):
        if job.has_stopped:
            going_on *= 1 - 1 / (len(ordered) - index)
            lengths += [max(1, job.steps)] * (round(_POINTS * (1 - going_on)) - len(lengths))
    return (*lengths, *[max(1, _UNSEEN * ordered[-1].steps)] * (_POINTS - len(lengths)))


def limited(lengths: Lengths, limit: int | None) -> Lengths:
    within = bisect_right(lengths, limit) if limit else len(lengths)
    return lengths[:within] + (limit or 0,) * (len(lengths) - within)


def median_after(lengths: Lengths, steps_made: float = 0) -> int:
    """Of the jobs that get past `steps_made`, or the longest if none does."""
    longer = lengths[bisect_right(lengths, steps_made) :] or lengths[-1:]
    return longer[len(longer) // 2]


def pooled(curves: Sequence[Lengths]) -> Lengths:
    """One curve for replicas that have each seen a part of the jobs."""
    return tuple(round(sum(points) / len(points)) for points in zip(*curves, strict=True))
