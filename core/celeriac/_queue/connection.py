"""What the queue needs of a connection to Redis.

The queue's code is written once, as coroutines. An `AsyncConnection` runs them on an event loop,
and a `BlockingConnection` in a plain thread.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from redis import exceptions

from celeriac._queue import scripts
from celeriac.errors import StoreUnavailable

T = TypeVar("T")

Command = tuple[Any, ...]

TIMEOUT_S = 5
OPTIONS: dict[str, Any] = {"protocol": 2, "socket_connect_timeout": 2}
PART_BYTES = 2**20
"""Larger values travel in parts, so that no call holds Redis or a slow link for long."""
NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.TimeoutError, TimeoutError)

_OUT_OF_SERVICE = ("MISCONF", "BUSY", "NOREPLICAS", "MASTERDOWN")
_pack = msgspec.msgpack.Encoder().encode


class Connection(ABC):
    """Sends each call once: a repeat after a lost reply could queue or claim twice."""

    def __init__(self) -> None:
        self._clock_offset_s = time.time() - time.monotonic()

    @abstractmethod
    async def send(self, *commands: Command) -> list[Any]:
        """Send commands in one write. Gives their replies, in which an error is an exception."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def call_blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that waits for other I/O, without holding up an event loop."""

    def now(self) -> float:
        """The time on Redis's clock, which is the one that all processes share."""
        return time.monotonic() + self._clock_offset_s

    async def command(self, *words: str | bytes | float) -> Any:
        return _checked((await self.send(words))[0])

    async def script(self, name: str, /, *blobs: bytes, **args: Any) -> Any:
        """Run `lua/<name>.lua`, which sees the keyword arguments as the table `args`."""
        return (await self.script_after((), name, *blobs, **args))[1]

    async def script_after(
        self, blocking: Command, name: str, /, *blobs: bytes, **args: Any
    ) -> tuple[Any, Any]:
        """Have Redis run a script as soon as a blocking command ends. Gives both replies."""
        given = {name: value for name, value in args.items() if value is not None}
        words, sent_at = (0, _pack(given), *blobs), time.monotonic()
        call = ("FCALL", f"{scripts.LIBRARY}_{name}", *words)
        *before, reply = await (self.send(blocking, call) if blocking else self.send(call))
        if isinstance(reply, Exception) and str(reply).startswith("Function not found"):
            load = ("FUNCTION", "LOAD", "REPLACE", scripts.library_source())
            _, reply = await self.send(load, ("EVAL", scripts.script_source(name), *words))
        (seconds, microseconds), value = _checked(reply)
        # Redis read its clock between the sending and now, which bounds the offset both ways.
        now = int(seconds) + int(microseconds) / 1e6
        self._clock_offset_s = min(max(self._clock_offset_s, now - time.monotonic()), now - sent_at)
        return _checked(before[0]) if before else None, value

    async def upload(self, data: bytes, is_input: bool) -> str | None:
        """Store a large value for a script to pick up. Gives its name, or None if Redis is full."""
        name = secrets.token_hex(8)
        for start in range(0, len(data), PART_BYTES):
            part = data[start : start + PART_BYTES]
            length = await self.script(
                "upload",
                part,
                name=name,
                is_first=not start,
                input_bytes=len(data) if is_input else None,
            )
            if length is None:
                return None
            if length != start + len(part):
                raise StoreUnavailable  # It has lost the earlier parts.
        return name

    async def download(self, key: str | bytes) -> bytes | None:
        """GET, in parts."""
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == PART_BYTES:
            start = len(parts) * PART_BYTES
            part, exists = await self.send(
                ("GETRANGE", key, start, start + PART_BYTES - 1), ("EXISTS", key)
            )
            if not _checked(exists):
                return None
            parts.append(_checked(part))
        return b"".join(parts)


def _checked(reply: Any) -> Any:
    if not isinstance(reply, Exception):
        return reply
    is_refusing = isinstance(reply, (*NETWORK_ERRORS, exceptions.ReadOnlyError))
    if is_refusing or str(reply).startswith(_OUT_OF_SERVICE):
        raise StoreUnavailable from reply
    raise reply
