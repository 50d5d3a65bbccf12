"""A pipeline in a replica: its function, and the runs that are in flight."""

import asyncio
import contextvars
import copy
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import aiohttp
from pydantic import BaseModel, PositiveFloat, PositiveInt

from celeriac import _tracing as tracing
from celeriac._cluster import ModelInfo
from celeriac._jobs import Record
from celeriac._meter import Meter
from celeriac._queue.consumer import Claimed
from celeriac._queue.producer import Producer
from celeriac._queue.settlements import Outcome
from celeriac.errors import CeleriacError, ConfigError, JobFailed
from celeriac_workers import sources
from celeriac_workers.pipelines.run import Clock, Run, Waiting
from celeriac_workers.pipelines.steps import Steps, with_store
from celeriac_workers.pipelines.watch import current_job
from celeriac_workers.replica.hosted import Hosted
from celeriac_workers.replica.job_files import JobFolder, Paths
from celeriac_workers.replica.link import AssignedModel
from celeriac_workers.replica.loader import locate_code, model_version
from celeriac_workers.replica.outcomes import (
    failed,
    has_files,
    open_job,
    outcome_of,
    unfetched,
    with_files_stored,
)
from celeriac_workers.runtimes.base import Answer, Failure, Request
from celeriac_workers.runtimes.python import import_name


class _HttpOptions(BaseModel):
    http_timeout_s: PositiveFloat = 10
    http_max_per_host: PositiveInt = 256


@dataclass
class _HeldRun:
    record: Record
    waiting: Waiting
    task: asyncio.Task[None]


class HostedPipeline(Hosted):
    def __init__(
        self,
        assigned: AssignedModel,
        replica_id: str,
        producer: Producer,
        on_change: Callable[[Hosted], None],
        on_end: Callable[[Record, Outcome], None],
        on_room: Callable[[], None],
    ) -> None:
        super().__init__(assigned, on_change)
        self.held: dict[str, _HeldRun] = {}
        self._replica_id = replica_id
        self._producer = producer
        self._on_end = on_end
        self._on_room = on_room
        self._meter = Meter(continuous=True)
        self._waiting_for_pipelines = 0
        self._closing: set[asyncio.Task[None]] = set()

    def info(self) -> ModelInfo:
        cost = self._meter.cost(self.manifest.max_concurrency)
        return ModelInfo(self.state, self.error, self.version, cost)

    def load(self) -> None:
        with self.loading():
            file, name = locate_code(self.manifest, self.folder)
            self._function = import_name(file, name)
            if not inspect.iscoroutinefunction(self._function):
                raise ConfigError(
                    f"{name} in {file.name} must be an `async def {name}(run, input)`."
                )
            self._http = _session(_HttpOptions.model_validate(self.manifest.options))
            self.version = model_version(self.manifest, sources.fingerprint(self.folder))

    def room(self) -> tuple[int, int]:
        """How many runs may start, and how many more of those that other pipelines wait for."""
        free = self.manifest.max_concurrency - len(self.held)
        # A run suspected of a crash runs alone. Only an empty replica claims one, so it is first.
        is_shared = not (self.held and next(iter(self.held.values())).record.suspect)
        room = max(0, free) if is_shared else 0
        return room, max(0, min(self._waiting_for_pipelines, free + self._waiting_for_pipelines))

    def start(self, job: Claimed, now: float) -> None:
        record, params = job.record, copy.deepcopy(self.manifest.params)
        opened = open_job(job, params, now) if self.state == "ready" else self.load_failure()
        if isinstance(opened, Outcome):
            self._on_end(record, replace(opened, steps=[]))
            return
        clock = Clock(self.manifest.timeout_s, lambda: self._time_out(record.id))
        folder = JobFolder(self._producer.files, record, self._replica_id)
        waiting = Waiting(
            self._producer, Steps(self._producer, record, folder), clock, self._count_waiting
        )
        context = contextvars.copy_context()
        context.run(current_job.set, record.id)
        if tracing.spans:
            context.run(tracing.spans.enter, record.id)
        task = asyncio.create_task(self._run(job, opened, waiting), context=context)
        self.held[record.id] = _HeldRun(record, waiting, task)

    def drop(self, job_id: str) -> Record | None:
        """Forget a run at once, even if its function ignores being canceled."""
        held = self.held.pop(job_id, None)
        if held is None:
            return None
        held.waiting.steps.is_abandoned = True
        held.waiting.clock.pause()
        held.waiting.steps.folder.remove()
        if held.task is not asyncio.current_task():
            held.task.cancel()
        return held.record

    async def _run(self, job: Claimed, request: Request, waiting: Waiting) -> None:
        record, steps, input = job.record, waiting.steps, request.input
        if has_files(job):
            try:
                with waiting.clock.paused():
                    input = await asyncio.to_thread(steps.folder.fetch, input, record.input_files)
            except CeleriacError as error:
                self._end(record.id, unfetched(error, self._producer.redis.now()))
                return
        run = Run(request.id, request.params, self.manifest.options, self._http, waiting)
        started = time.perf_counter()
        try:
            output = await self._function(run, input)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not steps.is_abandoned:
                self._end(request.id, self._failure(request.id, error))
        else:
            self._meter.add_step(1, time.perf_counter() - started)
            answer, paths = Answer(record.id, output, 1, [*steps.warnings]), Paths(record.id)
            outcome = outcome_of(answer, self.version, paths, record.stock)
            if paths and not steps.is_abandoned:
                with waiting.clock.paused():
                    outcome = await with_store(
                        with_files_stored, outcome, paths, self._producer.files, record
                    )
            if not steps.is_abandoned:
                self._end(record.id, outcome)

    def _failure(self, job_id: str, error: BaseException) -> Outcome:
        while isinstance(error, BaseExceptionGroup):  # As a TaskGroup raises.
            error = error.exceptions[0]
        if isinstance(error, JobFailed):
            return failed(str(error.code), str(error.message), self.version)
        cause = error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}")
        return outcome_of(Failure(job_id, cause), self.version)

    def _time_out(self, job_id: str) -> None:
        message = f"The run took longer than timeout_s ({self.manifest.timeout_s:g} s)."
        self._end(job_id, failed("model_timeout", message, self.version))

    def _end(self, job_id: str, outcome: Outcome) -> None:
        steps, record = self.held[job_id].waiting.steps, self.held[job_id].record
        self.drop(job_id)

        def report() -> None:
            self._on_end(record, replace(outcome, steps=steps.outlines()))

        if not steps.unfinished:
            report()
            return
        # First, so that the run's record says what became of each step.
        task = asyncio.create_task(steps.cancel_unfinished(), context=contextvars.Context())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        task.add_done_callback(lambda _: report())

    def _count_waiting(self, change: int) -> None:
        self._waiting_for_pipelines += change
        self._on_room()


def _session(options: _HttpOptions) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, limit_per_host=options.http_max_per_host),
        timeout=aiohttp.ClientTimeout(total=options.http_timeout_s),
        # Runs belong to different callers, so one's cookies must not reach another's requests.
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[_pass_trace_on] if tracing.spans else [],
    )


async def _pass_trace_on(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    from celeriac._tracing.propagation import current_headers

    if "traceparent" not in request.headers:
        request.headers.update(current_headers())
    return await send(request)
