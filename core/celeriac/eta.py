"""From cost, live replicas and backlog to the time that a job will take. Pure."""

import math
from dataclasses import dataclass

import msgspec

from celeriac.cost import Cost


class Batch(msgspec.Struct, frozen=True):
    """The jobs that one replica holds."""

    size: int
    age_s: float


class Backlog(msgspec.Struct, frozen=True):
    queued: tuple[int, int, int] = (0, 0, 0)
    """High, normal and low."""
    batches: tuple[Batch, ...] = ()
    oldest_s: float | None = None

    @property
    def running(self) -> int:
        return sum(batch.size for batch in self.batches)

    def ahead_of(self, level: int) -> int:
        """The waiting jobs that a new one at this priority level comes after."""
        return sum(self.queued[:level])


@dataclass(frozen=True, slots=True)
class Rival:
    """Another model with work for the same replicas. It takes a turn after each of ours."""

    turn_s: float
    turns: float


@dataclass(frozen=True, slots=True)
class Supply:
    """What serves a model."""

    cost: Cost
    replicas: int
    rivals: tuple[Rival, ...] = ()

    @property
    def slots(self) -> int:
        return self.replicas * self.cost.max_batch

    def rivals_s(self, turns: float) -> float:
        return sum(rival.turn_s * min(turns, rival.turns) for rival in self.rivals)


def as_rival(supply: Supply, backlog: Backlog) -> Rival:
    jobs = sum(backlog.queued) + backlog.running
    size = min(supply.cost.max_batch, math.ceil(jobs / supply.replicas))
    return Rival(supply.cost.step_s(size), math.ceil(jobs / supply.slots) * supply.cost.steps)


def queued_eta_s(
    supply: Supply, backlog: Backlog, position: int, step_limit: int | None = None
) -> float:
    """The time to the result of a job that waits behind `position` others."""
    cost = supply.cost
    if cost.continuous:
        return continuous_s(supply, position + backlog.running, cost.expected_steps(step_limit))
    # Its batch takes in those behind it, and is likely to fill as the running ones did.
    size = max(position + 1, sum(backlog.queued)) - position // cost.max_batch * cost.max_batch
    if len(backlog.batches) >= supply.replicas:
        size = max(size, backlog.running // len(backlog.batches))
    return batch_start_s(supply, backlog, position) + cost.step_s(min(size, cost.max_batch))


def running_eta_s(
    supply: Supply,
    backlog: Backlog,
    batch_size: int,
    elapsed_s: float,
    step_limit: int | None = None,
) -> float:
    cost = supply.cost
    if cost.continuous:
        others = min(max(backlog.running, 1), supply.slots) - 1
        total = continuous_s(supply, others, cost.expected_steps(step_limit))
    else:
        total = cost.step_s(batch_size)
    return max(0.0, total - elapsed_s)


def batch_start_s(supply: Supply, backlog: Backlog, position: int) -> float:
    """When a replica takes the batch that holds this position. Batches before it are full."""
    cost = supply.cost
    full_s = cost.step_s(cost.max_batch)
    busy = sorted(min(full_s, max(0.0, cost.step_s(b.size) - b.age_s)) for b in backlog.batches)
    free_in_s = ([0.0] * (supply.replicas - len(busy)) + busy)[: supply.replicas]
    rounds, replica = divmod(position // cost.max_batch, supply.replicas)
    return free_in_s[replica] + rounds * full_s + supply.rivals_s(rounds + 1)


def continuous_s(supply: Supply, others: int, steps: float) -> float:
    """The time that a generator takes for a job of `steps`, with `others` running or ahead."""
    cost = supply.cost
    together = min(cost.max_batch, max(1.0, (others + 1) / supply.replicas))
    # Each neighbour that ends is replaced, and the newcomer's encoding holds up a step.
    pace_s = cost.step_s(together) + cost.join_s * (together - 1) / cost.steps
    waiting_steps = max(0, others + 1 - supply.slots) * cost.steps / supply.slots
    turns = waiting_steps + steps
    return cost.join_s + turns * pace_s + supply.rivals_s(turns)
