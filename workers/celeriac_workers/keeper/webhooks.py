"""Delivers ended jobs to their webhooks, signed as Standard Webhooks."""

import asyncio
import base64
import hmac
import logging
import socket
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from celeriac._jobs import Ended, decode_entry, document
from celeriac._queue import outbox
from celeriac._queue.async_connection import AsyncConnection
from celeriac._queue.files import FileStore
from celeriac._settings import Settings
from celeriac._webhook_targets import is_allowed
from celeriac.errors import StoreUnavailable

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (1, 2, 5, 15, 60, 300, 1800, 7200, 18000, 36000)
_TIMEOUT_S = 10.0
_HOLD_S = 15.0
_MAX_IN_FLIGHT = 500
_MAX_PER_RECEIVER = 16
_TAKEN_AT_ONCE = 100
_PAUSE_S = 0.2


class RefusedAddress(OSError):
    pass


def signature(secret: str, message_id: str, timestamp: int, body: bytes) -> str:
    key = base64.b64decode(secret.removeprefix("whsec_"))
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


class Webhooks:
    def __init__(self, settings: Settings, secret: str, files: FileStore | None) -> None:
        self._secret = secret
        self._files = files
        self._allowed = settings.webhook_allow
        self._redis = AsyncConnection(settings.redis)
        self._held: dict[str, outbox.Entry] = {}
        """By job: what this keeper has taken from the outbox, and not yet tried."""
        self._waiting: dict[str, deque[outbox.Entry]] = defaultdict(deque)
        self._senders: Counter[str] = Counter()
        self._in_flight = asyncio.Semaphore(_MAX_IN_FLIGHT)

    async def run(self) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._open_socket),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_holding())
            while True:
                entries = []
                with suppress(StoreUnavailable):
                    entries = await outbox.take(self._redis, "webhooks", _TAKEN_AT_ONCE, _HOLD_S)
                for receiver in await asyncio.gather(*map(self._queue, entries)):
                    if receiver is not None and self._senders[receiver] < _MAX_PER_RECEIVER:
                        self._senders[receiver] += 1
                        tasks.create_task(self._send_waiting(session, receiver))
                await asyncio.sleep(0 if entries else _PAUSE_S)

    async def _queue(self, entry: outbox.Entry) -> str | None:
        """Put an entry in line for its receiver, and give that. Its job stays in Redis."""
        if entry.job_id in self._held:  # Its hold ran out during an outage.
            return None
        try:
            receiver = _receiver(await self._job(entry))
        except StoreUnavailable:  # The entry then falls due again.
            return None
        self._held[entry.job_id] = entry
        self._waiting[receiver].append(entry)
        return receiver

    async def _keep_holding(self) -> None:
        while True:
            await asyncio.sleep(_HOLD_S / 3)
            with suppress(StoreUnavailable):
                await outbox.hold(self._redis, "webhooks", self._held, _HOLD_S)

    async def _send_waiting(self, session: aiohttp.ClientSession, receiver: str) -> None:
        while waiting := self._waiting.get(receiver):
            entry = waiting.popleft()
            if not waiting:
                del self._waiting[receiver]
            async with self._in_flight:
                with suppress(StoreUnavailable):  # The entry then falls due again.
                    await self._deliver(session, entry)
        self._senders -= Counter([receiver])

    async def _job(self, entry: outbox.Entry) -> Ended | None:
        """None if another keeper has delivered it."""
        return decode_entry(await self._redis.download(entry.key) or b"")

    def _open_socket(self, target: Any) -> socket.socket:
        """Judges the address after name resolution, so a name can't be made to lead inside."""
        family, kind, protocol, _, address = target
        if not is_allowed(address[0], self._allowed):
            raise RefusedAddress(f"{address[0]} is not public and not in CELERIAC_WEBHOOK_ALLOW")
        return socket.socket(family, kind, protocol)

    async def _deliver(self, session: aiohttp.ClientSession, entry: outbox.Entry) -> None:
        try:
            job = await self._job(entry)
            problem, is_final = await self._post(session, job) if job else (None, True)
        finally:
            del self._held[entry.job_id]
        if not is_final and entry.tries < len(RETRY_DELAYS_S):
            await outbox.postpone(self._redis, entry, RETRY_DELAYS_S[entry.tries], entry.tries + 1)
            return
        if problem:
            message = "Gave up the webhook of job %s to %s: %s."
            log.warning(message, entry.job_id, _receiver(job), problem, extra={"job": entry.job_id})
        await outbox.close(self._redis, entry)

    async def _post(self, session: aiohttp.ClientSession, job: Ended) -> tuple[str | None, bool]:
        """Gives what went wrong, if anything, and whether another try is pointless."""
        output, record = job.output, job.record
        if record.output_file:
            if self._files is None:
                return "its output is in the file store, and CELERIAC_FILES_URL is not set", False
            try:
                read = self._files.read_whole
                output = msgspec.Raw(
                    await self._files.call(read, record.caller, record.output_file)
                )
            except (FileNotFoundError, StoreUnavailable):
                return "its output can't be read from the file store", False
        body, timestamp = msgspec.json.encode(document(record, output)), int(time.time())
        headers = {
            "content-type": "application/json",
            "webhook-id": job.record.id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": signature(self._secret, job.record.id, timestamp, body),
        }
        try:
            async with session.post(
                record.webhook or "", data=body, headers=headers, allow_redirects=False
            ) as reply:
                if 200 <= reply.status < 300:
                    return None, True
                return f"it answered {reply.status}", reply.status == 410
        except aiohttp.ClientConnectorError as error:
            return str(error.__cause__), isinstance(error.__cause__, RefusedAddress)
        except Exception as error:  # No receiver may end the keeper.
            return type(error).__name__, isinstance(error, ValueError)


def _receiver(job: Ended | None) -> str:
    """Logins, paths and queries may hold secrets, and stay out of the log."""
    return urlsplit(job.record.webhook or "").netloc.rpartition("@")[2] if job else ""
