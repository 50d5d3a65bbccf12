"""Connections to Redis, for threads and for event loops."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import redis
import redis.asyncio
from redis import exceptions

from celeriac.errors import ConfigError, StoreUnavailable
from celeriac.logs import Outage
from celeriac.store import keys
from celeriac.store.scripts import Call

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1
_MIN_REDIS_VERSION = 7
_MAX_ASYNC_CONNECTIONS = 3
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
        with reaching_redis():
            try:
                reply = self.redis.execute_command("EVALSHA", call.script.sha, 0, call.args)
            except exceptions.NoScriptError:
                reply = self.redis.execute_command("EVAL", call.script.source, 0, call.args)
        return call.decode(reply)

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


class AsyncStore:
    """`Store` for an event loop, on a fixed number of connections.

    It uses them directly, as the client's locks, timers and tasks cost more than a round trip.
    """

    def __init__(self, url: str) -> None:
        self._subscriber: Any = redis.asyncio.from_url(url, socket_timeout=_TIMEOUT_S, **_OPTIONS)
        self._pool: Any = redis.asyncio.ConnectionPool.from_url(
            url, socket_timeout=None, **_OPTIONS
        )
        self._connections = [self._pool.make_connection() for _ in range(_MAX_ASYNC_CONNECTIONS)]
        self._idle: asyncio.LifoQueue[Any] = asyncio.LifoQueue()
        for connection in self._connections:
            self._idle.put_nowait(connection)

    async def run(self, call: Call[T]) -> T:
        try:
            reply = await self.command("EVALSHA", call.script.sha, 0, call.args)
        except exceptions.NoScriptError:
            reply = await self.command("EVAL", call.script.source, 0, call.args)
        return call.decode(reply)

    async def command(self, *words: str | bytes | float) -> Any:
        with reaching_redis():
            async with asyncio.timeout(_TIMEOUT_S):
                connection = await self._idle.get()
                try:
                    await self._pool.ensure_connection(connection)
                    # A call that is cut short closes the connection, so no reply goes astray.
                    await connection.send_command(*words)
                    return await connection.read_response()
                finally:
                    self._idle.put_nowait(connection)

    def subscription(self) -> Any:
        return self._subscriber.pubsub()

    async def close(self) -> None:
        await self._subscriber.aclose()
        for connection in self._connections:
            await connection.disconnect(nowait=True)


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
