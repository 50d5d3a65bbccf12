"""What a role checks of Redis as it starts, and the upgrade of the data that it finds there."""

import logging

from redis import exceptions

from celeriac._logs import Outage
from celeriac._queue.connection import Connection
from celeriac.errors import ConfigError, StoreUnavailable

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_MIN_REDIS_VERSION = 7


async def await_redis(redis: Connection) -> None:
    """Wait for Redis to answer, as a role may start before it does, and log its weaknesses."""
    outage = Outage(log, "Redis")
    while True:
        try:
            warnings = await prepare(redis)
        except StoreUnavailable as error:
            outage.begin(error)
            await redis.sleep(0.2)
        else:
            outage.end()
            for warning in warnings:
                log.warning("%s", warning)
            return


async def prepare(redis: Connection) -> list[str]:
    """Refuse a Redis that can't hold our data. Gives warnings about one that may lose it."""
    warnings = await examine(redis)
    await _upgrade(redis)
    return warnings


async def examine(redis: Connection) -> list[str]:
    """As `prepare`, but it changes nothing."""
    try:
        lines = (await redis.command("INFO")).decode(errors="replace").splitlines()
    except StoreUnavailable as error:
        if isinstance(cause := error.__cause__, exceptions.AuthenticationError):
            raise ConfigError(f"Redis refused the password in the URL: {cause}") from None
        raise
    except exceptions.ResponseError as error:
        raise ConfigError(
            "Redis must allow INFO and have the URL's database, which rules out Cluster mode. "
            f"It said: {error}"
        ) from None
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    if problem := _problem(info):
        raise ConfigError(problem)
    # Hosted servers often hide CONFIG, and then this is an error.
    (fsync,) = await redis.send(("CONFIG", "GET", "appendfsync"))
    return _warnings(info, is_everysec=fsync == [b"appendfsync", b"everysec"])


async def _upgrade(redis: Connection) -> None:
    stored, has_more = await redis.script("upgrade")
    if stored > FORMAT_VERSION:
        raise ConfigError(
            f"Redis holds data in format {stored}, and this Celeriac reads format "
            f"{FORMAT_VERSION}. Upgrade Celeriac."
        )
    if has_more:
        log.info("Upgrading the jobs in Redis to format %d.", FORMAT_VERSION)
    while has_more:
        _, has_more = await redis.script("upgrade")


def _problem(info: dict[str, str]) -> str | None:
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        return "That address is a Sentinel. Write sentinel:// and set CELERIAC_SENTINEL_MASTER."
    if info.get("cluster_enabled") == "1":
        return (
            "Redis is in Cluster mode, where a script can't reach all of a job's keys. "
            "Use one primary, with Sentinel for failover."
        )
    return version_problem(info["redis_version"])


def version_problem(version: str) -> str | None:
    if int(version.split(".")[0]) < _MIN_REDIS_VERSION:
        return (
            f"Redis {version} is too old: Celeriac needs {_MIN_REDIS_VERSION} or "
            "later, or Valkey. Install one from packages.redis.io or conda-forge."
        )
    return None


def _warnings(info: dict[str, str], is_everysec: bool) -> list[str]:
    warnings = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(
            f"Redis's eviction policy is {policy}, so it may delete accepted jobs. "
            "Set maxmemory-policy to noeviction."
        )
    if all(info.get(size, "0") == "0" for size in ("maxmemory", "total_system_memory")):
        warnings.append(
            "Redis doesn't say how much memory it has, so only queue.max_jobs and "
            "queue.max_bytes keep it from filling. Set maxmemory, or set those to fit."
        )
    if info.get("aof_enabled") != "1":
        warnings.append(
            "Redis has no persistence (its append-only file is off), so restarting it loses "
            "accepted jobs. Set appendonly to yes."
        )
    elif is_everysec:
        warnings.append(
            "With appendfsync everysec, Redis can acknowledge a job before writing it. "
            "Set appendfsync to always, or to no."
        )
    return warnings
