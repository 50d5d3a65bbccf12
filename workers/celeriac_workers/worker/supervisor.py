"""The thread that starts, watches and stops a worker's replicas."""

import logging
import math
import os
import select
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Literal

from celeriac._jobs import Record
from celeriac._queue import lookup
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.leases import Exit
from celeriac._settings import Settings
from celeriac.errors import ConfigError, StoreUnavailable
from celeriac_workers import events
from celeriac_workers.doctor.at_start import log_findings
from celeriac_workers.heartbeat import Heartbeat
from celeriac_workers.worker.catalog import Catalog, read_catalog
from celeriac_workers.worker.process import ReplicaProcess
from celeriac_workers.worker.renewer import Renewer
from celeriac_workers.worker.replica_set import ReplicaSet
from celeriac_workers.worker.scaling import Counts

log = logging.getLogger(__name__)

_TICK_S = 0.05
_RELOAD_EVERY_S = 1.0
_MAX_UNSENT_EVENTS = 10_000
# The models that a run waits for may be stopping too. A run that is handed back keeps its steps.
_PIPELINE_DRAIN_S = 2.0
# A longer turn of the loop means that the worker was frozen, and its replicas' calls with it.
_FROZEN_S = 2.0


class Supervisor(threading.Thread):
    """Other threads only make requests (`reload`, `resize`, `restart`, `stop`) and read counts."""

    def __init__(self, settings: Settings, hostname: str) -> None:
        super().__init__(name="supervisor", daemon=True)
        self.catalog = read_catalog(settings)
        self.replica_set = ReplicaSet(settings)
        self.finished: Counter[str] = Counter()
        self.events: deque[events.Event] = deque(maxlen=_MAX_UNSENT_EVENTS)
        self._settings = settings
        self._heartbeat = Heartbeat(settings.heartbeat_file)
        self._redis = BlockingConnection(settings.redis)
        self._renewer = Renewer(
            settings.redis,
            lambda: [replica.info(hostname) for replica in list(self.replica_set.replicas)],
            self._note_failure,
        )

        self._chosen_counts: Counts = {}
        self._restarts = 0
        self._wants_reload = False
        self._stop_by: float | None = None
        self._stop_pipelines_by = math.inf
        self._planned: object = None
        self._last_seen = self.catalog
        self._next_look = self._thawed_at = 0.0
        self._heard_at = time.monotonic()

    def reload(self) -> None:
        self._wants_reload = True

    def replica_counts(self) -> Counts:
        """How many replicas each model has, or is about to have."""
        slots = self.replica_set.slots.values()
        planned = Counter(model for plan in slots for model in plan.models)
        return {name: self._chosen_counts.get(name, planned[name]) for name in self.catalog.entries}

    def resize(self, counts: Counts) -> None:
        """A count lasts until the model's `replicas` is edited."""
        self._chosen_counts = self._chosen_counts | counts

    def restart(self) -> None:
        self._restarts += 1
        self.reload()

    def stop(self, within_s: float) -> None:
        """Let replicas finish what they hold. What is left after `within_s` is handed back."""
        self._stop_by = min(self._stop_by or math.inf, time.monotonic() + within_s)
        self._stop_pipelines_by = min(self._stop_pipelines_by, time.monotonic() + _PIPELINE_DRAIN_S)

    def active(self) -> list[tuple[Record, int]]:
        """The jobs that this worker's replicas hold, with their processes' ids."""
        pids = {replica.id: replica.pid for replica in list(self.replica_set.replicas)}
        with suppress(StoreUnavailable):
            held = self._redis.run(lookup.held(self._redis, list(pids)))
            return [(record, pids[replica]) for replica, record, _ in held]
        return []

    def run(self) -> None:
        try:
            self._register()
            self._renewer.start()
            log_findings(self._settings, self.catalog)
            while self._stop_by is None or self.replica_set.replicas:
                self._apply_requests()
                if self.replica_set.reconcile():
                    self._renewer.renew_now(announce=True)
                self._hear_replicas()
                self._heartbeat.beat(self.replica_set.is_ready and not self._renewer.outage.is_on)
            self._renewer.stop()
        except BaseException:
            # Without this thread the worker would look healthy and serve nothing.
            log.exception("The worker's supervisor failed.")
            os._exit(1)

    def _apply_requests(self) -> None:
        now = time.monotonic()
        if self._stop_by is not None:
            self.replica_set.plan(Catalog())
            for replica in self.replica_set.replicas:
                is_pipeline = self._is_pipeline(replica)
                is_late = now >= self._stop_by or (is_pipeline and now >= self._stop_pipelines_by)
                if is_late or replica.loading:
                    replica.dismiss()
            return
        if self._wants_reload or (self._settings.reload and now >= self._next_look):
            self._read_repository()
            self._next_look = now + _RELOAD_EVERY_S
        wanted = (self.catalog, self._chosen_counts, self._restarts)
        if wanted != self._planned:
            self.replica_set.plan(*wanted)
            self._planned = wanted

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
        known = self.catalog
        is_new = (seen.entries, seen.assigned) != (known.entries, known.assigned)
        if (is_asked or is_settled) and is_new:
            self._chosen_counts = {
                name: count
                for name, count in self._chosen_counts.items()
                if _replicas_in(seen, name) == _replicas_in(known, name)
            }
            self.catalog = seen
            self._register()
            log.info("The repository changed. Serving: %s.", ", ".join(seen.entries) or "nothing")

    def _hear_replicas(self) -> None:
        poll = select.poll()
        for replica in self.replica_set.replicas:
            poll.register(replica.link.socket, select.POLLIN)
        poll.poll(_TICK_S * 1000)
        if (now := time.monotonic()) - self._heard_at > _FROZEN_S:
            self._thawed_at = now
        self._heard_at = now
        for replica in list(self.replica_set.replicas):
            has_exited = replica.has_exited(self._thawed_at)
            while self._hear(replica) and has_exited:
                pass
            if has_exited:
                blame = self.replica_set.remove(replica)
                how: Literal["crashed", "stopped"] = "crashed" if blame else "stopped"
                culprit, is_pipeline = replica.watchdog.culprit(), self._is_pipeline(replica)
                self._renewer.release(Exit(replica.id, how, blame, culprit, is_pipeline))

    def _hear(self, replica: ReplicaProcess) -> bool:
        before = _outline(replica)
        reports = replica.read()
        for report in reports:
            self.finished.update(report.finished)
            self.events.extend(report.events)
            if report.signatures:
                self._renewer.add_signatures(report.signatures)
        has_changed = _outline(replica) != before
        if has_changed or any(report.models for report in reports):
            self._renewer.renew_now(announce=has_changed)
        return bool(reports)

    def _register(self) -> None:
        self._renewer.register([entry.spec() for entry in self.catalog.entries.values()])

    def _is_pipeline(self, replica: ReplicaProcess) -> bool:
        entry = self.catalog.entries.get(replica.slot.group)
        return entry is not None and entry.manifest.runtime == "pipeline"

    def _note_failure(self, record: Record) -> None:
        cause = record.error.message if record.error else ""
        log.error("Job %s failed. %s", record.id, cause, extra={"job": record.id})
        self.events.extend([*events.begun(record), events.ended(record, "failed", record.error)])


def _replicas_in(catalog: Catalog, model: str) -> int | str | None:
    return catalog.entries[model].manifest.replicas if model in catalog.entries else None


def _outline(replica: ReplicaProcess) -> list[tuple[str, bool]]:
    """What gateways should hear of at once. Changes of cost can wait for their next reading."""
    return [(info.state, info.cost is None) for info in replica.models.values()]
