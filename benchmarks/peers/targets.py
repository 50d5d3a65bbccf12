"""Celeriac's ratios to its peers, from saved results. Pure."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.peers.trials import ON_TIME


def _any(_label):
    return True


def _with(*words):
    return lambda label: all(word in label for word in words)


def _without(word):
    return lambda label: word not in label


@dataclass(frozen=True)
class Target:
    """The fastest of the contenders whose labels `ours` accepts, over that of `against`."""

    name: str
    contest: str
    bound: float | None
    """The least ratio of rates, or the most of latencies. None only reports the ratio."""
    against: Callable = _any
    ours: Callable = _any
    trial: int = 0
    figure: str = "rate"
    equal_share: float = 1
    """The least share of Celeriac's outputs that must equal the stock float32 model's."""


def _int16(name, contest, bound, against, **members):
    return Target(name, contest, bound, against, _with("int16"), **members)


TARGETS = [
    _int16("flan-t5-small, 30 clients", "flan", 1.3, _with("CTranslate2, int8"), equal_share=0.98),
    _int16("The same, against Mosec", "flan", 5, _with("Mosec"), equal_share=0.98),
    Target("The same in float32", "flan", 1.6, _with("CTranslate2, float32"), _with("float32")),
    _int16("bart-large-cnn, four beams", "bart", 1.5, _with("CTranslate2, int8"), equal_share=0),
    _int16("SST-2, against int8", "sst2", 1, _with("int8")),
    _int16("SST-2, against float32", "sst2", 1.5, _without("int8")),
    _int16("MiniLM, against int8", "minilm", 1, _with("int8")),
    _int16("MiniLM, against float32", "minilm", 1.5, _without("int8")),
    _int16("SmolLM2, 16 clients", "chat", 2, _with("llama-server"), equal_share=0.95),
    _int16("The same, against OpenVINO", "chat", 1.5, _with("OpenVINO"), equal_share=0.95),
    _int16("SmolLM2, one stream", "chat", 1, _with("llama-server, F16"), trial=1, equal_share=0.95),
    _int16("flan-t5-small, overloaded", "deadline", 10, _with("Mosec"), equal_share=0.98),
    Target("Tiny model, 10 connections", "iris", 1.2, trial=1),
    Target("The same, against plain Celery", "iris", 10, _with("Celery"), trial=1),
    Target("Tiny model, 64 connections", "iris", None, _with("Mosec"), trial=2),
    Target("Tiny model, 1 connection", "iris", 2.5, _with("Mosec, unbatched"), figure="p50_ms"),
]


@dataclass(frozen=True)
class Side:
    label: str
    contender: dict
    figures: list


@dataclass(frozen=True)
class Score:
    target: Target
    unit: str
    ours: Side
    theirs: Side
    one_replica: Side | None
    """Celeriac's default layout, which `ours` is too unless another was faster."""
    fault: str
    """What was wrong with Celeriac's answers, if anything."""

    @property
    def ratio(self):
        return ratio(self.ours.figures, self.theirs.figures)

    @property
    def is_met(self):
        bound, is_rate = self.target.bound, self.target.figure == "rate"
        in_bound = bound is None or (self.ratio >= bound if is_rate else self.ratio <= bound)
        return in_bound and not self.fault


def scores(results):
    """One for each target whose two sides have run."""
    found = (_score(it, results[it.contest]) for it in TARGETS if it.contest in results)
    return [score for score in found if score]


def best_peer(result, trial, accepts=_any):
    return _fastest(result, trial, accepts, is_celeriac=False)


def best_celeriac(result, trial, accepts=_any):
    return _fastest(result, trial, accepts, is_celeriac=True)


def values(trial, label, figure="rate"):
    return [run[figure] for run in trial["runs"][label] if run[figure] is not None]


def ratio(ours, theirs):
    """NaN, which meets no target, if neither side answered."""
    dividend, divisor = statistics.median(ours), statistics.median(theirs)
    return dividend / divisor if divisor else math.inf if dividend else math.nan


def _fastest(result, trial, accepts, is_celeriac):
    labels = [
        label
        for label, it in result["contenders"].items()
        if (it["server"] == "celeriac") == is_celeriac and not it["is_unranked"] and accepts(label)
    ]
    return max(labels, key=lambda label: statistics.median(values(trial, label)), default=None)


def _score(target, result):
    trial, contenders = result["trials"][target.trial], result["contenders"]

    def side(label):
        return label and Side(label, contenders[label], values(trial, label, target.figure))

    def is_one_replica(label):
        return target.ours(label) and "replicas" not in contenders[label]["settings"]

    ours = side(best_celeriac(result, trial, target.ours))
    theirs = side(best_peer(result, trial, target.against))
    if not (ours and theirs):
        return None
    unit = trial["unit"] if target.figure == "rate" else "ms at p50"
    one_replica = side(best_celeriac(result, trial, is_one_replica))
    return Score(target, unit, ours, theirs, one_replica, _fault(target, trial, ours))


def _fault(target, trial, ours):
    answered, equal = ours.contender["answered"], ours.contender["equal"]
    if equal < target.equal_share * answered:
        return f"{answered - equal} answers differ"
    # Under overload, refusing is the right answer.
    failed = 0 if trial["unit"] == ON_TIME else sum(values(trial, ours.label, "failed"))
    return f"{failed} requests failed" if failed else ""
