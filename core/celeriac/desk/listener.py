"""A process's one subscription, which wakes all of its waiters."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Any

from celeriac.errors import StoreUnavailable
from celeriac.jobs import Ended, decode_entry
from celeriac.logs import Outage
from celeriac.store import keys
from celeriac.store.connection import AsyncStore, reaching_redis

log = logging.getLogger(__name__)

Wake = asyncio.Future[Ended | None]
"""Gives the job's outcome, or None to make its waiter look for itself."""

_RECONNECT_S = 0.1
_PING_EVERY_S = 3.0


def rouse(wake: Wake, ended: Ended | None = None) -> None:
    if not wake.done():
        wake.set_result(ended)


class Listener:
    def __init__(self, store: AsyncStore, on_fleet_change: Callable[[], None]) -> None:
        self.name = secrets.token_hex(6)
        self._store = store
        self._on_fleet_change = on_fleet_change
        self._wakes: dict[str, list[Wake]] = {}
        self._outage = Outage(log, "Redis")

    def expect(self, job_id: str) -> Wake:
        """Call it before the job can end, and `forget` the result afterwards."""
        wake: Wake = asyncio.get_running_loop().create_future()
        self._wakes.setdefault(job_id, []).append(wake)
        return wake

    def forget(self, job_id: str, wake: Wake) -> None:
        wakes = self._wakes[job_id]
        wakes.remove(wake)
        if not wakes:
            del self._wakes[job_id]

    def rouse_all(self) -> None:
        for job_id in self._wakes:
            self._wake(job_id, None)

    async def run(self) -> None:
        while True:
            try:
                with reaching_redis():
                    async with self._store.subscription() as subscription:
                        await subscription.subscribe(keys.FLEET_CHANGED, keys.wake(self.name))
                        await self._listen(subscription)
            except StoreUnavailable as error:
                self._outage.begin(error)
            await asyncio.sleep(_RECONNECT_S)

    async def _listen(self, subscription: Any) -> None:
        """Returns when a ping goes unanswered: a host that vanished closes no connection."""
        pinged = False
        while True:
            message = await subscription.get_message(timeout=_PING_EVERY_S)
            if message is not None:
                self._handle(message)
            elif pinged:
                return
            else:
                await subscription.ping()
            pinged = message is None

    def _handle(self, message: dict[str, Any]) -> None:
        if message["type"] == "subscribe":
            # Outcomes that were published while there was no subscription woke nobody.
            self._outage.end()
            self.rouse_all()
        elif message["channel"] == keys.FLEET_CHANGED.encode():
            self._on_fleet_change()
        elif message["type"] == "message":
            for line in message["data"].split(b"\n"):
                job_id, _, entry = line.partition(b" ")
                self._wake(job_id.decode(), decode_entry(entry) if entry else None)

    def _wake(self, job_id: str, ended: Ended | None) -> None:
        for wake in self._wakes.get(job_id, ()):
            rouse(wake, ended)
