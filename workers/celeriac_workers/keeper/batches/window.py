"""The jobs that a batch has in its model's queue."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._queue import archive, lookup
from celeriac._queue.coalescer import Coalescer
from celeriac._queue.producer import Producer
from celeriac._queue.settlements import CANCELED
from celeriac._queue.submissions import Submission
from celeriac._sql.batches import Batch
from celeriac.errors import Refused, TooLarge, UnknownModel
from celeriac_workers.keeper.batches.requests import JobEnd

_MIN_JOBS, _MAX_JOBS = 16, 1000
_MAX_BYTES = 8 * 2**20
_WAIT_S = 60.0
_RETRY_S = 0.25
_ARCHIVER_POLL_S = 0.02


def jobs_at_once(batch: Batch) -> int:
    """Fewer of long lines, since the keeper holds each until it has its result."""
    return max(_MIN_JOBS, min(_MAX_JOBS, _MAX_BYTES * batch.total // max(1, batch.input_size)))


def queue_share(spec: ModelSpec, max_queued: int | None) -> int:
    """The jobs that a batch may have queued. Half of a key's quota is left for its other calls."""
    return min(spec.max_jobs, max(1, max_queued // 2)) if max_queued else spec.max_jobs


class Window:
    def __init__(
        self, producer: Producer, archived: Callable[[str], Awaitable[Ended | None]], size: int
    ) -> None:
        self._producer = producer
        self._archived = archived
        self._room = asyncio.Semaphore(size)
        self._live: set[str] = set()
        self._is_closed = False
        self._retrying = asyncio.Lock()
        self._archiver_is_ready = Coalescer(self._await_archiver)

    async def run(self, job_id: str, submission: Submission) -> JobEnd:
        async with nullcontext() if self._is_closed else self._room:
            return await self._run_to_end(job_id, submission)

    async def close(self) -> None:
        """Cancels the jobs that have not ended. From now on `run` queues none."""
        self._is_closed = True
        await lookup.interrupt_ids(self._producer.redis, list(self._live), CANCELED)

    async def _run_to_end(self, job_id: str, submission: Submission) -> JobEnd:
        """Queues the job unless it is known, and again if Redis has lost it."""
        self._live.add(job_id)
        try:
            while True:
                is_closed = self._is_closed
                job = await self._find(job_id, is_closed)
                if isinstance(job, Ended) or (job is None and is_closed):
                    return job
                if job is None:
                    await self._queue(job_id, submission)
        except TooLarge as error:
            return error
        finally:
            self._live.remove(job_id)

    async def _find(self, job_id: str, cancels: bool) -> lookup.Found:
        producer = self._producer
        found = await (producer.cancel(job_id) if cancels else producer.find(job_id, _WAIT_S))
        # Redis first: a job leaves it only once it is in history.
        return found or await self._archived(job_id)

    async def _queue(self, job_id: str, submission: Submission) -> None:
        """A refusal is only back-pressure. One job at a time asks again."""
        await self._archiver_is_ready(None)
        if not await self._offer(job_id, submission):
            async with self._retrying:
                while not await self._offer(job_id, submission):
                    await asyncio.sleep(_RETRY_S)

    async def _await_archiver(self, callers: list[None]) -> list[None]:
        """A batch that outran the archiver would fill Redis with its results."""
        while not self._is_closed and await archive.is_behind(self._producer.redis):
            await asyncio.sleep(_ARCHIVER_POLL_S)
        return callers

    async def _offer(self, job_id: str, submission: Submission) -> bool:
        """Says whether the job needs no further offer."""
        try:
            if not self._is_closed:
                await self._producer.submit(job_id, submission)
        except (Refused, UnknownModel):  # A Redis that has lost its data learns the models again.
            return False
        return True
