"""A worker's thread for Redis: it renews leases, registers models and does upkeep.

It does nothing else, so that no slow call on this machine, as to nvidia-smi, can cost a lease.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from celeriac._cluster import ModelSpec, ReplicaInfo
from celeriac._jobs import Record
from celeriac._logs import Outage
from celeriac._queue import leases, registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.upkeep import Upkeep
from celeriac._redis_access import RedisAccess
from celeriac.errors import StoreUnavailable

log = logging.getLogger(__name__)

_TICK_S = 0.05


class Renewer(threading.Thread):
    def __init__(
        self,
        access: RedisAccess,
        replicas: Callable[[], list[ReplicaInfo]],
        on_failed: Callable[[Record], None],
    ) -> None:
        super().__init__(name="renewer", daemon=True)
        self._redis = BlockingConnection(access)
        self._upkeep = Upkeep(self._redis)
        self._replicas = replicas
        self._on_failed = on_failed
        self.outage = Outage(log, "Redis")
        self._has_news = threading.Event()
        self._is_stopping = False
        self._next_renewal = self._next_tick = 0.0
        self._specs: list[ModelSpec] = []
        self._signatures: dict[str, Any] = {}
        # What Redis has yet to be told. Only this thread takes from them.
        self._exits: deque[leases.Exit] = deque()
        self._registrations: deque[set[str]] = deque()
        """Each registers all the models again, and removes those that it names."""
        self._renewals: deque[bool] = deque()
        """Each says whether to announce the renewal to gateways."""

    def register(self, specs: list[ModelSpec]) -> None:
        removed = {spec.name for spec in self._specs} - {spec.name for spec in specs}
        self._specs = specs
        self._tell(self._registrations, removed)

    def add_signatures(self, signatures: dict[str, Any]) -> None:
        self._signatures = self._signatures | signatures
        self._tell(self._registrations, set())

    def renew_now(self, announce: bool) -> None:
        """With `announce`, gateways read the replicas again at once."""
        self._tell(self._renewals, announce)

    def release(self, exit: leases.Exit) -> None:
        self._tell(self._exits, exit)

    def stop(self) -> None:
        """Makes one more attempt to tell Redis what is left."""
        self._is_stopping = True
        self._has_news.set()
        self.join()

    def run(self) -> None:
        is_last = False
        while not is_last:
            self._has_news.wait(self._next_tick - time.monotonic())
            self._has_news.clear()
            is_last = self._is_stopping
            try:
                self._redis.run(self._tell_redis())
                self.outage.end()
            except StoreUnavailable as error:
                self.outage.begin(error)
                self._next_tick = time.monotonic() + 2 * _TICK_S
            except BaseException:
                # Without this thread the worker would look healthy and serve nothing.
                log.exception("The worker can't renew its leases.")
                os._exit(1)

    def _tell(self, news: deque[Any], item: Any) -> None:
        news.append(item)
        self._has_news.set()

    async def _tell_redis(self) -> None:
        redis, now = self._redis, time.monotonic()
        while self._exits:
            for record in await leases.release(redis, self._exits[0]):
                self._on_failed(record)
            self._exits.popleft()
        while self._registrations:
            removed = self._registrations[0] - {spec.name for spec in self._specs}
            await registry.register(redis, self._specs, removed, self._signatures)
            self._registrations.popleft()
        if self._renewals or now >= self._next_renewal:
            announcements = [self._renewals.popleft() for _ in range(len(self._renewals))]
            if not await leases.renew(redis, self._replicas(), any(announcements)):
                self._tell(self._registrations, set())
            self._next_renewal = now + leases.RENEW_EVERY_S
        if now >= self._next_tick:
            has_more = await self._upkeep.tick([spec.name for spec in self._specs])
            self._next_tick = now if has_more else now + _TICK_S * (1 + len(self._specs) / 50)
