"""One keeper's work on one batch, for as long as it has the lease."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from itertools import islice

import msgspec

from celeriac._client.window import in_order
from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._queue import archive
from celeriac._queue.coalescer import Coalescer
from celeriac._queue.files import UploadStore
from celeriac._queue.producer import Producer
from celeriac._sql.batches import Batch, Batches, Ending, Kind, Part
from celeriac._sql.files import File, new_file_id
from celeriac._sql.history import History
from celeriac.errors import StoreUnavailable
from celeriac_workers.keeper.batches.input_file import (
    InvalidFile,
    Line,
    Mistake,
    read_lines,
    validate,
)
from celeriac_workers.keeper.batches.requests import (
    CANCELLED,
    EXPIRED,
    JobEnd,
    Request,
    add_result,
    read_request,
)
from celeriac_workers.keeper.batches.window import Window, jobs_at_once, queue_share

_SAVE_EVERY_S = 0.5
_MAX_UNSAVED_JOBS, _MAX_UNSAVED_BYTES = 1000, 2**20


class Stores:
    """What a keeper's runs share."""

    def __init__(
        self, producer: Producer, batches: Batches, history: History, uploads: UploadStore
    ) -> None:
        self.producer, self.batches, self.uploads = producer, batches, uploads
        self.archived = Coalescer[str, Ended | None](
            lambda ids: asyncio.to_thread(history.get_many, ids)
        )
        self.whole_file_passes = asyncio.Semaphore(2)
        """Each takes a thread for seconds, and the leases need threads too."""


class Run:
    def __init__(self, batch: Batch, stores: Stores) -> None:
        self._batch = batch
        self._stores = stores
        self._now = stores.producer.redis.now
        self._spec = msgspec.json.decode(batch.spec, type=ModelSpec) if batch.spec else None
        size = queue_share(self._spec, batch.max_queued) if self._spec else 0
        self._window = Window(stores.producer, stores.archived, size)
        self._stop: Mistake | None = None
        self._part, self._unsaved_jobs = Part(batch.done), list[str]()
        self._saving = asyncio.Lock()

    async def advance(self) -> None:
        """Validates the batch, or else runs it to its end."""
        async with asyncio.TaskGroup() as tasks:
            saver = tasks.create_task(self._keep_saving())
            try:
                await (self._validate() if self._batch.status == "validating" else self._finish())
            except InvalidFile as error:
                await self._end("failed", msgspec.json.encode(error.mistakes))
            saver.cancel()

    async def _validate(self) -> None:
        batch, specs = self._batch, self._stores.producer.cluster.specs
        async with self._stores.whole_file_passes:
            spec, total = await asyncio.to_thread(validate, self._lines(), batch.endpoint, specs)
        begin = self._stores.batches.begin
        await asyncio.to_thread(
            begin, batch, spec.name, msgspec.json.encode(spec), total, self._now()
        )

    async def _finish(self) -> None:
        await self._heed_stop()
        if self._spec and self._batch.done < self._batch.total:
            await self._run_lines(self._spec)
        await self._save()
        batch = await asyncio.to_thread(self._stores.batches.finalize, self._batch, self._now())
        if batch.finalizing_at is None:
            await self._end("cancelled")
        else:
            await self._end("completed" if batch.finalizing_at < batch.expires_at else "expired")

    async def _run_lines(self, spec: ModelSpec) -> None:
        ends: list[JobEnd] = []
        at_once = jobs_at_once(self._batch)
        async with aclosing(in_order(self._run_job, self._jobs(spec, at_once), at_once)) as ended:
            async for request, end in ended:
                ends.append(end)
                if len(ends) >= len(request.jobs):
                    await self._add(request, ends)
                    ends = []

    async def _jobs(self, spec: ModelSpec, at_once: int) -> AsyncIterator[tuple[Request, int]]:
        """A request that has no job comes once too, to keep its place in the order."""
        requests = (read_request(self._batch, spec, line) for line in self._lines())
        jobs = ((it, index) for it in requests for index in range(len(it.jobs) or 1))
        while some := await asyncio.to_thread(lambda: list(islice(jobs, at_once // 4))):
            for job in some:
                yield job

    async def _run_job(self, job: tuple[Request, int]) -> tuple[Request, JobEnd]:
        request, index = job
        return request, await self._window.run(*request.jobs[index]) if request.jobs else None

    def _lines(self) -> Iterator[Line]:
        """Those that have no result yet."""
        batch = self._batch
        chunks = self._stores.uploads.read(batch.input_owner, batch.input_file_id)
        return read_lines(chunks, batch.endpoint, skip=batch.done)

    async def _add(self, request: Request, ends: list[JobEnd]) -> None:
        add_result(self._part, request, ends, self._stop)
        self._unsaved_jobs += (job_id for job_id, _ in request.jobs)
        unsaved_bytes = len(self._part.output) + len(self._part.error)
        if len(self._unsaved_jobs) >= _MAX_UNSAVED_JOBS or unsaved_bytes >= _MAX_UNSAVED_BYTES:
            await self._save()

    async def _keep_saving(self) -> None:
        """This is also how the lease is renewed, and how a cancel is noticed."""
        while True:
            await asyncio.sleep(_SAVE_EVERY_S)
            await self._save()
            await self._heed_stop()

    async def _save(self) -> None:
        stores = self._stores
        async with self._saving:
            part, job_ids = self._part, self._unsaved_jobs
            self._part, self._unsaved_jobs = Part(part.end), []
            self._batch = await asyncio.to_thread(
                stores.batches.save, self._batch, part, self._now()
            )
            await archive.forget_transient(stores.producer.redis, job_ids)

    async def _heed_stop(self) -> None:
        if self._batch.cancelling_at or self._now() >= self._batch.expires_at:
            self._stop = CANCELLED if self._batch.cancelling_at else EXPIRED
            await self._window.close()

    async def _end(self, status: Ending, errors: bytes | None = None) -> None:
        await self._save()
        batch, made = self._batch, dict[Kind, File]()
        counts: dict[Kind, int] = {"output": batch.completed, "error": batch.failed}
        for kind in (kind for kind, count in counts.items() if count):
            async with self._stores.whole_file_passes:
                made[kind] = await asyncio.to_thread(self._write_file, kind)
        await asyncio.to_thread(self._stores.batches.end, batch, status, errors, made, self._now())

    def _write_file(self, kind: Kind) -> File:
        batch, stores, file_id = self._batch, self._stores, new_file_id()
        try:
            writer = stores.uploads.create(batch.caller, file_id)
            writer.write_all(stores.batches.content(batch.id, kind))
        except StoreUnavailable:  # On a full disk, each new try would otherwise leave a part.
            stores.uploads.delete(batch.caller, file_id)
            raise
        name, now = f"{batch.id}_{kind}.jsonl", self._now()
        expires_at = now + batch.keep_output_s
        return File(file_id, batch.caller, name, "batch_output", writer.size, now, expires_at)
