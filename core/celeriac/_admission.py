"""Whether a deadline can be met, and what to tell a caller who is turned away. Pure.

The decision is made here and enforced by the enqueue script, which is exact across gateways.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from celeriac._cluster import ModelSpec
from celeriac._cost import AVERAGE_JOB, Cost, Demand, Price
from celeriac._eta import Backlog, Supply, batch_start_s, continuous_s, queued_eta_s
from celeriac.errors import DeadlineUnreachable, QueueFull, Refused

Limit = Literal["max_jobs", "max_bytes", "redis_memory", "deadline", "running_deadlines", "quota"]

# For what no replica measures: the way through the gateway, and the reply.
_BASE_MARGIN = 0.15
# A generator's job takes many steps, whose errors mostly cancel out.
_GENERATOR_MARGIN_SHARE = 0.45
# Jobs whose lengths vary by this share of their mean end at scattered times.
_WAVELESS_VARIATION = 0.3
_MAX_COUNT = 8**8
_RETRY_WITHOUT_ESTIMATE_S = 5.0
_MIN_RETRY_S = 0.01
_MAX_RETRY_S = 300.0


@dataclass(frozen=True, slots=True)
class Allowance:
    max_load: int
    """The most jobs, running or ahead of it, with which a job is on time. -1 if it never is."""
    is_tight: bool = False
    """Whether jobs that come later could make it late, so that its `max_load` binds them too."""


def allowance(
    supply: Supply,
    backlog: Backlog,
    deadline_s: float,
    demand: Demand = AVERAGE_JOB,
    level: int | None = None,
) -> Allowance:
    cost = supply.cost
    margin = (_BASE_MARGIN + cost.spread) * (_GENERATOR_MARGIN_SHARE if cost.steps > 1 else 1)
    budget_s = deadline_s / (1 + margin) - cost.gather_s
    if cost.continuous:
        return _generator_allowance(supply, backlog, budget_s, cost.price(demand), level)

    size = _affordable_batch(cost, budget_s)
    wait_s = budget_s - cost.step_s(size)
    batches = 1 + _most(lambda batches: batch_start_s(supply, backlog, batches), wait_s)
    if not batches:
        return Allowance(-1)
    places = batches * size if size == cost.max_batch else size
    ahead = _most(lambda ahead: backlog.claimed_before(ahead, level), places - 1)
    return Allowance(ahead + backlog.running)


def _generator_allowance(
    supply: Supply, backlog: Backlog, budget_s: float, price: Price, level: int | None
) -> Allowance:
    cost, slots, running = supply.cost, supply.slots, backlog.running
    # Jobs of like length that start together end together, so places come free in waves.
    likeness = max(0.0, 1 - cost.steps_sd / cost.steps / _WAVELESS_VARIATION)

    def time_s(load: int) -> float:
        others = min(load, running) + backlog.claimed_before(max(0, load - running), level)
        if others >= slots:
            rest_of_wave = -(others + 1) % slots
            others += round(likeness * rest_of_wave)
        return continuous_s(supply, others, price, steps=price.lengths[-1])

    max_load = _most(time_s, budget_s)
    return Allowance(max_load, is_tight=0 <= max_load < slots - 1)


def _affordable_batch(cost: Cost, budget_s: float) -> int:
    """The size that a job's batch is priced at, and that the queue is held to if it isn't full.

    Later arrivals will join the batch, so it is as large as can be. But half of the time beyond
    the fixed cost is kept for waiting, since no batch fills unless jobs may wait for it.
    """
    size = _most(cost.step_s, (budget_s + cost.fixed_s) / 2)
    return max(1, min(size, cost.max_batch))


def _most(measure: Callable[[int], float], bound: float) -> int:
    """The largest count whose measure is within the bound, or -1. The measure never falls."""
    end = 1
    while end < _MAX_COUNT and measure(end) <= bound:
        end *= 8
    return bisect_right(range(end), bound, lo=end // 8, key=measure) - 1


def refusal(
    limit: str,
    spec: ModelSpec,
    supply: Supply | None,
    backlog: Backlog,
    position: int,
    deadline_s: float | None,
    demand: Demand = AVERAGE_JOB,
    level: int | None = None,
    is_paused: bool = False,
) -> Refused:
    """Explain that `limit` turned away a job that would have waited behind `position` others."""
    eta_s, retry_s = None, _RETRY_WITHOUT_ESTIMATE_S
    wait = f"{spec.name} is paused" if is_paused else "No wait can be predicted yet"
    if supply:
        eta_s = round(queued_eta_s(supply, backlog, position, demand, level), 3)
        wait = f"The predicted wait is {eta_s:,.3f} s"
        # Come back when the excess has been worked off, or a tenth of a full queue has.
        excess_s = eta_s - deadline_s if deadline_s and limit in _DEADLINE_CAUSES else eta_s / 10
        retry_s = min(max(excess_s, _turnover_s(supply.cost)), _MAX_RETRY_S)

    if limit in _DEADLINE_CAUSES:
        cause = _DEADLINE_CAUSES[limit].format(model=spec.name, deadline_s=deadline_s)
        return DeadlineUnreachable(f"{cause} {wait}.", retry_s, limit, eta_s)
    cause = _ROOM_CAUSES[limit].format(spec=spec)
    return QueueFull(f"{cause} {wait}.", retry_s, limit, eta_s)


def _turnover_s(cost: Cost) -> float:
    """The time of one job alone. No place is sure to come free sooner."""
    return max(cost.join_s + cost.steps * cost.step_s(1), _MIN_RETRY_S)


_DEADLINE_CAUSES = {
    "deadline": "{model} can't promise an answer within the deadline of {deadline_s:g} s.",
    "running_deadlines": "Another job on {model} would make running jobs miss their deadlines.",
}
_ROOM_CAUSES = {
    "max_jobs": "{spec.name} has queued its limit of {spec.max_jobs} jobs (queue.max_jobs).",
    "max_bytes": "This job would take {spec.name} past {spec.max_bytes} bytes (queue.max_bytes).",
    "redis_memory": "Redis's memory is too full to take this job and still write results.",
}
