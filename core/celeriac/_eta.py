"""From cost, live replicas and backlog to the time that a job will take. Pure."""

import math
from dataclasses import dataclass

import msgspec

from celeriac._cost import AVERAGE_JOB, Cost, Demand, Price
from celeriac._lengths import median_after

# Of this many jobs that replicas claim, one is low's and one is normal's: see exchange.lua.
_TURNS = 20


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

    def claimed_before(self, position: int, level: int | None) -> int:
        """The jobs that start before the one at `position`, given the lower priorities' shares."""
        if level is None:
            return position
        high, normal, low = self.queued
        if level == 1:
            lows = min(low, math.ceil(position / (_TURNS - 2)))
            return position + min(normal + lows, math.ceil(2 * position / (_TURNS - 2)))
        if level == 2:
            rank = max(0, position - high)
            highs_per_turn = (_TURNS - 2) // (1 if low else 2)
            before = min(position, rank + highs_per_turn * (rank + 1))
            return before + min(low, math.ceil(before / (_TURNS - 1)))
        rank = max(0, position - high - normal)
        return min(position, _TURNS * (rank + 1) - 1)


@dataclass(frozen=True, slots=True)
class Rival:
    """Another model with work for the same replicas. It takes a turn after each of ours."""

    turn_s: float
    turns: float
    replicas: int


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
        return sum(
            rival.turn_s * min(turns, rival.turns) * min(1.0, rival.replicas / self.replicas)
            for rival in self.rivals
        )


def as_rival(supply: Supply, backlog: Backlog) -> Rival:
    cost, jobs = supply.cost, sum(backlog.queued) + backlog.running
    size = min(cost.max_batch, math.ceil(jobs / supply.replicas))
    turn_s = cost.step_s(size) + cost.join_s * size / cost.steps
    return Rival(turn_s, math.ceil(jobs / supply.slots) * cost.steps, supply.replicas)


def queued_eta_s(
    supply: Supply,
    backlog: Backlog,
    position: int,
    demand: Demand = AVERAGE_JOB,
    level: int | None = None,
) -> float:
    """The time to the result of a job of priority `level` that waits behind `position` others."""
    cost = supply.cost
    before = backlog.claimed_before(position, level)
    waiting = max(before + 1, sum(backlog.queued))
    if cost.continuous:
        price, others = cost.price(demand), before + backlog.running
        steps = median_after(price.lengths)
        return continuous_s(supply, others, price, steps, behind=waiting - before - 1)

    # Its batch takes in those behind it, and is likely to fill as the running ones did.
    batches = before // cost.max_batch
    size = waiting - batches * cost.max_batch
    if len(backlog.batches) >= supply.replicas:
        size = max(size, backlog.running // len(backlog.batches))
    start_s = batch_start_s(supply, backlog, batches)
    if waiting < cost.max_batch:
        start_s = max(start_s, cost.gather_s)
    eta_s = start_s + cost.step_s(min(size, cost.max_batch))
    if not batches:
        return eta_s
    # A small batch could overtake the full one before it, but only if nobody else arrives.
    return max(eta_s, batch_start_s(supply, backlog, batches - 1) + cost.step_s(cost.max_batch))


def running_eta_s(
    supply: Supply,
    backlog: Backlog,
    batch_size: int,
    elapsed_s: float,
    demand: Demand = AVERAGE_JOB,
) -> float:
    cost = supply.cost
    if cost.continuous:
        price, others = cost.price(demand), min(max(backlog.running, 1), supply.slots) - 1
        # The longer it has run, the longer an answer it is likely to be writing.
        step_s = max(continuous_s(supply, others, price, 1) - price.join_s, 1e-9)
        steps = median_after(price.lengths, (elapsed_s - price.join_s) / step_s)
        total = continuous_s(supply, others, price, steps)
    else:
        total = cost.step_s(batch_size) + (cost.gather_s if batch_size < cost.max_batch else 0)
    return max(0.0, total - elapsed_s)


def progress_eta_s(elapsed_s: float, fraction: float) -> float:
    """For a job whose model says how far it is. Such jobs differ too much to go by the others."""
    return max(0.0, elapsed_s) * (1 - fraction) / fraction


def batch_start_s(supply: Supply, backlog: Backlog, batches: int) -> float:
    """When a replica takes the batch that waits behind this many full ones."""
    cost = supply.cost
    full_s = cost.step_s(cost.max_batch)
    busy = sorted(min(full_s, max(0.0, cost.step_s(b.size) - b.age_s)) for b in backlog.batches)
    free_in_s = ([0.0] * (supply.replicas - len(busy)) + busy)[: supply.replicas]
    rounds, replica = divmod(batches, supply.replicas)
    return free_in_s[replica] + rounds * full_s + supply.rivals_s(rounds + 1)


def continuous_s(supply: Supply, others: int, price: Price, steps: float, behind: int = 0) -> float:
    """The time that a generator takes for a job of `steps`, with `others` running or ahead."""
    cost = supply.cost
    together = min(cost.max_batch, max(1.0, (others + 1 + behind) / supply.replicas))
    # Each neighbour that ends is replaced, and the newcomer's encoding holds up a step.
    pace_s = cost.step_s(together) + cost.join_s * (together - 1) / cost.steps
    waiting_steps = max(0, others + 1 - supply.slots) * cost.steps / supply.slots
    # While it waits, the place that it will take turns over too.
    waiting_s = waiting_steps * (pace_s + cost.join_s / cost.steps)
    running_s = price.join_s + steps * (pace_s + price.extra_step_s)
    return waiting_s + running_s + supply.rivals_s(waiting_steps + steps)
