"""Runs the queue's coroutines without an event loop.

A replica can't have a loop: a model's call blocks for minutes, and may start a loop of its own.
"""

import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import hiredis
import redis

from celeriac._queue.connection import (
    NETWORK_ERRORS,
    TIMEOUT_S,
    Command,
    Connection,
    T,
    ask_another_sentinel,
    open_pool,
)
from celeriac._redis_access import RedisAccess
from celeriac.errors import StoreUnavailable

# The timeout is for each write, so that a slow link that keeps moving is let be.
_WRITE_BYTES = 2**17


class BlockingConnection(Connection):
    def __init__(self, access: RedisAccess) -> None:
        super().__init__(access.needs_replica)
        self._pool = open_pool(redis, access)
        self._redis = self._pool.make_connection()
        self._is_open = False
        self._lock = threading.Lock()
        self._wait_s: float | None = None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that awaits only this connection. Threads take turns."""
        with self._lock:
            result: T = self.advance(work, None)  # type: ignore[assignment]
            return result

    def advance(self, work: Coroutine[Any, Any, T], wait_s: float | None) -> T | None:
        """Run it until it has waited `wait_s` for Redis. Gives None if it isn't done."""
        self._wait_s = wait_s
        try:
            work.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        return None

    def is_open(self) -> bool:
        return self._is_open

    async def send(self, *commands: Command) -> list[Any]:
        data, give_up_at = b"".join(map(hiredis.pack_command, commands)), None
        try:
            if not self._is_open:
                self._redis.connect()
                self._is_open, self.sockets_opened = True, self.sockets_opened + 1
            self._redis.send_packed_command(
                [data[at : at + _WRITE_BYTES] for at in range(0, len(data), _WRITE_BYTES)]
            )
            while self._wait_s is not None and not self._redis.can_read(self._wait_s):
                give_up_at = give_up_at or time.monotonic() + TIMEOUT_S
                if time.monotonic() > give_up_at:
                    raise TimeoutError("It didn't answer.")
                await _pause()
            return [self._read() for _ in commands]
        except NETWORK_ERRORS as error:
            self.close()
            raise StoreUnavailable from error

    async def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._wait_s is not None and time.monotonic() < until:
            await _pause()
        time.sleep(max(0.0, until - time.monotonic()))

    async def call_blocking(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def reconnect(self) -> None:
        self.close()
        ask_another_sentinel(self._pool)

    def close(self) -> None:
        self._is_open = False
        self._redis.disconnect()

    def _read(self) -> Any:
        try:
            return self._redis.read_response()
        except redis.ResponseError as error:
            return error


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield
