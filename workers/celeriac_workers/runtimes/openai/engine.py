"""Keeps jobs in flight at an upstream. Its event loop runs only inside `step` and `drop`."""

import asyncio
import logging
import random
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from celeriac._logs import Outage
from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import (
    Answer,
    Engine,
    Failure,
    Interrupted,
    Piece,
    Request,
    Result,
)
from celeriac_workers.runtimes.openai.job import Job
from celeriac_workers.runtimes.openai.upstream import Broken, Unavailable, Upstream

log = logging.getLogger(__name__)

# New jobs and cancels reach the engine between steps, so a step waits no longer than this.
_STEP_S = 0.01
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_LONGEST_RETRY_AFTER_S = 60.0
# A request may be what breaks the upstream, so it is not sent for ever.
_MAX_BREAKS = 5
_REMEMBERED_JOBS = 10_000


class UpstreamEngine(Engine):
    def __init__(self, upstream: Upstream, make_job: Callable[[Request], Job], max_jobs: int):
        self._upstream = upstream
        self._make_job = make_job
        self._max_jobs = max_jobs
        self._loop = asyncio.new_event_loop()
        self._news = asyncio.Event()
        self._jobs: dict[str, tuple[Job, asyncio.Task[Result]]] = {}
        self._advanced: list[Job] = []
        self._turned_away: set[str] = set()
        self._breaks: Counter[str] = Counter()
        self._outage = Outage(log, "The upstream")
        self._step_began_at = 0.0
        self._chunks = 0
        weakref.finalize(self, _close, self._loop, upstream).atexit = False

    def __len__(self) -> int:
        return len(self._jobs)

    def room(self) -> int:
        # While the upstream takes no more, jobs are better off in the queue, which orders them.
        return 0 if self._turned_away else max(0, self._max_jobs - len(self))

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        if not self._jobs:
            self._begin_step()
        refused = []
        for request in requests:
            try:
                job = self._make_job(request)
            except InvalidInput as error:
                refused.append(Failure(request.id, error))
            else:
                self._jobs[job.id] = job, self._loop.create_task(self._run(job))
        for job, _ in self._jobs.values():
            job.batch_size = max(job.batch_size, len(self))
        return refused

    def step(self) -> list[Result]:
        self._loop.run_until_complete(self._wait_for_news())
        self._advanced = [job for job, _ in self._jobs.values()]
        ended = [job_id for job_id, (_, task) in self._jobs.items() if task.done()]
        return [self._jobs.pop(job_id)[1].result() for job_id in ended]

    def decode_step_s(self, call_s: float) -> float | None:
        """A decode step is over when each job has had a chunk, on average."""
        if self._turned_away:  # An outage says nothing of what the next job will take.
            self._begin_step()
        if self._chunks < max(1, len(self._advanced)):
            return None
        step_s = time.perf_counter() - self._step_began_at
        self._begin_step()
        return step_s

    def pieces(self) -> list[Piece]:
        pieces = []
        for job in self._advanced:
            if text := job.text[job.taken :]:
                pieces.append(Piece(job.id, text, tokens=()))
                job.taken += len(text)
        return pieces

    def generating(self) -> list[str]:
        return [job.id for job in self._advanced if job.text]

    def drop(self, job_id: str) -> None:
        if job_id in self._jobs:
            _, task = self._jobs.pop(job_id)
            task.cancel()
            self._loop.run_until_complete(asyncio.wait([task]))

    def _begin_step(self) -> None:
        self._step_began_at, self._chunks = time.perf_counter(), 0

    async def _wait_for_news(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STEP_S):
                await self._news.wait()
        self._news.clear()

    async def _run(self, job: Job) -> Result:
        try:
            return await self._answer(job)
        except Broken as error:
            breaks = self._count_break(job.id)
            if breaks >= _MAX_BREAKS:
                return Failure(job.id, error)
            await asyncio.sleep(_FIRST_PAUSE_S * 2**breaks)
            return Failure(job.id, Interrupted())
        except Exception as error:
            return Failure(job.id, error)
        finally:
            self._turned_away.discard(job.id)
            self._news.set()

    async def _answer(self, job: Job) -> Answer:
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                output, usage = await job.run(self._upstream, partial(self._on_chunk, job))
            except Unavailable as error:
                self._outage.begin(error)
                self._turned_away.add(job.id)
                asked_s = min(error.retry_after_s, _LONGEST_RETRY_AFTER_S)
                await asyncio.sleep(max(pause_s, asked_s) * random.uniform(1, 1.25))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            else:
                return Answer(job.id, output, job.batch_size, job.warnings, usage)

    def _on_chunk(self, job: Job) -> None:
        self._chunks += 1
        self._turned_away.discard(job.id)
        if not self._turned_away:
            self._outage.end()
        self._news.set()

    def _count_break(self, job_id: str) -> int:
        if len(self._breaks) == _REMEMBERED_JOBS:
            del self._breaks[next(iter(self._breaks))]
        self._breaks[job_id] += 1
        return self._breaks[job_id]


def _close(loop: asyncio.AbstractEventLoop, upstream: Upstream) -> None:
    """In a thread, since the garbage collector may call this from inside another event loop."""
    closer = threading.Thread(target=loop.run_until_complete, args=[upstream.close()])
    closer.start()
    closer.join()
    loop.close()
