"""How a replica learns a model's `Cost` from its own timings. Pure."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from celeriac._cost import Cost, Demand, Prompt
from celeriac._lengths import Lengths, Observed, estimate

_JOBS_REMEMBERED = 256
# Params get lengths of their own if they are among the commonest, and enough jobs have had them.
_MOST_PARAMS, _LEAST_JOBS = 4, 16


class _Mean:
    """A mean that forgets: it weighs about the last `memory` values."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self.count = 0
        self.value = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, self._memory)


class _Line:
    """Fits y = a + slope * x to recent points.

    `inertia` is the variance that x must have before it outweighs the last slope.
    """

    def __init__(self, memory: int, inertia: float) -> None:
        self.x, self.y = _Mean(memory), _Mean(memory)
        self._x_squared, self._xy = _Mean(memory), _Mean(memory)
        self._inertia = inertia
        # A slope that no point confirms fades. Else one stall could make large batches look too
        # slow for a deadline, and none would ever be admitted to show that they are not.
        self._slope_kept = 1 - 1 / (4 * memory)
        self.slope = 0.0

    def at(self, x: float) -> float:
        return self.y.value + self.slope * (x - self.x.value)

    def add(self, x: float, y: float) -> None:
        self.x.add(x)
        self.y.add(y)
        self._x_squared.add(x * x)
        self._xy.add(x * y)
        variance = max(0.0, self._x_squared.value - self.x.value**2)
        covariance = self._xy.value - self.x.value * self.y.value
        prior = self._inertia * self._slope_kept * self.slope
        self.slope = max(0.0, (covariance + prior) / (variance + self._inertia))


class _Job(NamedTuple):
    demand: Demand
    steps: int
    has_ended: bool

    def by_itself(self) -> Observed:
        is_at_limit = self.steps >= (self.demand.step_limit or math.inf)
        return Observed(self.steps, self.has_ended and not is_at_limit)


class Meter:
    """Fits a step's time to its jobs and their tokens, and a job's to its prompt and params."""

    def __init__(self, continuous: bool) -> None:
        self._continuous = continuous
        memory = 150 if continuous else 12
        self._by_jobs = _Line(memory, inertia=0.5**2)
        # Against the tokens beyond the usual for so many jobs, so that the two fits are apart.
        self._by_tokens = _Line(memory, inertia=100**2)
        self._jobs_per_step, self._tokens_per_step = _Mean(memory), _Mean(memory)
        self._error = _Mean(memory)
        self._join_s = _Mean(60)
        self._prompts = defaultdict[int, tuple[_Mean, _Mean]](lambda: (_Mean(30), _Mean(30)))
        self._jobs: deque[_Job] = deque(maxlen=_JOBS_REMEMBERED)

    def add_step(self, jobs: int, seconds: float, tokens: float = 0) -> None:
        """`tokens` are those that all of the step's jobs attend to."""
        by_jobs, by_tokens = self._by_jobs, self._by_tokens
        self._jobs_per_step.add(jobs)
        self._tokens_per_step.add(tokens)
        extra = tokens - jobs * self._tokens_per_job()
        extra_s = by_tokens.slope * extra
        if by_jobs.y.count:
            predicted = by_jobs.at(jobs) + extra_s
            self._error.add(min(1.0, abs(seconds - predicted) / max(seconds, predicted, 1e-9)))
            if tokens:
                by_tokens.add(extra, seconds - by_jobs.at(jobs))
                by_tokens.slope = min(by_tokens.slope, by_jobs.slope / self._tokens_per_job())
        by_jobs.add(jobs, max(0.0, seconds - extra_s))
        by_jobs.slope = min(by_jobs.slope, by_jobs.y.value / by_jobs.x.value)

    def add_join(self, demands: Sequence[Demand], seconds: float) -> None:
        """Prompts that were read together share the time by their sizes."""
        sizes = [demand.size or 1 for demand in demands]
        per_byte_s = seconds / sum(sizes)
        for size in sizes:
            self._join_s.add(per_byte_s * size)
            mean_size, join_s = self._prompts[size.bit_length()]
            mean_size.add(size)
            join_s.add(per_byte_s * size)

    def add_job(self, demand: Demand, steps: int, has_ended: bool = True) -> None:
        """One that was dropped counts too, or an estimate so low that all expire would stay so."""
        self._jobs.append(_Job(demand, steps, has_ended))

    def cost(
        self, max_batch: int, gather_s: float = 0, running: Iterable[tuple[Demand, int]] = ()
    ) -> Cost | None:
        """Without the `running` jobs and their steps, the short ones that end first would rule."""
        by_jobs = self._by_jobs
        if not by_jobs.y.count:
            return None
        line = (max(0.0, by_jobs.at(0)), by_jobs.slope, max_batch, self._error.value, gather_s)
        jobs = [*self._jobs, *(_Job(demand, steps, False) for demand, steps in running)]
        if not (self._continuous and jobs):
            return Cost(*line, self._continuous)
        taken = estimate(Observed(job.steps, job.has_ended) for job in jobs)
        steps = sum(taken) / len(taken)
        return Cost(
            *line,
            continuous=True,
            join_s=self._join_s.value,
            steps=steps,
            steps_sd=math.sqrt(sum((each - steps) ** 2 for each in taken) / len(taken)),
            tokens=self._tokens_per_job(),
            per_token_s=self._by_tokens.slope,
            prompts=tuple(Prompt(size.value, s.value) for size, s in self._prompts.values()),
            lengths=estimate(job.by_itself() for job in jobs),
            lengths_by_params=_lengths_by_params(jobs),
        )

    def _tokens_per_job(self) -> float:
        return self._tokens_per_step.value / self._jobs_per_step.value


def _lengths_by_params(jobs: list[_Job]) -> dict[int, Lengths]:
    counts = Counter(job.demand.params_digest for job in jobs if job.has_ended)
    return {
        digest: estimate(job.by_itself() for job in jobs if job.demand.params_digest == digest)
        for digest, count in counts.most_common(_MOST_PARAMS)
        if count >= _LEAST_JOBS and len(counts) > 1
    }
