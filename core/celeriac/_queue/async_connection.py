"""One connection to Redis on an event loop, which carries any number of calls at once.

redis-py opens it. Its streams, locks and timers cost more than a round trip, so they end there.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import hiredis
import redis.asyncio
from redis.asyncio.connection import DefaultParser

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

OnMessage = Callable[[bytes, bytes], None]


class AsyncConnection(Connection):
    """Its calls share a socket, so one that blocks or subscribes needs a connection of its own."""

    def __init__(self, access: RedisAccess, on_message: OnMessage | None = None) -> None:
        """`on_message` gets a channel and its data."""
        super().__init__(access.needs_replica)
        self._pool = open_pool(redis.asyncio, access)
        self._on_message = on_message
        self._socket: _Socket | None = None
        self._connecting = asyncio.Lock()

    def is_open(self) -> bool:
        return self._socket is not None and self._socket.is_open()

    async def send(self, *commands: Command) -> list[Any]:
        socket = self._socket if self._socket and self._socket.is_open() else await self._connect()
        return await socket.send(commands)

    def reconnect(self) -> None:
        if self._socket and self._socket.is_open():
            self._socket.retire()
            ask_another_sentinel(self._pool)

    @property
    def peer(self) -> Any:
        """The address that the latest socket led to."""
        return self._socket and self._socket.peer

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call_blocking(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.to_thread(function, *args)

    def closed(self) -> asyncio.Future[None]:
        """Is done when the socket of the last call has closed."""
        assert self._socket
        return self._socket.closed

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    async def _connect(self) -> "_Socket":
        try:
            async with asyncio.timeout(TIMEOUT_S), self._connecting:
                if not (self._socket and self._socket.is_open()):
                    connection = self._pool.make_connection()
                    await connection.connect()
                    self._socket = _Socket(connection, self._on_message)
                    self.sockets_opened += 1
                return self._socket
        except NETWORK_ERRORS as error:
            raise StoreUnavailable from error


class _Socket(asyncio.Protocol):
    def __init__(self, connection: Any, on_message: OnMessage | None) -> None:
        """Takes over a connection that has logged in."""
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self._reader = hiredis.Reader(replyError=DefaultParser.parse_error, notEnoughData=...)
        self._awaited: deque[tuple[asyncio.Future[list[Any]], int]] = deque()
        self._replies: list[Any] = []
        self._silent_since = 0.0
        self._is_retired = False
        # Kept here, as the writer and the connection each close the socket when they are collected.
        self._writer, connection._writer = connection._writer, None
        self._transport: asyncio.Transport = self._writer.transport
        self._transport.set_protocol(self)
        self.peer = self._transport.get_extra_info("peername")
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._timer = self._loop.call_later(TIMEOUT_S, self._close_if_silent)

    def is_open(self) -> bool:
        return not (self._is_retired or self._transport.is_closing())

    def send(self, commands: tuple[Command, ...]) -> asyncio.Future[list[Any]]:
        if not self._awaited:
            self._silent_since = self._loop.time()
        replies: asyncio.Future[list[Any]] = self._loop.create_future()
        self._awaited.append((replies, len(commands)))
        self._transport.write(b"".join(map(hiredis.pack_command, commands)))
        return replies

    def close(self) -> None:
        self._transport.abort()

    def retire(self) -> None:
        self._is_retired = True
        if not self._awaited:
            self.close()

    def data_received(self, data: bytes) -> None:
        self._silent_since = self._loop.time()
        self._reader.feed(data)
        while (value := self._reader.gets()) is not ...:
            if self._on_message and isinstance(value, list) and value[0] == b"message":
                self._on_message(value[1], value[2])
                continue
            self._replies.append(value)
            if len(self._replies) == self._awaited[0][1]:
                future, _ = self._awaited.popleft()
                if not future.cancelled():
                    future.set_result(self._replies)
                self._replies = []
        if self._is_retired:
            self.retire()

    def connection_lost(self, cause: Exception | None) -> None:
        self._timer.cancel()
        for future, _ in self._awaited:
            if not future.cancelled():
                error = StoreUnavailable()
                error.__cause__ = cause or ConnectionError("It went away, or didn't answer.")
                future.set_exception(error)
        self.closed.set_result(None)

    def _close_if_silent(self) -> None:
        """A host that has vanished would never close the socket itself. A slow link is let be."""
        left_s = TIMEOUT_S - (self._loop.time() - self._silent_since if self._awaited else 0)
        if left_s > 0:
            self._timer = self._loop.call_later(left_s, self._close_if_silent)
        else:
            self.close()
