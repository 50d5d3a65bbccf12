"""Whether a deadline can be met, and what to tell a caller who is turned away. Pure.

The decision is made here and enforced by the admit script, which is exact across gateways.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from celeriac.errors import DeadlineUnreachable, QueueFull, Refused
from celeriac.eta import Backlog, Supply, batch_start_s, continuous_s, queued_eta_s
from celeriac.fleet import ModelSpec

_BASE_MARGIN = 0.1
_MAX_AHEAD = 2**24
_RETRY_WITHOUT_ESTIMATE_S = 5.0
_MAX_RETRY_S = 300.0


@dataclass(frozen=True, slots=True)
class Allowance:
    max_load: int
    """The most jobs, running or ahead of it, with which a job is on time. -1 if it never is."""
    is_tight: bool = False
    """Whether jobs that come later could make it late, so that its `max_load` binds them too."""


def allowance(
    supply: Supply, backlog: Backlog, deadline_s: float, step_limit: int | None = None
) -> Allowance:
    cost = supply.cost
    budget_s = deadline_s / (1 + _BASE_MARGIN + cost.spread)
    if cost.continuous:
        steps = cost.most_steps(step_limit)
        max_load = _most(lambda others: continuous_s(supply, others, steps), budget_s)
        return Allowance(max_load, is_tight=0 <= max_load < supply.slots - 1)

    # Later arrivals will join the job's batch, so it is priced as full. Where a full batch is too
    # slow for this deadline, the queue is held to a batch that is not.
    size, max_ahead = cost.max_batch, _MAX_AHEAD
    if cost.step_s(size) + cost.step_s(1) > budget_s:
        size = max(1, min(size, _most(cost.step_s, budget_s / 2)))
        max_ahead = size - 1
    ahead = _most(lambda ahead: batch_start_s(supply, backlog, ahead), budget_s - cost.step_s(size))
    return Allowance(-1 if ahead < 0 else min(ahead, max_ahead) + backlog.running)


def _most(time_s: Callable[[int], float], budget_s: float) -> int:
    """The largest count whose time is within the budget, or -1."""
    return bisect_right(range(_MAX_AHEAD), budget_s, key=time_s) - 1


def refusal(
    limit: str,
    spec: ModelSpec,
    supply: Supply | None,
    backlog: Backlog,
    position: int,
    deadline_s: float | None,
    step_limit: int | None = None,
) -> Refused:
    """Explain that `limit` turned away a job that would have waited behind `position` others."""
    eta_s, retry_s = None, _RETRY_WITHOUT_ESTIMATE_S
    wait = "No wait can be predicted yet"
    if supply:
        eta_s = round(queued_eta_s(supply, backlog, position, step_limit), 3)
        wait = f"The predicted wait is {eta_s:.3g} s"
        # Come back when the excess has been worked off, or a tenth of a full queue has.
        excess_s = eta_s - deadline_s if deadline_s and limit in _DEADLINE_CAUSES else eta_s / 10
        retry_s = min(max(excess_s, supply.cost.step_s(1)), _MAX_RETRY_S)

    if limit in _DEADLINE_CAUSES:
        cause = _DEADLINE_CAUSES[limit].format(model=spec.name, deadline_s=deadline_s)
        return DeadlineUnreachable(f"{cause} {wait}.", retry_s, limit, eta_s)
    cause = _ROOM_CAUSES[limit].format(spec=spec)
    return QueueFull(f"{cause} {wait}.", retry_s, limit, eta_s)


_DEADLINE_CAUSES = {
    "deadline": "{model} can't promise an answer within the deadline of {deadline_s:g} s.",
    "running_deadlines": "Another job on {model} would make running jobs miss their deadlines.",
}
_ROOM_CAUSES = {
    "max_jobs": "{spec.name} has queued its limit of {spec.max_jobs} jobs (queue.max_jobs).",
    "max_bytes": "{spec.name} has queued its limit of {spec.max_bytes} bytes (queue.max_bytes).",
    "redis_memory": "Redis's memory is too full to take this job and still write results.",
}
