"""Copies outcomes from Redis to SQL in bulk, and keeps the history within its limits."""

import time

from celeriac._queue import archive
from celeriac._queue.connection import Connection
from celeriac._settings import Settings
from celeriac._sql.history import History
from celeriac_workers.heartbeat import Heartbeat

_TRIM_EVERY_S = 60.0


class Archiver:
    def __init__(self, settings: Settings, redis: Connection, history: History) -> None:
        self._settings = settings
        self._redis = redis
        self._history = history
        self._heartbeat = Heartbeat(settings.heartbeat_file)
        self._next_trim = 0.0

    async def tick(self) -> bool:
        """Says whether there is more to do at once."""
        # Of the keeper's duties, only this one makes calls that have no timeout.
        self._heartbeat.beat()
        batch = await archive.unarchived(self._redis)
        if batch.jobs:
            self._history.add(batch.jobs)
        more_to_do = await archive.mark_archived(self._redis, batch, self._settings.result_ttl_s)
        if time.monotonic() >= self._next_trim:
            self._history.trim(
                time.time() - self._settings.retention_s, self._settings.history_max_bytes
            )
            self._next_trim = time.monotonic() + min(_TRIM_EVERY_S, self._settings.retention_s)
        return more_to_do
