"""What every route does with a job, whatever protocol it speaks."""

import asyncio
import os
import re
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from fastapi import Request

from celeriac.desk.desk import Desk, Replayed
from celeriac.desk.tickets import Submission
from celeriac.errors import InvalidRequest, StoreUnavailable, UnknownJob
from celeriac.fleet import ModelSpec
from celeriac.jobs import Ended, Job, new_job_id
from celeriac.settings import Settings
from celeriac.sql.database import Database
from celeriac.sql.history import History
from celeriac.store import registry, tallies
from celeriac.store.connection import AsyncStore
from celeriac.store.intake import Live
from celeriac.webhook_targets import check_url
from celeriac_api.access import Keyring, caller_of

T = TypeVar("T")

_JOB_ID = re.compile(r"[!-~]{1,128}")
# Most waits are shorter than this, and so never pay for a task that watches their connection.
_WATCH_CONNECTION_AFTER_S = 0.02
_REPORT_LOAD_EVERY_S = 2.0


class Gateway:
    def __init__(self, settings: Settings, specs: list[ModelSpec]) -> None:
        self.settings = settings
        self._specs = specs
        self.desk = Desk(AsyncStore(settings.redis))
        database = Database(settings.database)
        database.create_if_missing()
        self.history = History(database)
        self.keyring = Keyring(settings, database, self.desk.store)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        await self.keyring.refresh()
        async with self.desk.open(self.keyring.follow(), self._check_in()):
            yield

    async def submit(self, request: Request, submission: Submission, wait_s: float) -> Job:
        """Queue a job and wait for it. It is canceled if its caller leaves with no way back."""
        if submission.webhook is not None:
            self._check_webhook(submission.webhook)
        caller = caller_of(request)
        submission.caller, submission.max_queued = caller.name, caller.max_queued
        desk, job_id = self.desk, new_job_id()
        wake = desk.listener.expect(job_id)
        try:
            live = await desk.submit(job_id, submission, listen=wait_s > 0)
            if not wait_s:
                return desk.describe(live)
            is_traceable = submission.webhook is not None or submission.idempotency_key is not None
            on_leaving = None if is_traceable else lambda: desk.cancel(job_id)
            found = await _while_connected(request, desk.wait(live, wake, wait_s), on_leaving)
        except Replayed as replayed:
            return await self.get(request, replayed.job_id, wait_s)
        finally:
            desk.listener.forget(job_id, wake)
        return await self._describe(job_id, found, caller.scope)

    async def get(self, request: Request, job_id: str, wait_s: float = 0) -> Job:
        desk, scope = self.desk, caller_of(request).scope
        wake = desk.listener.expect(_checked(job_id))
        try:
            found = await desk.find(job_id, listen=wait_s > 0, caller=scope)
            if wait_s and isinstance(found, Live):
                found = await desk.wait(found, wake, wait_s)
        finally:
            desk.listener.forget(job_id, wake)
        return await self._describe(job_id, found, scope)

    async def cancel(self, request: Request, job_id: str) -> Job:
        scope = caller_of(request).scope
        return await self._describe(job_id, await self.desk.cancel(_checked(job_id), scope), scope)

    async def _describe(self, job_id: str, found: Live | Ended | None, scope: str | None) -> Job:
        found = found or await asyncio.to_thread(self.history.get, job_id)
        if found is None or scope not in (None, found.record.caller):
            raise UnknownJob(job_id)
        return self.desk.describe(found)

    async def _check_in(self) -> None:
        """Say how busy this gateway is, and tell a Redis that has lost its data of the models."""
        name = f"{socket.gethostname()}:{os.getpid()}"
        while True:
            cpu_s, wall_s = time.thread_time(), time.monotonic()
            await asyncio.sleep(_REPORT_LOAD_EVERY_S)
            cpu = (time.thread_time() - cpu_s) / (time.monotonic() - wall_s)
            with suppress(StoreUnavailable):
                report = tallies.report_gateway(name, cpu, 3 * _REPORT_LOAD_EVERY_S)
                if not await self.desk.store.run(report):
                    await self.desk.store.run(registry.register(self._specs))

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


async def _while_connected(
    request: Request, work: Awaitable[T], on_leaving: Callable[[], Awaitable[object]] | None
) -> T:
    if on_leaving is None:
        return await work
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        with suppress(StoreUnavailable):
            await on_leaving()

    loop = asyncio.get_running_loop()
    timer = loop.call_later(
        _WATCH_CONNECTION_AFTER_S, lambda: watchers.append(loop.create_task(watch()))
    )
    try:
        return await work
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
