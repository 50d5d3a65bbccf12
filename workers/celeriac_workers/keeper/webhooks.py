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

from celeriac.errors import StoreUnavailable
from celeriac.jobs import Ended, decode_entry, document
from celeriac.settings import Settings
from celeriac.store import outbox
from celeriac.store.connection import AsyncStore
from celeriac.webhook_targets import is_allowed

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
    def __init__(self, settings: Settings, secret: str) -> None:
        self._secret = secret
        self._allowed = settings.webhook_allow
        self._store = AsyncStore(settings.redis)
        self._in_flight: Counter[str] = Counter()

    async def run(self) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._open_socket),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with session, asyncio.TaskGroup() as deliveries:
            while True:
                letters = []
                room = min(100, _MAX_IN_FLIGHT - self._in_flight.total())
                with suppress(StoreUnavailable):
                    letters = await self._store.run(outbox.take("webhooks", room, _HOLD_S))
                for letter in letters:
                    deliveries.create_task(self._deliver(session, letter))
                await asyncio.sleep(0 if letters else _PAUSE_S)

    def _open_socket(self, target: Any) -> socket.socket:
        """Judges the address after name resolution, so a name can't be made to lead inside."""
        family, kind, protocol, _, address = target
        if not is_allowed(address[0], self._allowed):
            raise RefusedAddress(f"{address[0]} is not public and not in CELERIAC_WEBHOOK_ALLOW")
        return socket.socket(family, kind, protocol)

    async def _deliver(self, session: aiohttp.ClientSession, letter: outbox.Letter) -> None:
        job = decode_entry(letter.payload)
        assert job is not None and job.record.webhook is not None
        # Paths and queries may hold secrets, and stay out of the log.
        receiver = urlsplit(job.record.webhook).netloc.rpartition("@")[2]
        if self._in_flight[receiver] >= _MAX_PER_RECEIVER:
            next_step = outbox.postpone(letter, _BUSY_RECEIVER_DELAY_S, letter.tries)
        else:
            self._in_flight[receiver] += 1
            problem, is_final = await self._post(session, job.record.webhook, job)
            self._in_flight -= Counter([receiver])
            if is_final or letter.tries >= len(RETRY_DELAYS_S):
                next_step = outbox.close(letter)
                if problem:
                    log.warning(
                        "Gave up the webhook of job %s to %s: %s.",
                        letter.job_id,
                        receiver,
                        problem,
                        extra={"job": letter.job_id},
                    )
            else:
                next_step = outbox.postpone(letter, RETRY_DELAYS_S[letter.tries], letter.tries + 1)
        with suppress(StoreUnavailable):  # The letter then falls due again.
            await self._store.run(next_step)

    async def _post(
        self, session: aiohttp.ClientSession, url: str, job: Ended
    ) -> tuple[str | None, bool]:
        """Gives what went wrong, if anything, and whether another try is pointless."""
        body, timestamp = msgspec.json.encode(document(job.record, job.output)), int(time.time())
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
