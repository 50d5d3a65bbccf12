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

from celeriac._queue import keys, scripts
from celeriac._redis_access import RedisAccess
from celeriac.errors import ConfigError, StoreUnavailable

T = TypeVar("T")

Command = tuple[Any, ...]

TIMEOUT_S = 5
PART_BYTES = 2**20
"""Larger values travel in parts, so that no call holds Redis or a slow link for long."""
NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.TimeoutError, TimeoutError)
REPLICA_WAIT_MS = 2000
NO_REPLICA = "has no replica in reach, and takes no job without one"

_CONNECT_TIMEOUT_S = 2
_SENTINEL_TIMEOUT_S = 1
# Other calls wait behind a WAIT on the same socket, so it is kept short once one has failed.
_REPLICA_RECHECK_MS = 100
_NOT_PRIMARY = "is no longer the primary, and a failover may be under way"
_REFUSALS = {
    "MISCONF": "can't write to its disk, which may be full",
    "BUSY": "is busy with a long script",
    "NOREPLICAS": NO_REPLICA,
    "MASTERDOWN": _NOT_PRIMARY,
    "UNBLOCKED": _NOT_PRIMARY,
    "WAIT cannot be used with replica": _NOT_PRIMARY,
}
_pack = msgspec.msgpack.Encoder().encode


class Connection(ABC):
    """Sends each call once: a repeat after a lost reply could queue or claim twice."""

    def __init__(self, needs_replica: bool = False) -> None:
        self.needs_replica = needs_replica
        self.lacks_replica = False
        """Whether the last wait for a replica failed."""
        self.sockets_opened = 0
        """A new socket may lead to a new primary, which lacks the old one's last writes."""
        self._clock_offset_s = time.time() - time.monotonic()

    @property
    def next_socket(self) -> int:
        """The number of the socket that the next call will use."""
        return self.sockets_opened + (not self.is_open())

    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    async def send(self, *commands: Command) -> list[Any]:
        """Send commands in one write. Gives their replies, in which an error is an exception."""

    @abstractmethod
    def reconnect(self) -> None:
        """Have the next call open a new socket. Calls that are under way get their replies."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def call_blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that waits for other I/O, without holding up an event loop."""

    def now(self) -> float:
        """The time on Redis's clock, which is the one that all processes share."""
        return time.monotonic() + self._clock_offset_s

    async def command(self, *words: str | bytes | float) -> Any:
        return self._checked((await self.send(words))[0])

    async def check_storage(self) -> None:
        """Raises StoreUnavailable unless what Redis has been told so far is safe."""
        # Redis acknowledges the write that finds its disk full. From then on it refuses PING.
        await (self.check_replica() if self.needs_replica else self.command("PING"))

    async def await_stored(self, socket: int) -> None:
        """Call it after a write, before anyone is told that the write is safe.

        `socket` is `next_socket` from before the write, since a later one may lead elsewhere.
        """
        await self.check_storage()
        if socket != self.sockets_opened:
            raise StoreUnavailable from ConnectionError("The connection was lost.")

    async def await_replica(self, socket: int) -> None:
        """Call it after a read, before showing or acting on what a failover could undo."""
        if self.needs_replica:
            await self.await_stored(socket)

    async def check_replica(self) -> None:
        """Wait until a replica has all that the primary has now."""
        wait_ms = _REPLICA_RECHECK_MS if self.lacks_replica else REPLICA_WAIT_MS
        # WAIT covers only this client's writes, so it follows one that comes after all others'.
        replies = await self.send(("PUBLISH", keys.BARRIER, ""), ("WAIT", 1, wait_ms))
        _, replicas = map(self._checked, replies)
        self.lacks_replica = not replicas
        if self.lacks_replica:
            self.reconnect()  # Its replica may be the primary by now.
            raise StoreUnavailable(problem=NO_REPLICA)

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
        (seconds, microseconds), value = self._checked(reply)
        # Redis read its clock between the sending and now, which bounds the offset both ways.
        now = int(seconds) + int(microseconds) / 1e6
        self._clock_offset_s = min(max(self._clock_offset_s, now - time.monotonic()), now - sent_at)
        return self._checked(before[0]) if before else None, value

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
            if not self._checked(exists):
                return None
            parts.append(self._checked(part))
        return b"".join(parts)

    def _checked(self, reply: Any) -> Any:
        if not isinstance(reply, Exception):
            return reply
        error = refusal(reply)
        if isinstance(error, StoreUnavailable):
            self.reconnect()  # The same address, or the Sentinels, may now lead to another server.
        raise error


def open_pool(library: Any, access: RedisAccess) -> Any:
    """`library` is `redis` or `redis.asyncio`."""
    options = {
        "protocol": 2,
        "socket_connect_timeout": _CONNECT_TIMEOUT_S,
        "socket_timeout": TIMEOUT_S,
    }
    if not access.sentinels:
        return library.ConnectionPool.from_url(access.url, **options)
    sentinels = library.Sentinel(access.sentinels, sentinel_kwargs=sentinel_options(access))
    return library.SentinelConnectionPool(
        access.sentinel_master, sentinels, **access.login, **options
    )


def ask_another_sentinel(pool: Any) -> None:
    """One that is cut off from the others goes on naming the old primary."""
    if manager := getattr(pool, "sentinel_manager", None):
        manager.sentinels.append(manager.sentinels.pop(0))


def sentinel_options(access: RedisAccess) -> dict[str, Any]:
    return {
        "password": access.sentinel_password,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_S,
        "socket_timeout": _SENTINEL_TIMEOUT_S,
    }


def refusal(reply: Exception) -> Exception:
    """What to raise for one of Redis's errors."""
    problems = [problem for start, problem in _REFUSALS.items() if str(reply).startswith(start)]
    error: Exception
    if problems:
        error = StoreUnavailable(problem=problems[0])
    elif isinstance(reply, exceptions.ReadOnlyError | exceptions.MasterDownError):
        error = StoreUnavailable(problem=_NOT_PRIMARY)
    elif isinstance(reply, NETWORK_ERRORS):
        error = StoreUnavailable()
    elif isinstance(reply, exceptions.NoPermissionError) or "can't run this command" in str(reply):
        error = ConfigError(
            "Redis's ACL denies Celeriac something. Give its user `~* &* +@all -@dangerous +info`. "
            f"Redis said: {reply}"
        )
    else:
        return reply
    error.__cause__ = reply
    return error
