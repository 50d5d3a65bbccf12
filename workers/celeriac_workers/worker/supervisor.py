"""The thread that runs a worker's crew and speaks for it to Redis."""

import logging
import math
import os
import select
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any

from celeriac.errors import ConfigError, StoreUnavailable
from celeriac.jobs import JobError, Record
from celeriac.logs import Outage
from celeriac.settings import Settings
from celeriac.store import leases, registry
from celeriac.store.connection import Store
from celeriac.store.upkeep import Upkeep
from celeriac_workers import events
from celeriac_workers.heartbeat import Heartbeat
from celeriac_workers.worker.catalog import Catalog, read_catalog
from celeriac_workers.worker.crew import Crew
from celeriac_workers.worker.process import ReplicaProcess

log = logging.getLogger(__name__)

_TICK_S = 0.05
_RELOAD_EVERY_S = 1.0
_MAX_UNSENT_EVENTS = 10_000
# The models that a run waits for may be stopping too. A run that is handed back keeps its steps.
_PIPELINE_DRAIN_S = 2.0


class Supervisor(threading.Thread):
    """Other threads only set its wishes (`reload`, `resize`, `restart`, `stop`) and read counts."""

    def __init__(self, settings: Settings, hostname: str) -> None:
        super().__init__(name="supervisor", daemon=True)
        self.catalog = read_catalog(settings)
        self.crew = Crew(settings)
        self.finished: Counter[str] = Counter()
        self.events: deque[events.Event] = deque(maxlen=_MAX_UNSENT_EVENTS)
        self._settings = settings
        self._hostname = hostname
        self._heartbeat = Heartbeat(settings.heartbeat_file)
        self._store = Store(settings.redis)
        self._upkeep = Upkeep(self._store)
        self._outage = Outage(log, "Redis")

        self._extra_replicas = self._restarts = 0
        self._wants_reload = False
        self._stop_by: float | None = None
        self._stop_pipelines_by = math.inf
        self._planned: object = None
        self._last_seen = self.catalog
        self._next_look = self._next_renewal = self._next_tick = 0.0

        # What Redis has yet to be told.
        self._exits: deque[tuple[str, JobError | None, str | None]] = deque()
        self._must_register = self._must_announce = True
        self._removed: set[str] = set()
        self._signatures: dict[str, Any] = {}

    def reload(self) -> None:
        self._wants_reload = True

    def resize(self, change: int) -> None:
        fewest = 1 - max((seat.index + 1 for seat in self.crew.seats), default=1)
        self._extra_replicas += max(change, fewest)

    def restart(self) -> None:
        self._restarts += 1
        self.reload()

    def stop(self, within_s: float) -> None:
        """Let replicas finish what they hold. What is left after `within_s` is handed back."""
        self._stop_by = min(self._stop_by or math.inf, time.monotonic() + within_s)
        self._stop_pipelines_by = min(self._stop_pipelines_by, time.monotonic() + _PIPELINE_DRAIN_S)

    def active(self) -> list[tuple[Record, int]]:
        """The jobs that this worker's replicas hold, with their processes' ids."""
        pids = {replica.id: replica.pid for replica in list(self.crew.replicas)}
        with suppress(StoreUnavailable):
            return [
                (job, pids[job.replica or ""]) for job in self._store.run(leases.held(list(pids)))
            ]
        return []

    def run(self) -> None:
        try:
            while self._stop_by is None or self.crew.replicas:
                self._follow_wishes()
                self._must_announce |= self.crew.reconcile()
                self._hear_replicas()
                self._tell_redis()
                self._heartbeat.beat(self.crew.is_ready)
        except BaseException:
            # Without this thread the worker would look healthy and serve nothing.
            log.exception("The worker's supervisor failed.")
            os._exit(1)

    def _follow_wishes(self) -> None:
        now = time.monotonic()
        if self._stop_by is not None:
            self.crew.plan(Catalog())
            for replica in self.crew.replicas:
                entry = self.catalog.entries.get(replica.seat.group)
                is_pipeline = entry is not None and entry.manifest.runtime == "pipeline"
                is_late = now >= self._stop_by or (is_pipeline and now >= self._stop_pipelines_by)
                if is_late or replica.loading:
                    replica.dismiss()
            return
        if self._wants_reload or (self._settings.reload and now >= self._next_look):
            self._read_repository()
            self._next_look = now + _RELOAD_EVERY_S
        wish = (self.catalog, self._extra_replicas, self._restarts)
        if wish != self._planned:
            self.crew.plan(*wish)
            self._planned = wish

    def _read_repository(self) -> None:
        is_asked, self._wants_reload = self._wants_reload, False
        try:
            seen = read_catalog(self._settings, self._last_seen if not is_asked else self.catalog)
        except (ConfigError, OSError) as error:
            log.log(
                logging.ERROR if is_asked else logging.DEBUG,
                "The models stay as they are: %s",
                error,
            )
            return
        # A folder that is still being copied looks different each time.
        is_settled, self._last_seen = seen == self._last_seen, seen
        if (is_asked or is_settled) and seen.assigned != self.catalog.assigned:
            self._removed = (self._removed | self.catalog.entries.keys()) - seen.entries.keys()
            self.catalog, self._must_register = seen, True
            log.info("The repository changed. Serving: %s.", ", ".join(seen.entries) or "nothing")

    def _hear_replicas(self) -> None:
        poll = select.poll()
        for replica in self.crew.replicas:
            poll.register(replica.link.socket, select.POLLIN)
        poll.poll(max(0.0, self._next_tick - time.monotonic()) * 1000)
        for replica in list(self.crew.replicas):
            has_exited = replica.has_exited()
            while self._hear(replica) and has_exited:
                pass
            if has_exited:
                blame = self.crew.remove(replica)
                self._exits.append((replica.id, blame, replica.watchdog.culprit()))

    def _hear(self, replica: ReplicaProcess) -> bool:
        before = _outline(replica)
        reports = replica.read()
        for report in reports:
            self.finished.update(report.finished)
            self.events.extend(report.events)
            self._signatures |= report.signatures
            self._must_register |= bool(report.signatures)
            if report.models:
                self._next_renewal = 0
        self._must_announce |= bool(reports) and _outline(replica) != before
        return bool(reports)

    def _tell_redis(self) -> None:
        now = time.monotonic()
        try:
            self._release_exited()
            if self._must_register:
                specs = [
                    entry.spec(self._settings.result_ttl_s)
                    for entry in self.catalog.entries.values()
                ]
                self._store.run(registry.register(specs, self._removed, self._signatures))
                self._must_register, self._removed = False, set()
            if self._must_announce or now >= self._next_renewal:
                infos = [replica.info(self._hostname) for replica in self.crew.replicas]
                self._must_register = not self._store.run(leases.renew(infos, self._must_announce))
                self._must_announce, self._next_renewal = False, now + leases.RENEW_EVERY_S
            if now >= self._next_tick:
                has_more = self._upkeep.tick(list(self.catalog.entries))
                self._next_tick = (
                    now if has_more else now + _TICK_S * (1 + len(self.catalog.entries) / 50)
                )
            self._outage.end()
        except StoreUnavailable as error:
            self._outage.begin(error)
            self._next_tick = time.monotonic() + 2 * _TICK_S

    def _release_exited(self) -> None:
        while self._exits:
            for record in self._store.run(leases.release(*self._exits[0])):
                log.error("Job %s kept ending its process.", record.id, extra={"job": record.id})
                self.events.extend(
                    [*events.begun(record), events.ended(record, "failed", record.error)]
                )
            self._exits.popleft()


def _outline(replica: ReplicaProcess) -> list[tuple[str, bool]]:
    """What gateways should hear of at once. Changes of cost can wait for their next survey."""
    return [(info.state, info.cost is None) for info in replica.models.values()]
