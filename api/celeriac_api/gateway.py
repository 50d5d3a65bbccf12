"""What every route does with a job, whatever protocol it speaks."""

import asyncio
import os
import re
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Request

from celeriac import _values as values
from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended, JobFile, Record, new_job_id
from celeriac._queue import metrics, registry
from celeriac._queue.coalescer import Coalescer
from celeriac._queue.files import FileStore, UploadStore, job_of_file
from celeriac._queue.lookup import Found, Live
from celeriac._queue.producer import Producer
from celeriac._queue.submissions import Submission
from celeriac._settings import Settings
from celeriac._sql.batches import Batches
from celeriac._sql.database import Database
from celeriac._sql.files import File, Files
from celeriac._sql.history import History
from celeriac._sql.usage import UsageTable
from celeriac._webhook_targets import check_url
from celeriac.errors import InvalidInput, InvalidRequest, StoreUnavailable, TooLarge, UnknownJob
from celeriac_api.access import Keyring, caller_of

_JOB_ID = re.compile(r"[!-~]{1,128}")
# Most waits are shorter than this, and so never pay for a task that watches their connection.
_WATCH_CONNECTION_AFTER_S = 0.02
_REPORT_LOAD_EVERY_S = 2.0
# They are listed in the job's record, which Redis copies whenever the job is read.
_MAX_FILES = 256


class Gateway:
    def __init__(self, settings: Settings, specs: list[ModelSpec]) -> None:
        self.settings = settings
        self._specs = specs
        self.producer = Producer(settings.redis, FileStore.at(settings.files_url))
        database = Database(settings.database)
        database.create_if_missing()
        self.history, self.usage = History(database), UsageTable(database)
        self.read_history = Coalescer[str, Ended | None](
            lambda ids: asyncio.to_thread(self.history.get_many, ids)
        )
        self.files, self.batches = Files(database), Batches(database)
        self.keyring = Keyring(settings, self.producer.redis)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        await self.keyring.refresh()
        async with self.producer.open(self.keyring.follow(), self._report_load()):
            yield

    async def submit(self, request: Request, submission: Submission, wait_s: float) -> Live | Ended:
        """Queue a job and wait for it. It is canceled if its caller leaves with no way back."""
        if submission.webhook is not None:
            self._check_webhook(submission.webhook)
        caller_of(request).sign(submission)
        job_id = new_job_id()
        submission.request_id = request.scope.setdefault("first_job_id", job_id)
        if file_ids := values.file_ids(submission.input):
            submission.files = await self._use_files(request, file_ids, job_id)
        watching: list[asyncio.TimerHandle | asyncio.Task[None]] = []

        def watch(record: Record) -> None:
            def start() -> None:
                watching.append(asyncio.create_task(self._cancel_on_leaving(request, record.id)))

            watching.append(asyncio.get_running_loop().call_later(_WATCH_CONNECTION_AFTER_S, start))

        can_come_back = not wait_s or submission.webhook or submission.idempotency_key
        try:
            job_id, found = await self.producer.submit(
                job_id, submission, wait_s, None if can_come_back else watch
            )
        finally:
            for each in watching:
                each.cancel()
        return found or await self._visible(request, job_id, None)

    async def get(self, request: Request, job_id: str, wait_s: float = 0) -> Live | Ended:
        job = None
        # Another caller's job must be unknown at once, and not only after the wait.
        if not wait_s or caller_of(request).scope:
            job = await self._visible(request, job_id, await self.producer.find(_checked(job_id)))
        if job and (not wait_s or isinstance(job, Ended)):
            return job
        return await self._visible(
            request, job_id, await self.producer.find(_checked(job_id), wait_s)
        )

    async def cancel(self, request: Request, job_id: str) -> Live | Ended:
        job = await self.get(request, job_id)
        if isinstance(job, Ended):
            return job
        return await self._visible(request, job_id, await self.producer.cancel(job_id))

    async def find_files(self, request: Request, ids: list[str]) -> dict[str, File]:
        """Uploads, and files in jobs' outputs. Leaves out what is unknown, or another caller's."""
        uploads, scope = list(filter(UploadStore.NAME.fullmatch, ids)), caller_of(request).scope
        found = await asyncio.to_thread(self.files.get_many, uploads, scope) if uploads else []
        for job_id in set(filter(None, map(job_of_file, ids))):
            with suppress(UnknownJob):
                job = (await self.get(request, job_id)).record
                at = job.finished_at or 0
                until = at + self.settings.retention_s
                found += [
                    File(it.id, it.owner, it.filename, "job_output", it.size, at, until, it.digest)
                    for it in job.output_files
                ]
        return {file.id: file for file in found}

    async def _use_files(self, request: Request, ids: list[str], job_id: str) -> list[JobFile]:
        if len(ids) > _MAX_FILES:
            raise TooLarge(f"An input may have up to {_MAX_FILES} files, not {len(ids):,}.")
        found = await self.find_files(request, ids)
        if unknown := [file_id for file_id in ids if file_id not in found]:
            raise InvalidInput(f"No file has the id {unknown[0]!r:.80}. POST /v1/files makes one.")
        await asyncio.to_thread(self.files.use, ids, job_id)
        return [
            JobFile(it.id, it.caller, it.filename, it.size, it.digest)
            for it in map(found.__getitem__, ids)
        ]

    async def _visible(self, request: Request, job_id: str, found: Found) -> Live | Ended:
        found = found or await self.read_history(job_id)
        if found is None or caller_of(request).scope not in (None, found.record.caller):
            raise UnknownJob(job_id)
        return found

    async def _cancel_on_leaving(self, request: Request, job_id: str) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        with suppress(StoreUnavailable):
            await self.producer.cancel(job_id)

    async def _report_load(self) -> None:
        """Say how busy this gateway is, and tell a Redis that has lost its data of the models."""
        redis, name = self.producer.redis, f"{socket.gethostname()}:{os.getpid()}"
        while True:
            cpu_s, wall_s = time.thread_time(), time.monotonic()
            await asyncio.sleep(_REPORT_LOAD_EVERY_S)
            cpu = (time.thread_time() - cpu_s) / (time.monotonic() - wall_s)
            with suppress(StoreUnavailable):
                if not await metrics.report_gateway(redis, name, cpu, 3 * _REPORT_LOAD_EVERY_S):
                    await registry.register(redis, self._specs, only_missing=True)

    def _check_webhook(self, url: str) -> None:
        if not self.settings.webhook_secret:
            raise InvalidRequest(
                "Webhooks are off, because this gateway has no CELERIAC_WEBHOOK_SECRET."
            )
        check_url(url, self.settings.webhook_allow)


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def _checked(job_id: str) -> str:
    if not _JOB_ID.fullmatch(job_id):
        raise UnknownJob(job_id[:128])
    return job_id
