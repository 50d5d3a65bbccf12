"""A process's one subscription, which wakes all of its waiters."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from celeriac._jobs import Ended, decode_entry
from celeriac._queue import keys
from celeriac._queue.async_connection import AsyncConnection
from celeriac._redis_access import RedisAccess
from celeriac.errors import StoreUnavailable

Waiter = asyncio.Future[Ended | None]
"""Gives the job's outcome, or None to have the job read again."""

_RECONNECT_S = 0.1
_PING_EVERY_S = 3.0
_CLUSTER_CHANGED = keys.CLUSTER_CHANGED.encode()


def resolve(waiter: Waiter, ended: Ended | None = None) -> None:
    if not waiter.done():
        waiter.set_result(ended)


class Listener:
    def __init__(self, access: RedisAccess, on_cluster_change: Callable[[], None]) -> None:
        self.name = secrets.token_hex(6)
        self._redis = AsyncConnection(access, self._on_message)
        self._on_cluster_change = on_cluster_change
        self._waiters: dict[str, list[Waiter]] = {}
        self._readers: dict[str, list[Callable[[bytes], None]]] = {}

    def expect(self, job_id: str) -> Waiter:
        """Call it before the job can end, and `forget` the waiter afterwards."""
        waiter: Waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(job_id, []).append(waiter)
        return waiter

    def forget(self, job_id: str, waiter: Waiter) -> None:
        waiters = self._waiters[job_id]
        waiters.remove(waiter)
        if not waiters:
            del self._waiters[job_id]

    @contextmanager
    def forwarding(self, job_id: str, on_message: Callable[[bytes], None]) -> Iterator[None]:
        """Pass on all of a job's messages, and an empty one whenever some may have been lost."""
        readers = self._readers.setdefault(job_id, [])
        readers.append(on_message)
        try:
            yield
        finally:
            readers.remove(on_message)
            if not readers:
                del self._readers[job_id]

    def resolve_all(self) -> None:
        for readers in self._readers.values():
            for on_message in readers:
                on_message(b"")
        for waiters in self._waiters.values():
            for waiter in waiters:
                resolve(waiter)

    def follow(self, primary: Any) -> None:
        """Leave a server that the process's other calls have left. It might never say more."""
        if self._redis.peer != primary:
            self._redis.reconnect()

    async def run(self) -> None:
        while True:
            with suppress(StoreUnavailable), closing(self._redis) as redis:
                await redis.send(
                    ("SUBSCRIBE", _CLUSTER_CHANGED), ("SUBSCRIBE", keys.LISTENER + self.name)
                )
                # Outcomes that were published while there was no subscription woke nobody.
                self.resolve_all()
                closed = redis.closed()
                while not (await asyncio.wait([closed], timeout=_PING_EVERY_S))[0]:
                    await redis.send(("PING",))  # Even a refusal shows that the socket lives.
            await asyncio.sleep(_RECONNECT_S)

    def _on_message(self, channel: bytes, data: bytes) -> None:
        if channel == _CLUSTER_CHANGED:
            self._on_cluster_change()
            return
        for line in data.split(b"\n"):
            job_id, _, entry = line.partition(b" ")
            # A message may be ahead of the replica. Reading the job waits for the replica.
            shown = b"" if self._redis.needs_replica else entry
            for on_message in self._readers.get(job_id.decode(), ()):
                on_message(shown)
            if entry[:1].isdigit():  # The number of an entry in the job's log.
                continue
            for waiter in self._waiters.get(job_id.decode(), ()):
                resolve(waiter, decode_entry(shown) if shown else None)
