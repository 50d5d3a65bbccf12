"""Queues a run's steps and waits for them. A step's id follows from what it asks for."""

import asyncio
import hashlib
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import msgspec

from celeriac import _values as values
from celeriac._jobs import LEVELS, Ended, Priority, Record, StepRecord, outline, uuid7
from celeriac._queue.producer import Producer
from celeriac._queue.settlements import ABANDONED, CANCELED, Outcome
from celeriac._queue.submissions import Submission, by_content
from celeriac.errors import CeleriacError, JobFailed, RetryLater, StoreUnavailable, UnknownModel
from celeriac_workers.replica.job_files import RETRY_STORE_S, JobFolder, Paths

T = TypeVar("T")

MAX_DEPTH = 8
MAX_STEPS = 10_000

_RETRY_S = 0.1
_WAIT_S = 30.0


class Steps:
    def __init__(self, producer: Producer, run: Record, folder: JobFolder) -> None:
        self.folder = folder
        self.warnings: dict[str, None] = {}
        """Those of its steps, each once. The function sees only outputs."""
        self._producer = producer
        self._run = run
        self._priority: Priority = next((p for p in LEVELS if LEVELS[p] == run.level), "low")
        self._repeats: Counter[bytes] = Counter()
        self._count = 0
        self._ended: dict[str, StepRecord] = {}
        self._canceling: set[asyncio.Task[None]] = set()
        self.unfinished: set[str] = set()
        self.is_abandoned = False
        """The run has left this replica. Whether its steps go on is no longer decided here."""

    def outlines(self) -> list[StepRecord]:
        return list(self._ended.values())

    async def call(self, model: str, input: Any, params: dict[str, Any]) -> Any:
        self._count += 1
        if self._count > MAX_STEPS:
            raise CeleriacError(f"A run may have at most {MAX_STEPS} steps.")
        if self._run.depth >= MAX_DEPTH:
            raise CeleriacError(f"Pipelines may call pipelines at most {MAX_DEPTH} deep.")
        paths = Paths(self._run.id, self.folder.fetched)
        submission = Submission(
            model,
            msgspec.Raw(values.encode(input, paths.convert)),
            msgspec.json.decode(values.encode(params)),
            self._priority,
            parent=self._run,
        )
        if paths:
            submission.files = await with_store(paths.store, self._producer.files, self._run.caller)
        ended = None
        while ended is None:
            ended = await self._outcome(self._next_id(submission), submission)
        if error := ended.record.error:
            where = f"The step {model} (job {ended.record.id})"
            raise JobFailed(error.code, f"{where} did not succeed: {error.message}")
        self.warnings |= dict.fromkeys(ended.record.warnings)
        output, files = values.decode(ended.output), ended.record.output_files
        return await with_store(self.folder.fetch, output, files) if files else output

    async def cancel_unfinished(self) -> None:
        await asyncio.gather(*(self._cancel(job_id, ABANDONED) for job_id in [*self.unfinished]))

    def _next_id(self, submission: Submission) -> str:
        """The same after a crash, in whatever order concurrent steps come then."""
        input = by_content(submission) if submission.files else submission.input
        request = msgspec.json.encode(
            (self._run.id, submission.model, input, submission.params), order="sorted"
        )
        digest = hashlib.sha256(request).digest()
        self._repeats[digest] += 1
        noise = hashlib.sha256(digest + self._repeats[digest].to_bytes(4)).digest()
        return uuid7(math.floor(self._run.created_at * 1000), noise[8], noise[:8])

    async def _outcome(self, job_id: str, submission: Submission) -> Ended | None:
        """Gives None for a step that an earlier attempt canceled, which needs a new id."""
        queued_here: list[Record] = []
        self.unfinished.add(job_id)
        while True:
            try:
                _, found = await self._producer.submit(
                    job_id, submission, _WAIT_S, queued_here.append
                )
                if isinstance(found, Ended):
                    self._note(found)
                    return found if queued_here or found.record.status != "canceled" else None
            except RetryLater:  # Redis is away, or has no room for a large input.
                await asyncio.sleep(_RETRY_S)
            except UnknownModel as error:
                self.unfinished.remove(job_id)
                raise JobFailed("model_error", f"The step {submission.model}: {error}") from None
            except asyncio.CancelledError:
                if not self.is_abandoned:
                    task = asyncio.create_task(self._cancel(job_id, CANCELED), context=Context())
                    self._canceling.add(task)
                    task.add_done_callback(self._canceling.discard)
                raise

    async def _cancel(self, job_id: str, outcome: Outcome) -> None:
        with suppress(StoreUnavailable):  # Upkeep then cancels it, once the run has ended.
            if isinstance(found := await self._producer.cancel(job_id, outcome), Ended):
                self._note(found)

    def _note(self, step: Ended) -> None:
        self.unfinished.discard(step.record.id)
        self._ended[step.record.id] = outline(step.record)


async def with_store(transfer: Callable[..., T], *args: Any) -> T:
    """Like a step, a transfer of files waits through an outage."""
    while True:
        with suppress(StoreUnavailable):
            return await asyncio.to_thread(transfer, *args)
        await asyncio.sleep(RETRY_STORE_S)
