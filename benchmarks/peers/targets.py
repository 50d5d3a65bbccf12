"""Celeriac's ratios to its peers, from saved results. Pure."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

CELERIAC = "Celeriac"


@dataclass(frozen=True)
class Target:
    name: str
    contest: str
    bound: float | None
    """The least ratio of rates, or the most of latencies. None only reports the ratio."""
    trial: int = 0
    against: Callable = lambda label: True
    figure: str = "rate"


TARGETS = [
    Target("flan-t5-small, 30 clients", "flan", 3),
    Target("flan-t5-small, overloaded, 2 s deadline", "deadline", 4),
    Target("bart-large-cnn, four beams", "bart", 2.5),
    Target("distilbert SST-2", "sst2", 2),
    Target("Tiny model, 10 connections", "iris", 1.2, 1),
    Target("The same, against plain Celery", "iris", 10, 1, lambda it: it.endswith("Celery")),
    Target("Tiny model, 64 connections, Mosec aside", "iris", 2.5, 2, lambda it: "Mosec" not in it),
    Target("The same, against Mosec", "iris", None, 2, lambda it: "Mosec" in it),
    Target(
        "Tiny model, 1 connection", "iris", 2.5, 0, lambda it: it == "Mosec, unbatched", "p50_ms"
    ),
]


@dataclass(frozen=True)
class Score:
    target: Target
    unit: str
    ours: list
    peer: str
    theirs: list
    fault: str
    """What was wrong with Celeriac's answers, if anything."""

    @property
    def ratio(self):
        return ratio(self.ours, self.theirs)

    @property
    def is_met(self):
        bound, is_rate = self.target.bound, self.target.figure == "rate"
        in_bound = bound is None or (self.ratio >= bound if is_rate else self.ratio <= bound)
        return in_bound and not self.fault


def scores(results):
    """One for each target whose contest and peer have run."""
    found = []
    for target in TARGETS:
        if target.contest not in results:
            continue
        result = results[target.contest]
        trial = result["trials"][target.trial]
        if peer := best_peer(result, trial, target.against):
            ours, theirs = (values(trial, label, target.figure) for label in (CELERIAC, peer))
            unit = trial["unit"] if target.figure == "rate" else "ms at p50"
            found.append(Score(target, unit, ours, peer, theirs, _fault(result, trial)))
    return found


def best_peer(result, trial, against=lambda label: True):
    peers = [
        label
        for label, contender in result["contenders"].items()
        if contender["server"] != "celeriac" and not contender["is_apart"] and against(label)
    ]
    return max(peers, key=lambda label: statistics.median(values(trial, label)), default=None)


def values(trial, label, figure="rate"):
    return [run[figure] for run in trial["runs"][label] if run[figure] is not None]


def ratio(ours, theirs):
    """NaN, which meets no target, if neither side answered."""
    dividend, divisor = statistics.median(ours), statistics.median(theirs)
    return dividend / divisor if divisor else math.inf if dividend else math.nan


def _fault(result, trial):
    ours = result["contenders"][CELERIAC]
    if differing := ours["answered"] - ours["equal"]:
        return f"{differing} answers differ"
    # Under overload, refusing is the right answer.
    failed = sum(values(trial, CELERIAC, "failed")) if trial["unit"] == "req/s" else 0
    return f"{failed} requests failed" if failed else ""
