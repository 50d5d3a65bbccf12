"""Connections to Redis, for threads and for event loops."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import hiredis
import redis
import redis.asyncio
from redis import exceptions

from celeriac.errors import ConfigError, StoreUnavailable
from celeriac.logs import Outage
from celeriac.store import keys
from celeriac.store.scripts import Call, Command, lacks_library, load_library
from celeriac.store.wire import OnMessage, Wire

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1
_MIN_REDIS_VERSION = 7
_TIMEOUT_S = 5
_OPTIONS: dict[str, Any] = {"protocol": 2, "socket_connect_timeout": 2}


@contextmanager
def reaching_redis() -> Iterator[None]:
    """Turn every way in which Redis can be out of service into `StoreUnavailable`."""
    try:
        yield
    except (
        exceptions.ConnectionError,
        exceptions.ReadOnlyError,
        exceptions.TimeoutError,
        TimeoutError,
    ) as error:
        raise StoreUnavailable from error
    except exceptions.ResponseError as error:
        if str(error).startswith(("MISCONF", "BUSY", "NOREPLICAS", "MASTERDOWN")):
            raise StoreUnavailable from error
        raise


class Store:
    """Runs calls once: a repeat after a lost reply could admit or claim twice."""

    def __init__(self, url: str) -> None:
        self.redis: Any = redis.Redis.from_url(url, socket_timeout=_TIMEOUT_S, **_OPTIONS)

    def run(self, call: Call[T]) -> T:
        try:
            reply = self.command(*call.by_function())
        except exceptions.ResponseError as error:
            if not lacks_library(error):
                raise
            with suppress(exceptions.OutOfMemoryError):
                self.command(*load_library())
            reply = self.command(*call.by_source())
        return call.decode(reply)

    def command(self, *words: str | bytes | float) -> Any:
        with reaching_redis():
            return self.redis.execute_command(*words)

    def inspect(self) -> list[str]:
        """Refuse a Redis that can't hold our data. Gives warnings about one that may lose it."""
        with reaching_redis():
            try:
                info = self.redis.info()
            except exceptions.AuthenticationError as error:
                raise ConfigError(f"Redis refused the password in the URL: {error}") from None
            if int(str(info["redis_version"]).split(".")[0]) < _MIN_REDIS_VERSION:
                raise ConfigError(
                    f"Redis {info['redis_version']} is too old: "
                    f"Celeriac needs {_MIN_REDIS_VERSION} or later, or Valkey."
                )
            self._check_format()
            fsync = None
            with suppress(exceptions.ResponseError):  # Hosted servers often hide CONFIG.
                fsync = self.redis.config_get("appendfsync").get("appendfsync")
        return _warnings(info, fsync)

    def _check_format(self) -> None:
        stored = self.redis.get(keys.FORMAT)
        if stored is None:
            self.redis.set(keys.FORMAT, FORMAT_VERSION, nx=True)
        elif int(stored) != FORMAT_VERSION:
            raise ConfigError(
                f"Redis holds data in format {int(stored)}, and this Celeriac reads format "
                f"{FORMAT_VERSION}. Upgrade Celeriac."
            )


class SoleStore(Store):
    """`Store` for one thread, on one connection: the client's pool costs as much as a call."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._connection = self.redis.connection_pool.make_connection()

    def run_after(self, blocking: Command, call: Call[T]) -> tuple[Any, T]:
        """Have Redis make the call as soon as the blocking command ends, with no trip between."""
        with reaching_redis():
            self._send(blocking, call.by_function())
            try:
                return self._connection.read_response(), call.decode(
                    self._connection.read_response()
                )
            except exceptions.ResponseError as error:
                self._connection.disconnect()  # The second reply may be unread.
                raise StoreUnavailable from error

    def command(self, *words: str | bytes | float) -> Any:
        with reaching_redis():
            self._send(words)
            return self._connection.read_response()

    def _send(self, *commands: Command) -> None:
        self._connection.send_packed_command([b"".join(map(hiredis.pack_command, commands))])


class AsyncStore:
    """`Store` for an event loop. Its calls share a connection, so one that blocks needs its own."""

    def __init__(self, url: str) -> None:
        self._pool: Any = redis.asyncio.ConnectionPool.from_url(url, **_OPTIONS)
        self._wire: Wire | None = None
        self._connecting = asyncio.Lock()

    async def run(self, call: Call[T], after: Command | None = None) -> T:
        """Redis makes the call as soon as the blocking command `after` ends."""
        try:
            reply = await self.command(*call.by_function(), after=after)
        except exceptions.ResponseError as error:
            if not lacks_library(error):
                raise
            with suppress(exceptions.OutOfMemoryError):
                await self.command(*load_library())
            reply = await self.command(*call.by_source())
        return call.decode(reply)

    async def command(self, *words: str | bytes | float, after: Command | None = None) -> Any:
        with reaching_redis():
            wire = self._wire if self._wire and self._wire.is_open() else await self._reconnect()
            return await wire.ask(words, after)

    async def new_wire(self, on_message: OnMessage | None = None) -> Wire:
        connection = self._pool.make_connection()
        async with asyncio.timeout(_TIMEOUT_S):
            await connection.connect()
        return Wire(connection, _TIMEOUT_S, on_message)

    def close(self) -> None:
        if self._wire:
            self._wire.close()

    async def _reconnect(self) -> Wire:
        async with asyncio.timeout(_TIMEOUT_S), self._connecting:
            if not (self._wire and self._wire.is_open()):
                self._wire = await self.new_wire()
            return self._wire


def await_redis(store: Store) -> None:
    """Wait for Redis to answer, as a role may start before it does, and log its weaknesses."""
    outage = Outage(log, "Redis")
    while True:
        try:
            warnings = store.inspect()
        except StoreUnavailable as error:
            outage.begin(error)
            time.sleep(0.2)
        else:
            outage.end()
            for warning in warnings:
                log.warning("%s", warning)
            return


def _warnings(info: dict[str, Any], fsync: str | None) -> list[str]:
    warnings = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(
            f"Redis's eviction policy is {policy}, so it may delete accepted jobs. "
            "Set maxmemory-policy to noeviction."
        )
    if not info.get("aof_enabled"):
        warnings.append(
            "Redis has no persistence (its append-only file is off), so restarting it loses "
            "accepted jobs. Set appendonly to yes."
        )
    elif fsync == "everysec":
        warnings.append(
            "With appendfsync everysec, Redis can acknowledge a job before writing it. "
            "Set appendfsync to always, or to no."
        )
    return warnings
