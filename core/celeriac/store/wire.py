"""One connection to Redis on an event loop, which carries any number of calls at once.

redis-py opens it. Its streams, locks and timers cost more than a round trip, so they end there.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio.connection import DefaultParser

from celeriac.store.scripts import Command

OnMessage = Callable[[bytes, bytes], None]


class Wire(asyncio.Protocol):
    def __init__(self, connection: Any, timeout_s: float, on_message: OnMessage | None) -> None:
        """Takes over a connection that has logged in. `on_message` gets a channel and its data."""
        self._loop = asyncio.get_running_loop()
        self._timeout_s = timeout_s
        self._on_message = on_message
        self._reader = hiredis.Reader(replyError=DefaultParser.parse_error, notEnoughData=...)
        self._awaited: deque[tuple[asyncio.Future[Any] | None, float]] = deque()
        # Kept here, as the writer and the connection each close the socket when they are collected.
        self._writer, connection._writer = connection._writer, None
        self._transport: asyncio.Transport = self._writer.transport
        self._transport.set_protocol(self)
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._timer = self._loop.call_later(timeout_s, self._close_if_overdue)

    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def ask(self, command: Command, after: Command | None = None) -> asyncio.Future[Any]:
        """`after` goes ahead in the same write, and its reply is dropped."""
        if not self.is_open():
            raise exceptions.ConnectionError("The connection to Redis is closed.")
        packed, reply = hiredis.pack_command(command), self._loop.create_future()
        due_at = self._loop.time() + self._timeout_s
        if after:
            packed = hiredis.pack_command(after) + packed
            self._awaited.append((None, due_at))
        self._awaited.append((reply, due_at))
        self._transport.write(packed)
        return reply

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        while (value := self._reader.gets()) is not ...:
            if self._on_message and isinstance(value, list) and value[0] == b"message":
                self._on_message(value[1], value[2])
            else:
                self._answer(value)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        while self._awaited:
            self._answer(exceptions.ConnectionError(error or "Redis went away, or didn't answer."))
        self.lost.set_result(None)

    def _close_if_overdue(self) -> None:
        """A host that has vanished would never close the wire itself."""
        left_s = self._awaited[0][1] - self._loop.time() if self._awaited else self._timeout_s
        if left_s > 0:
            self._timer = self._loop.call_later(left_s, self._close_if_overdue)
        else:
            self.close()

    def _answer(self, value: Any) -> None:
        reply, _ = self._awaited.popleft()
        if reply is None or reply.cancelled():
            return
        if isinstance(value, Exception):
            reply.set_exception(value)
        else:
            reply.set_result(value)
