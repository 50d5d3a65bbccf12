"""Copies outcomes from Redis to SQL in bulk, and keeps the history within its limits."""

import time

from celeriac.settings import Settings
from celeriac.sql.history import History
from celeriac.store import archive
from celeriac.store.connection import Store
from celeriac_workers.heartbeat import Heartbeat

_TRIM_EVERY_S = 60.0


class Archiver:
    def __init__(self, settings: Settings, store: Store, history: History) -> None:
        self._settings = settings
        self._store = store
        self._history = history
        self._heartbeat = Heartbeat(settings.heartbeat_file)
        self._next_trim = 0.0

    def tick(self) -> bool:
        """Says whether there is more to do at once."""
        # Of the keeper's duties, only this one makes calls that have no timeout.
        self._heartbeat.beat()
        batch = archive.unarchived(self._store)
        if batch.jobs:
            self._history.add(batch.jobs)
        more_to_do = self._store.run(archive.mark_archived(batch, self._settings.result_ttl_s))
        if time.monotonic() >= self._next_trim:
            self._history.trim(
                time.time() - self._settings.retention_s, self._settings.history_max_bytes
            )
            self._next_trim = time.monotonic() + min(_TRIM_EVERY_S, self._settings.retention_s)
        return more_to_do
