"""Delivers ended jobs to their webhooks, signed as Standard Webhooks."""

import asyncio
import base64
import hmac
import logging
import socket
import time
from collections import Counter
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
_HOLD_S = _TIMEOUT_S + 5
_MAX_IN_FLIGHT = 500
_MAX_PER_RECEIVER = 16
_BUSY_RECEIVER_DELAY_S = 0.5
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
        self._in_flight: Counter[str] = Counter()

    async def run(self) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._open_socket),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with session, asyncio.TaskGroup() as deliveries:
            while True:
                entries = []
                room = min(100, _MAX_IN_FLIGHT - self._in_flight.total())
                with suppress(StoreUnavailable):
                    entries = await outbox.take(self._redis, "webhooks", room, _HOLD_S)
                for entry in entries:
                    deliveries.create_task(self._deliver(session, entry))
                await asyncio.sleep(0 if entries else _PAUSE_S)

    def _open_socket(self, target: Any) -> socket.socket:
        """Judges the address after name resolution, so a name can't be made to lead inside."""
        family, kind, protocol, _, address = target
        if not is_allowed(address[0], self._allowed):
            raise RefusedAddress(f"{address[0]} is not public and not in CELERIAC_WEBHOOK_ALLOW")
        return socket.socket(family, kind, protocol)

    async def _deliver(self, session: aiohttp.ClientSession, entry: outbox.Entry) -> None:
        with suppress(StoreUnavailable):  # The entry then falls due again.
            job = decode_entry(await self._redis.download(entry.key) or b"")
            # Without a job, another keeper has delivered it.
            if job and (retry := await self._attempt(session, job, entry.tries)):
                await outbox.postpone(self._redis, entry, *retry)
            else:
                await outbox.close(self._redis, entry)

    async def _attempt(
        self, session: aiohttp.ClientSession, job: Ended, tries: int
    ) -> tuple[float, int] | None:
        """Gives the delay before the next try and the tries so far, or None if there is none."""
        job_id, url = job.record.id, job.record.webhook or ""
        # Paths and queries may hold secrets, and stay out of the log.
        receiver = urlsplit(url).netloc.rpartition("@")[2]
        if self._in_flight[receiver] >= _MAX_PER_RECEIVER:
            return _BUSY_RECEIVER_DELAY_S, tries
        self._in_flight[receiver] += 1
        problem, is_final = await self._post(session, url, job)
        self._in_flight -= Counter([receiver])
        if not is_final and tries < len(RETRY_DELAYS_S):
            return RETRY_DELAYS_S[tries], tries + 1
        if problem:
            message = "Gave up the webhook of job %s to %s: %s."
            log.warning(message, job_id, receiver, problem, extra={"job": job_id})
        return None

    async def _post(
        self, session: aiohttp.ClientSession, url: str, job: Ended
    ) -> tuple[str | None, bool]:
        """Gives what went wrong, if anything, and whether another try is pointless."""
        output, record = job.output, job.record
        if record.output_file:
            if self._files is None:
                return "its output is in the file store, and CELERIAC_FILES_URL is not set", False
            try:
                read = self._files.read_whole
                output = msgspec.Raw(
                    await asyncio.to_thread(read, record.caller, record.output_file)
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
                url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                if 200 <= reply.status < 300:
                    return None, True
                return f"it answered {reply.status}", reply.status == 410
        except aiohttp.ClientConnectorError as error:
            return str(error.__cause__), isinstance(error.__cause__, RefusedAddress)
        except Exception as error:  # No receiver may end the keeper.
            return type(error).__name__, isinstance(error, ValueError)
