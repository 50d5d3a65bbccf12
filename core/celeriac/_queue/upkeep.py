"""Periodic duties, such as ending leases and expiring jobs. Any worker or keeper does them."""

import time
from collections.abc import Sequence

from celeriac._jobs import JobError
from celeriac._queue import leases, lookup, metrics, registry
from celeriac._queue.connection import Connection
from celeriac._queue.settlements import ABANDONED, Outcome

_SWEEP_EVERY_S = 1.0
# After a stall of Redis, live workers get this long to renew their leases.
_GRACE_S = 4 * leases.RENEW_EVERY_S
_PURGED = Outcome("canceled", JobError("canceled", "The queue was purged."))


class Upkeep:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._next_sweep = 0.0

    async def tick(self, watched: Sequence[str] = ()) -> bool:
        """Do a bounded share of what is due, and say whether more may be.

        `watched` are the models whose idle replicas should be woken for stock clients' messages.
        """
        redis = self._redis
        lost, overdue, unserved = map(
            _names, await redis.script("tick", grace_s=_GRACE_S, watched=watched)
        )
        for replica in lost:
            await leases.release(redis, leases.Exit(replica, "lost"))
        # Those that are not past a deadline are steps whose run has ended.
        await lookup.interrupt_ids(redis, overdue, ABANDONED)
        for job in await lookup.read(redis, list(map(lookup.Query, unserved))):
            if job:
                await lookup.interrupt(redis, [job], _removal(job.record.model))
        if time.monotonic() >= self._next_sweep:
            if await self.sweep():
                return True
            self._next_sweep = time.monotonic() + _SWEEP_EVERY_S
        return len(overdue) == lookup.CHUNK

    async def sweep(self) -> bool:
        redis = self._redis
        has_more, purged, removed = await redis.script("sweep")
        await lookup.interrupt_ids(redis, _names(purged), _PURGED)
        if removed:
            cluster = await registry.read_cluster(redis)
            # One that a worker still serves is about to be registered again.
            for model in _names(removed):
                if not (cluster.replicas(model) or model in cluster.specs):
                    has_more |= (await lookup.interrupt_backlog(redis, model, _removal(model)))[1]
        await metrics.add_samples(redis)
        return bool(has_more or purged)


def _removal(model: str) -> Outcome:
    return Outcome("failed", JobError("unknown_model", f"The model {model} was removed."))


def _names(names: list[bytes]) -> list[str]:
    return [name.decode() for name in names]
