"""Queues a run's steps and waits for them. A step's id follows from what it asks for."""

import asyncio
import hashlib
import math
from collections import Counter
from typing import Any

import msgspec

from celeriac import values
from celeriac.desk.desk import Desk, Replayed
from celeriac.desk.tickets import Submission
from celeriac.errors import CeleriacError, JobFailed, RetryLater, UnknownModel
from celeriac.jobs import LEVELS, Ended, Priority, Record, uuid7
from celeriac.store.intake import Live

MAX_DEPTH = 8
MAX_STEPS = 10_000

_RETRY_S = 0.1
_WAIT_S = 30.0


class Steps:
    def __init__(self, desk: Desk, run: Record) -> None:
        self._desk = desk
        self._run = run
        self._priority: Priority = next((p for p in LEVELS if LEVELS[p] == run.level), "low")
        self._repeats: Counter[bytes] = Counter()
        self._count = 0
        self.is_abandoned = False
        """The run has left this replica. Whether its steps go on is no longer decided here."""

    async def call(self, model: str, input: Any, params: dict[str, Any]) -> Any:
        self._count += 1
        if self._count > MAX_STEPS:
            raise CeleriacError(f"A run may have at most {MAX_STEPS} steps.")
        if self._run.depth >= MAX_DEPTH:
            raise CeleriacError(f"Pipelines may call pipelines at most {MAX_DEPTH} deep.")
        submission = Submission(
            model,
            msgspec.Raw(values.encode(input)),
            msgspec.json.decode(values.encode(params)),
            self._priority,
            parent=self._run,
        )
        ended = None
        while ended is None:
            ended = await self._outcome(self._next_id(submission), submission)
        if error := ended.record.error:
            where = f"The step {model} (job {ended.record.id})"
            raise JobFailed(error.code, f"{where} did not succeed: {error.message}")
        return values.decode(ended.output)

    def _next_id(self, submission: Submission) -> str:
        """The same after a crash, in whatever order concurrent steps come then."""
        request = msgspec.json.encode(
            (self._run.id, submission.model, submission.input, submission.params), order="sorted"
        )
        digest = hashlib.sha256(request).digest()
        self._repeats[digest] += 1
        noise = hashlib.sha256(digest + self._repeats[digest].to_bytes(4)).digest()
        return uuid7(math.floor(self._run.created_at * 1000), noise[8], noise[:8])

    async def _outcome(self, job_id: str, submission: Submission) -> Ended | None:
        """Gives None for a step that an earlier attempt canceled, which needs a new id."""
        desk, is_ours = self._desk, False
        while True:
            wake = desk.listener.expect(job_id)
            try:
                found: Live | Ended | None
                try:
                    found = await desk.submit(job_id, submission, listen=True)
                    is_ours = True
                except Replayed:
                    found = await desk.find(job_id, listen=True, parent=self._run.id)
                if isinstance(found, Live):
                    found = await desk.wait(found, wake, _WAIT_S)
                if isinstance(found, Ended):
                    return found if is_ours or found.record.status != "canceled" else None
            except RetryLater:  # Redis is away, or has no room for a large input.
                await asyncio.sleep(_RETRY_S)
            except UnknownModel as error:
                raise JobFailed("model_error", f"The step {submission.model}: {error}") from None
            except asyncio.CancelledError:
                if not self.is_abandoned:
                    desk.cancel(job_id).add_done_callback(lambda sent: sent.exception())
                raise
            finally:
                desk.listener.forget(job_id, wake)
