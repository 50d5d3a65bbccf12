"""What a model's work costs, and how a replica learns that from its own timings."""

import math
from collections.abc import Sequence
from statistics import fmean

import msgspec


class Cost(msgspec.Struct, frozen=True):
    """A step is one model call for a batch, or one decode step for a generator's running jobs."""

    fixed_s: float
    per_job_s: float
    max_batch: int
    spread: float = 0
    """The typical error of `step_s`, as a share of it."""
    gather_s: float = 0
    """How long a replica holds a job back for its batch to fill."""
    continuous: bool = False
    """Whether jobs join and leave between steps. The fields below matter only then."""
    join_s: float = 0
    steps: float = 1
    """The mean number of steps that a job takes."""
    steps_sd: float = 0
    fill: float = 0
    """The share of their `max_new_tokens` that jobs use. 0 until a job with one has run."""

    def step_s(self, jobs: float) -> float:
        return self.fixed_s + self.per_job_s * jobs

    def expected_steps(self, limit: int | None) -> float:
        return self.steps if limit is None else min(limit, max(self.steps, limit * self.fill))

    def most_steps(self, limit: int | None) -> float:
        return min(limit or math.inf, self.expected_steps(limit) + 2 * self.steps_sd)


def mean_cost(costs: Sequence[Cost]) -> Cost:
    """One cost for a model's replicas, which may run on unlike devices."""
    # Rates add up and times don't, so each replica counts by how much of the work it does.
    rates = [1 / max(cost.step_s(cost.max_batch), 1e-9) for cost in costs]
    means = {
        name: fmean([getattr(cost, name) for cost in costs], rates)
        for name in ("fixed_s", "per_job_s", "spread", "join_s", "steps", "steps_sd", "fill")
    }
    return msgspec.structs.replace(costs[0], max_batch=min(c.max_batch for c in costs), **means)


class _Mean:
    """A mean that forgets: it weighs about the last `memory` values."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self.count = 0
        self.value = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, self._memory)


class Meter:
    """Fits step time = fixed + per job * jobs to recent steps."""

    # Batch sizes must vary by about this much (squared) before they outweigh the last slope.
    _SLOPE_INERTIA = 0.25

    def __init__(self, continuous: bool) -> None:
        self._continuous = continuous
        memory = 100 if continuous else 12
        self._size, self._time = _Mean(memory), _Mean(memory)
        self._size_squared, self._size_time = _Mean(memory), _Mean(memory)
        self._error = _Mean(memory)
        self._per_job_s = 0.0
        # A slope that no batch confirms fades. Else one stall could make large batches look too
        # slow for a deadline, and none would ever be admitted to show that they are not.
        self._slope_kept = 1 - 1 / (4 * memory)
        self._join_s = _Mean(30)
        self._steps, self._steps_squared = _Mean(50), _Mean(50)
        self._fill = _Mean(50)

    def add_step(self, jobs: int, seconds: float) -> None:
        if self._time.count:
            predicted = self._time.value + self._per_job_s * (jobs - self._size.value)
            self._error.add(abs(seconds - predicted) / max(seconds, predicted, 1e-9))
        self._size.add(jobs)
        self._time.add(seconds)
        self._size_squared.add(jobs * jobs)
        self._size_time.add(jobs * seconds)

        size, time = self._size.value, self._time.value
        variance = max(0.0, self._size_squared.value - size * size)
        covariance = self._size_time.value - size * time
        prior = self._slope_kept * self._per_job_s
        slope = (covariance + self._SLOPE_INERTIA * prior) / (variance + self._SLOPE_INERTIA)
        self._per_job_s = min(max(slope, 0.0), time / size)

    def add_join(self, jobs: int, seconds: float) -> None:
        for _ in range(jobs):
            self._join_s.add(seconds / jobs)

    def add_job(self, steps: int, limit: int | None) -> None:
        self._steps.add(steps)
        self._steps_squared.add(steps * steps)
        if limit:
            self._fill.add(min(1.0, steps / limit))

    def add_unfinished(self, steps: int, limit: int | None) -> None:
        """A job that was dropped would have taken more steps still, so it can only raise the means.

        Without it, an estimate so low that every job expires would never be corrected.
        """
        if steps > self._steps.value:
            self.add_job(steps, None)
        if limit and steps / limit > self._fill.value:
            self._fill.add(min(1.0, steps / limit))

    def cost(self, max_batch: int, gather_s: float = 0) -> Cost | None:
        if not self._time.count or (self._continuous and not self._steps.count):
            return None
        steps = max(1.0, self._steps.value)
        return Cost(
            fixed_s=max(0.0, self._time.value - self._per_job_s * self._size.value),
            per_job_s=self._per_job_s,
            max_batch=max_batch,
            spread=self._error.value,
            gather_s=gather_s,
            continuous=self._continuous,
            join_s=self._join_s.value,
            steps=steps,
            steps_sd=math.sqrt(max(0.0, self._steps_squared.value - steps * steps)),
            fill=self._fill.value,
        )
