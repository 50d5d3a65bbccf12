"""Poisson arrivals at replicas that batch as the real ones do, on a virtual clock. Pure."""

import heapq
import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from celeriac._cost import Cost

_MIN_JOBS, _MAX_JOBS = 5_000, 100_000
# A run lasts this many times as long as a job in a full batch, so that the queue can settle.
_JOB_TIMES = 400
_SETTLING_SHARE = 0.1


class Sample(NamedTuple):
    """The work of one job. A job of a micro-batch takes one step."""

    steps: int = 1
    prompt: float = 1
    """The time to read its prompt, as a multiple of the mean."""


@dataclass(frozen=True)
class Latency:
    p50_s: float
    p99_s: float


def capacity(cost: Cost) -> float:
    """The jobs a second that one replica answers when its queue is never empty."""
    return cost.max_batch / _job_s(cost, cost.max_batch)


def simulate(
    cost: Cost, replicas: int, rate: float, samples: Sequence[Sample] = (Sample(),)
) -> Latency | None:
    """None if the queue grows without end. Jobs are drawn from `samples`."""
    if rate >= replicas * capacity(cost):
        return None
    rng = random.Random(0)
    count = min(max(round(rate * _JOB_TIMES * _job_s(cost, cost.max_batch)), _MIN_JOBS), _MAX_JOBS)
    arrivals = list(accumulate(rng.expovariate(rate) for _ in range(count)))
    ends = finish_times(cost, replicas, arrivals, rng.choices(samples, k=count), rng)
    latencies = [end - arrival for arrival, end in zip(arrivals, ends, strict=True)]
    return _percentiles(latencies[int(count * _SETTLING_SHARE) :])


def alone(cost: Cost, samples: Sequence[Sample] = (Sample(),)) -> Latency:
    """The latency with a replica for every job, which no set-up improves on."""
    rng = random.Random(0)
    return _percentiles(
        [
            (cost.gather_s if cost.max_batch > 1 else 0)
            + cost.join_s * prompt
            + _steps_s(cost, 1, steps, rng)
            for steps, prompt in rng.choices(samples, k=_MIN_JOBS)
        ]
    )


def finish_times(
    cost: Cost, replicas: int, arrivals: Sequence[float], work: Sequence[Sample], rng: random.Random
) -> list[float]:
    """When each job ends.

    Between steps a replica takes what waits, as far as it has room. An idle one is woken at once.
    """
    ends = [0.0] * len(arrivals)
    taken = 0
    # For each replica, the steps that it has made, and a heap of (last step, job).
    made = [0] * replicas
    held: list[list[tuple[int, int]]] = [[] for _ in range(replicas)]
    idle = list(range(replicas))
    busy: list[tuple[float, int]] = []
    now = 0.0

    while busy or taken < len(arrivals):
        if idle and taken < len(arrivals) and (not busy or arrivals[taken] < busy[0][0]):
            now, replica = max(now, arrivals[taken]), idle.pop()
        else:
            now, replica = heapq.heappop(busy)
        jobs, start = held[replica], now

        room_ends = min(taken + cost.max_batch - len(jobs), len(arrivals))
        if not jobs and taken < room_ends and arrivals[taken] <= now:
            is_filled_at = arrivals[min(taken + cost.max_batch, len(arrivals)) - 1]
            start = max(now, min(arrivals[taken] + cost.gather_s, is_filled_at))
        joining = range(taken, bisect_right(arrivals, start, taken, room_ends))
        for job in joining:
            heapq.heappush(jobs, (made[replica] + work[job].steps, job))
        taken += len(joining)
        if not jobs:
            idle.append(replica)
            continue
        start += cost.join_s * sum(work[job].prompt for job in joining)

        # Nothing changes until a job ends or another could join, so those steps are made at once.
        run = jobs[0][0] - made[replica]
        if len(jobs) < cost.max_batch and taken < len(arrivals):
            until_arrival = (arrivals[taken] - start) / cost.step_s(len(jobs))
            run = max(1, min(run, math.ceil(until_arrival)))
        end = start + _steps_s(cost, len(jobs), run, rng)
        made[replica] += run
        while jobs and jobs[0][0] == made[replica]:
            ends[heapq.heappop(jobs)[1]] = end
        heapq.heappush(busy, (end, replica))
    return ends


def _job_s(cost: Cost, together: int) -> float:
    return cost.steps * cost.step_s(together) + cost.join_s * together


def _steps_s(cost: Cost, jobs: int, steps: int, rng: random.Random) -> float:
    # `spread` is a mean absolute error, and the errors of successive steps partly cancel.
    sigma = cost.spread * math.sqrt(math.pi / 2 / steps)
    return steps * cost.step_s(jobs) * rng.lognormvariate(-sigma * sigma / 2, sigma)


def _percentiles(latencies: list[float]) -> Latency:
    latencies.sort()
    return Latency(latencies[len(latencies) // 2], latencies[int(len(latencies) * 0.99)])
