"""Queues jobs, and looks up, waits for and cancels them, at no cost in connections per caller."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

from celeriac import _tracing as tracing
from celeriac._canary import route
from celeriac._cluster import Cluster, ModelSpec
from celeriac._jobs import Ended, Record
from celeriac._logs import Outage
from celeriac._queue import lookup, registry
from celeriac._queue.async_connection import AsyncConnection
from celeriac._queue.coalescer import Coalescer
from celeriac._queue.enqueue import Enqueuer
from celeriac._queue.event_log import LogReader
from celeriac._queue.files import FileStore
from celeriac._queue.listener import Listener, Waiter, resolve
from celeriac._queue.lookup import Found, Live, Query
from celeriac._queue.settlements import CANCELED, EXPIRED, Outcome
from celeriac._queue.submissions import Submission
from celeriac._redis_access import RedisAccess
from celeriac.errors import StoreUnavailable, UnknownModel

log = logging.getLogger(__name__)

_READ_CLUSTER_EVERY_S = 0.25
_RETRY_READ_S = 0.2


class Producer:
    def __init__(self, access: RedisAccess, files: FileStore | None = None) -> None:
        self.redis = AsyncConnection(access)
        self.files = files
        self.cluster = Cluster()
        self._cluster_changed = asyncio.Event()
        self._listener = Listener(access, self._cluster_changed.set)
        self._uploads = AsyncConnection(access)
        self._enqueuer = Enqueuer(self.redis, files, lambda: self.cluster, self._uploads)
        self._read = Coalescer(partial(lookup.read_replicated, self.redis))
        self._read_cluster = Coalescer(self._read_cluster_once)
        self.is_closing = False

    @asynccontextmanager
    async def open(self, *duties: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """`duties` run beside the producer's own, until it closes."""
        duties = (self._listener.run(), self._follow_cluster(), *duties)
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
            self.redis.close()
            self._uploads.close()

    def release_waiters(self) -> None:
        """End every wait, now and from now on. The jobs go on."""
        self.is_closing = True
        self._listener.resolve_all()

    async def submit(
        self,
        job_id: str,
        submission: Submission,
        wait_s: float = 0,
        on_queued: Callable[[Record], None] | None = None,
    ) -> tuple[str, Found]:
        """Queue a job and wait for it. A repeated submission gives the earlier job and its id."""
        spec = self.cluster.specs.get(submission.model) or await self.spec(submission.model)
        waiter, give_up_at = self._listener.expect(job_id), time.monotonic() + wait_s
        try:
            reply_to = self._listener.name if wait_s else None
            enqueue = self._enqueue(job_id, submission, spec, reply_to)
            job = await (tracing.spans.send(submission, enqueue) if tracing.spans else enqueue)
            if submission.on_stored:
                submission.on_stored(submission)
            if isinstance(job, str):
                return job, await self.find(job, wait_s, is_step=submission.parent is not None)
            if on_queued:
                on_queued(job.record)
            if not wait_s:
                return job_id, job
            if ended := await self._wait(waiter, min(wait_s, job.time_left_s)):
                return job_id, ended
        finally:
            self._listener.forget(job_id, waiter)
        return job_id, await self._follow(Query(job_id, reply_to), give_up_at, job)

    async def find(self, job_id: str, wait_s: float = 0, is_step: bool = False) -> Found:
        """Gives the job when it ends or the time runs out, or None if it isn't in Redis."""
        query = Query(job_id, self._listener.name if wait_s else None, is_step)
        return await self._follow(query, time.monotonic() + wait_s, None)

    async def cancel(self, job_id: str, outcome: Outcome = CANCELED) -> Found:
        found = await self._read(Query(job_id))
        if not isinstance(found, Live):
            return found
        await lookup.interrupt(self.redis, [found], outcome)
        return await self._read(Query(job_id))

    @contextmanager
    def log_reader(self, job: Live | Ended) -> Iterator[LogReader]:
        """A live job that keeps no log begins one, with the text that it has so far."""
        query = Query(job.record.id, self._listener.name, wants_log=True)
        reader = LogReader(job, self.redis, lambda: self._follow(query, 0, None))
        with self._listener.forwarding(query.id, reader.on_message):
            yield reader

    async def read_cluster(self) -> Cluster:
        return await self._read_cluster(None)

    async def spec(self, model: str) -> ModelSpec:
        spec = self.cluster.specs.get(model) or (await self.read_cluster()).specs.get(model)
        if spec is None:
            raise UnknownModel(model)
        return spec

    async def _enqueue(
        self, job_id: str, submission: Submission, spec: ModelSpec, reply_to: str | None
    ) -> Live | str:
        if spec.canary:
            request_id = submission.parent.id if submission.parent else submission.request_id
            if (side := route(self.cluster, spec, request_id or job_id)) is not spec:
                with suppress(UnknownModel):  # The canary has just been removed.
                    return await self._enqueuer.enqueue(job_id, submission, side, reply_to)
        return await self._enqueuer.enqueue(job_id, submission, spec, reply_to)

    async def _follow(self, query: Query, give_up_at: float, last_seen: Live | None) -> Found:
        """Once the job has been seen, this waits through outages of Redis."""
        while True:
            waiter = self._listener.expect(query.id)
            try:
                try:
                    found = await self._read(query)
                    # So that a job expires on time even with no worker or keeper running.
                    if isinstance(found, Live) and found.time_left_s <= 0:
                        found = await self.cancel(query.id, EXPIRED)
                    if not isinstance(found, Live):
                        return found
                    last_seen, look_in_s = found, found.time_left_s
                except StoreUnavailable:
                    if last_seen is None:
                        raise
                    look_in_s = _RETRY_READ_S
                left_s = give_up_at - time.monotonic()
                if left_s <= 0 or self.is_closing:
                    return last_seen
                if ended := await self._wait(waiter, min(left_s, look_in_s)):
                    return ended
            finally:
                self._listener.forget(query.id, waiter)

    async def _wait(self, waiter: Waiter, timeout_s: float) -> Ended | None:
        if self.is_closing:
            return None
        timer = asyncio.get_running_loop().call_later(max(timeout_s, 0.001), resolve, waiter)
        try:
            return await waiter
        finally:
            timer.cancel()

    async def _read_cluster_once(self, callers: list[None]) -> list[Cluster]:
        self.cluster = await registry.read_cluster(self.redis)
        return [self.cluster] * len(callers)

    async def _follow_cluster(self) -> None:
        outage, primary = Outage(log, "Redis"), None
        while True:
            self._cluster_changed.clear()
            try:
                await self.read_cluster()
                if self.redis.lacks_replica:
                    await self.redis.check_replica()
            except StoreUnavailable as error:
                outage.begin(error)
            else:
                outage.end()
                if self.redis.peer != primary:
                    self._listener.follow(primary := self.redis.peer)
                    self._uploads.reconnect()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._cluster_changed.wait(), _READ_CLUSTER_EVERY_S)
