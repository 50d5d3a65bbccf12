"""From a model's measured cost to the replicas and the batch size that a load needs. Pure."""

import dataclasses
import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from celeriac._cost import Cost
from celeriac_workers.planning.simulation import Latency, Sample, alone, capacity, simulate

MAX_REPLICAS = 1024
# Kept back from the target, for the gateway and the network, and for an unlucky minute.
_HEADROOM = 0.1
# CPU times on an EPYC: of one job on its way through the gateway, Redis and the keeper, and of a
# replica's call to Redis. A generator makes one each step, but few enough to stay within the share.
_QUEUE_JOB_S, _POLL_S, _MOST_POLLING_SHARE = 0.002, 0.0004, 0.05
# A model that keeps this share of the cores busy leaves none for the other roles.
_FULL_SHARE = 0.8


@dataclass(frozen=True)
class Profile:
    """What was measured of one replica."""

    cost: Cost
    samples: tuple[Sample, ...] = (Sample(),)
    rows_per_job: float = 1
    busy_cores: float = 0
    """The CPU time that it uses in a second of work."""


@dataclass(frozen=True)
class Host:
    """Where the model was measured."""

    device: str
    threads: int
    cores: int
    gpus: int
    """Those that the model's replicas may use."""


@dataclass(frozen=True)
class Advice:
    replicas: int
    cost: Cost
    """Its `max_batch` is the advised batch."""
    latency: Latency

    @property
    def capacity(self) -> float:
        return self.replicas * capacity(self.cost)


@dataclass(frozen=True)
class Impossible:
    reason: str


def with_queue(profile: Profile, host: Host) -> Profile:
    """Adds the queue's work to that of a generator which fills the cores.

    Its threads wait for each other, so whatever takes a core from one of them stops them all.
    """
    cost = profile.cost
    if not cost.continuous or profile.busy_cores < _FULL_SHARE * host.cores:
        return profile
    polling_s = min(_POLL_S, _MOST_POLLING_SHARE * cost.step_s(1))
    fixed_s, join_s = cost.fixed_s + polling_s, cost.join_s + _QUEUE_JOB_S
    return dataclasses.replace(profile, cost=replace(cost, fixed_s=fixed_s, join_s=join_s))


def advise(profile: Profile, rate: float, p99_s: float) -> Advice | Impossible:
    """The fewest replicas that meet the target, with the largest batch that lets them."""
    floor_s = alone(replace(profile.cost, max_batch=1), profile.samples).p99_s
    if floor_s >= p99_s:
        return Impossible(
            f"No number of replicas will do: even with a replica for every job, the p99 is "
            f"{floor_s:.3g} s. Allow more time, or use a faster device, a smaller model or "
            "less work per job."
        )
    goal_s = max(p99_s * (1 - _HEADROOM), (floor_s + p99_s) / 2)

    @cache
    def best(replicas: int) -> Advice | None:
        for size in reversed(batch_sizes(profile.cost.max_batch)):
            cost = replace(profile.cost, max_batch=size)
            latency = simulate(cost, replicas, rate, profile.samples)
            if latency and latency.p99_s <= goal_s:
                return Advice(replicas, cost, latency)
        return None

    fewest = enough = math.floor(rate / capacity(profile.cost)) + 1
    while enough <= MAX_REPLICAS:
        if advice := best(enough):
            counts = range(fewest, enough + 1)
            return best(counts[bisect_left(counts, True, key=lambda n: bool(best(n)))]) or advice
        fewest, enough = enough + 1, max(enough + 1, min(2 * enough, MAX_REPLICAS))
    return Impossible(
        f"No number of replicas up to {MAX_REPLICAS} will do: one answers at most "
        f"{capacity(profile.cost):,.3g} requests a second, and a job alone has a p99 of "
        f"{floor_s:.3g} s."
    )


def batch_sizes(largest: int) -> list[int]:
    """The powers of two below `largest`, and itself."""
    return [2**power for power in range((largest - 1).bit_length())] + [largest]


def contention(profile: Profile, host: Host, replicas: int) -> str | None:
    """Why this many replicas can't all run on the host as fast as the one that was measured."""
    if host.device != "cpu" and replicas > host.gpus:
        return (
            f"{replicas} replicas would contend for {host.gpus} GPU{'s' * (host.gpus > 1)} here, "
            "and replicas on one GPU take turns. Give each a GPU, on further workers if need be."
        )
    fit = max(1, round(host.cores / max(profile.busy_cores, 1e-6)))
    if replicas > fit:
        return (
            f"{replicas} replicas would contend for the CPU here: each keeps "
            f"{profile.busy_cores:.2g} of the {host.cores} cores busy. Spread them over "
            f"{math.ceil(replicas / fit)} machines like this one."
        )
    return None
