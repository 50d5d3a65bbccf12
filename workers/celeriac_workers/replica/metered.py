"""Runs an engine and measures what its work costs."""

import math
import time
from collections.abc import Sequence

from celeriac._cost import BYTES_PER_TOKEN, Cost, Demand
from celeriac._jobs import step_limit
from celeriac._meter import Meter
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.runtimes.base import Answer, Engine, Failure, Piece, Progress, Request, Result

# A longer exchange waited out an outage of Redis, which says nothing of the next one.
_MAX_OVERHEAD_S = 0.1


class Metered(Engine):
    """A generator is timed by the step, and a batcher until jobs have ended and it has room."""

    def __init__(self, engine: Engine, max_batch: int, gather_s: float = 0) -> None:
        self.examples = engine.examples
        self._engine = engine
        self._max_batch = max_batch
        self._gather_s = gather_s
        self.continuous = not isinstance(engine, Batcher)
        self._meter = Meter(self.continuous)
        self._is_warm = self._is_urgent_step = False
        self._overhead_s = 0.0
        self._steps = 0
        self._starting: list[Demand] = []
        self._starting_s = 0.0
        self._joined: dict[str, tuple[Demand, int]] = {}
        """Each job, with the count of steps at which it had made none."""
        self._batch_jobs, self._batch_s, self._batch_failed = 0, 0.0, False

    def cost(self) -> Cost | None:
        engine = self._engine
        max_batch = engine.max_jobs if isinstance(engine, Batcher) else self._max_batch
        running = [(demand, self._steps - first) for demand, first in self._joined.values()]
        return self._meter.cost(max_batch, self._gather_s, running)

    def charge(self, seconds: float) -> None:
        """Add the time that claiming and settling took to the next step's.

        For a small model that is most of the cost.
        """
        self._overhead_s += min(seconds, _MAX_OVERHEAD_S)

    def __len__(self) -> int:
        return len(self._engine)

    def room(self) -> int:
        return self._engine.room()

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        if not self._engine:
            self._batch_jobs, self._batch_s, self._batch_failed = 0, 0.0, False
        started = time.perf_counter()
        failures = self._engine.join(requests)
        seconds = time.perf_counter() - started
        if not self.continuous:
            self._batch_s += seconds
            return failures
        for request in requests:
            demand = Demand(request.size, step_limit(request.params), request.params_digest)
            self._joined[request.id] = demand, self._steps - len(request.tokens)
        for failure in failures:
            del self._joined[failure.id]
        self._is_urgent_step |= any(request.is_urgent for request in requests)
        if self._is_warm:
            self._starting += [self._joined[r.id][0] for r in requests if r.id in self._joined]
            self._starting_s += seconds
        return failures

    def step(self) -> list[Result]:
        jobs, started = len(self._engine), time.perf_counter()
        results = self._engine.step()
        seconds, self._overhead_s = time.perf_counter() - started + self._overhead_s, 0.0
        if self.continuous:
            self._record_step(jobs, seconds, results)
        else:
            self._record_call(seconds, results)
        # The first answer pays for lazy initialisation and compilation, so it is left out.
        self._is_warm = self._is_warm or (bool(results) and (self.continuous or not self._engine))
        return results

    def pieces(self) -> list[Piece]:
        return self._engine.pieces()

    def generating(self) -> list[str]:
        return self._engine.generating()

    def progress(self) -> list[Progress]:
        return self._engine.progress()

    def drop(self, job_id: str) -> None:
        if job_id in self._joined:
            demand, first_step = self._joined.pop(job_id)
            if self._steps > first_step:
                self._meter.add_job(demand, self._steps - first_step, has_ended=False)
                self._is_warm = True
        self._engine.drop(job_id)

    def _record_step(self, jobs: int, seconds: float, results: list[Result]) -> None:
        step_s = self._engine.decode_step_s(seconds)
        self._steps += step_s is not None
        is_urgent, self._is_urgent_step = self._is_urgent_step, False
        if self._is_warm and step_s is not None:
            prompt_s = self._engine.prompt_s
            if not is_urgent:  # The other jobs had no part in such a step.
                self._meter.add_step(jobs, step_s - prompt_s, self._tokens())
            # A prompt may take several steps, so its time is charged once the reading has paused.
            self._starting_s += prompt_s
            if self._starting and (results or not prompt_s):
                self._meter.add_join(self._starting, self._starting_s)
                self._starting, self._starting_s = [], 0.0
        for result in results:
            demand, first_step = self._joined.pop(result.id)
            if isinstance(result, Answer):
                self._meter.add_job(demand, self._steps - first_step)

    def _tokens(self) -> float:
        return sum(
            (demand.size or 0) / BYTES_PER_TOKEN + self._steps - first_step
            for demand, first_step in self._joined.values()
        )

    def _record_call(self, seconds: float, results: list[Result]) -> None:
        self._batch_jobs += len(results)
        self._batch_s += seconds
        # The search for a culprit says nothing of what the next batch will cost.
        self._batch_failed |= any(isinstance(result, Failure) for result in results)
        if self._batch_jobs and self._engine.room():
            if self._is_warm and not self._batch_failed:
                self._meter.add_step(self._batch_jobs, self._batch_s)
            self._batch_jobs, self._batch_s, self._batch_failed = 0, 0.0, False


def run_to_end(
    engine: Engine, requests: Sequence[Request], limit_s: float = math.inf
) -> list[Result]:
    """Run requests outside the queue. Those that are unfinished after `limit_s` are dropped."""
    results: list[Result] = []
    waiting, until = list(requests), time.perf_counter() + limit_s
    while waiting or engine:
        if waiting and (room := engine.room()):
            results += engine.join(waiting[:room])
            del waiting[:room]
        if engine:
            results += engine.step()
        if time.perf_counter() > until:
            for request in requests[: len(requests) - len(waiting)]:
                engine.drop(request.id)
    return results
