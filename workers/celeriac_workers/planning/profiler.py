"""Times a loaded model on sample inputs, at each batch size."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from statistics import fmean, pstdev

from celeriac._cost import Cost
from celeriac._manifest import BatchLimits
from celeriac.errors import ConfigError
from celeriac_workers.planning.advice import Profile, batch_sizes
from celeriac_workers.planning.simulation import Sample
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.replica.outcomes import describe
from celeriac_workers.runtimes.base import Engine, Failure, Request, Result

# Rounds over all the batch sizes go on for this long. There are two even of a slow model.
_ENOUGH_S = 3.0
_MIN_ROUNDS, _MAX_ROUNDS = 2, 50
# After this long no larger batch is tried, and no further round.
_LONGEST_S = 60.0


def profile(engine: Engine, examples: Sequence[Request], limits: BatchLimits) -> Profile:
    # Each pass over the examples is another caller's, or their prompts would all be in the cache.
    requests = (
        replace(example, id=f"{example.id}#{n}", caller=str(n // len(examples)))
        for n, example in enumerate(cycle(examples))
    )
    # The first calls pay for initialisation, and teach a batcher how many rows a job has.
    warm_up = _Timings(engine)
    for _ in range(_MAX_ROUNDS):
        room = engine.room()
        warm_up.run(requests, min(room, 2))
        if engine.room() == room:
            break

    timings, max_batch = _Timings(engine), engine.room()
    started, cpu_started = time.perf_counter(), time.process_time()
    for rounds in range(1, _MAX_ROUNDS + 1):
        for size in batch_sizes(max_batch):
            timings.run(requests, size)
            if (elapsed_s := time.perf_counter() - started) > _LONGEST_S and size > 1:
                break
        if elapsed_s > _LONGEST_S or (elapsed_s > _ENOUGH_S and rounds >= _MIN_ROUNDS):
            break

    fixed_s, per_job_s = fit_line(timings.steps)
    errors = (abs(s / (fixed_s + per_job_s * jobs) - 1) for jobs, s in timings.steps)
    steps, byte_counts = zip(*timings.ended, strict=True)
    cost = Cost(
        fixed_s,
        per_job_s,
        max_batch=max(jobs for jobs, _ in timings.steps),
        spread=fmean(errors),
        gather_s=limits.max_wait_s,
        continuous=timings.continuous,
        join_s=timings.join_s / len(steps),
        steps=fmean(steps),
        steps_sd=pstdev(steps),
    )
    busy_cores = (time.process_time() - cpu_started) / elapsed_s
    rows_per_job = 1 if timings.continuous else limits.max_size / max_batch
    # Prompts are read together, so they share the time by their sizes, as in a replica's meter.
    mean_bytes = fmean(byte_counts)
    samples = tuple(Sample(made, byte_count / mean_bytes) for made, byte_count in timings.ended)
    return Profile(cost, samples, rows_per_job, busy_cores)


def fit_line(steps: Sequence[tuple[int, float]]) -> tuple[float, float]:
    """The fixed and the per-job seconds that best fit these (jobs, seconds).

    Errors count as shares, or the noise of large batches would swamp the time of a lone job.
    """
    by_size = defaultdict(list)
    for jobs, seconds in steps:
        by_size[jobs].append(seconds)
    sizes, times = list(by_size), [fmean(seconds) for seconds in by_size.values()]
    weights = [1 / seconds**2 for seconds in times]
    size, seconds = fmean(sizes, weights), fmean(times, weights)
    if len(sizes) == 1:
        return seconds, 0.0
    covariance = fmean([(n - size) * s for n, s in zip(sizes, times, strict=True)], weights)
    slope = covariance / fmean([(n - size) ** 2 for n in sizes], weights)
    per_job_s = min(max(slope, 0.0), seconds / size)
    return max(0.0, seconds - per_job_s * size), per_job_s


class _Timings:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.continuous = not isinstance(engine, Batcher)
        self.steps: list[tuple[int, float]] = []
        self.ended: list[tuple[int, int]] = []
        """The steps and the bytes of each job."""
        self.join_s = 0.0

    def run(self, requests: Iterator[Request], size: int) -> None:
        (self._run_generator if self.continuous else self._run_batch)(requests, size)

    def _run_batch(self, requests: Iterator[Request], size: int) -> None:
        batch, started = list(islice(requests, size)), time.perf_counter()
        _check(self._engine.join(batch))
        while self._engine:
            _check(self._engine.step())
        self.steps.append((size, time.perf_counter() - started))
        self.ended = [(1, 1)]  # A batcher's jobs are all alike: one step, whatever their size.

    def _run_generator(self, requests: Iterator[Request], size: int) -> None:
        """Twice `size` jobs, so that the second half joins a running batch as under load."""
        engine, left = self._engine, 2 * size
        joined: dict[str, tuple[int, int]] = {}
        while left or engine:
            joining = list(islice(requests, min(left, size - len(engine), engine.room())))
            if joining:
                started = time.perf_counter()
                _check(engine.join(joining))
                self.join_s += time.perf_counter() - started
                joined |= {it.id: (len(self.steps), it.size or 1) for it in joining}
                left -= len(joining)
            jobs, started = len(engine), time.perf_counter()
            results = engine.step()
            if (step_s := engine.decode_step_s(time.perf_counter() - started)) is not None:
                self.steps.append((jobs, step_s - engine.prompt_s))
                self.join_s += engine.prompt_s
            _check(results)
            for first_step, byte_count in (joined.pop(result.id) for result in results):
                self.ended.append((max(1, len(self.steps) - first_step), byte_count))


def _check(results: Sequence[Result]) -> None:
    for result in results:
        if isinstance(result, Failure):
            label = result.id.rpartition("#")[0]
            raise ConfigError(f"The model failed on {label}: {describe(result.error)}")
