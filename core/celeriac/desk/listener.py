"""A process's one subscription, which wakes all of its waiters."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import closing

from celeriac.errors import StoreUnavailable
from celeriac.jobs import Ended, decode_entry
from celeriac.logs import Outage
from celeriac.store import keys
from celeriac.store.connection import AsyncStore, reaching_redis
from celeriac.store.wire import Wire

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
                with reaching_redis(), closing(await self._store.new_wire(self._hear)) as wire:
                    await self._listen(wire)
            except StoreUnavailable as error:
                self._outage.begin(error)
            await asyncio.sleep(_RECONNECT_S)

    async def _listen(self, wire: Wire) -> None:
        for channel in (keys.FLEET_CHANGED, keys.wake(self.name)):
            await wire.ask(("SUBSCRIBE", channel))
        self._outage.end()
        # Outcomes that were published while there was no subscription woke nobody.
        self.rouse_all()
        while True:
            await asyncio.wait([wire.lost], timeout=_PING_EVERY_S)
            await wire.ask(("PING",))

    def _hear(self, channel: bytes, data: bytes) -> None:
        if channel == keys.FLEET_CHANGED.encode():
            self._on_fleet_change()
            return
        for line in data.split(b"\n"):
            job_id, _, entry = line.partition(b" ")
            self._wake(job_id.decode(), decode_entry(entry) if entry else None)

    def _wake(self, job_id: str, ended: Ended | None) -> None:
        for wake in self._wakes.get(job_id, ()):
            rouse(wake, ended)
