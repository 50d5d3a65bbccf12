"""Copies outcomes from Redis to SQL in bulk, counts their usage, and trims the history."""

import time

from celeriac._queue import archive, lookup
from celeriac._queue.connection import Connection
from celeriac._settings import Settings
from celeriac._sql.database import Database
from celeriac._sql.history import History
from celeriac._sql.usage import UsageTable
from celeriac.errors import StoreUnavailable
from celeriac_workers.heartbeat import Heartbeat

_TRIM_EVERY_S = 60.0


class Archiver:
    def __init__(self, settings: Settings, redis: Connection, database: Database) -> None:
        self._settings = settings
        self._redis = redis
        self._history = History(database)
        self._usage = UsageTable(database)
        self._heartbeat = Heartbeat(settings.heartbeat_file)
        self._next_trim = 0.0

    async def tick(self) -> bool:
        """Says whether there is more to do at once."""
        try:
            more_to_do = await self._archive()
        except StoreUnavailable:
            self._heartbeat.beat(is_ready=False)
            raise
        self._heartbeat.beat()
        return more_to_do

    async def _archive(self) -> bool:
        batch = await archive.unarchived(self._redis)
        # First, so that a job that history lists is in the usage too.
        if batch.usage:
            self._usage.add(batch.usage)
        if batch.jobs:
            self._history.add(batch.jobs)
        more_to_do = await archive.mark_archived(self._redis, batch, self._settings.result_ttl_s)
        if time.monotonic() >= self._next_trim:
            self._history.trim(
                time.time() - self._settings.retention_s, self._settings.history_max_bytes
            )
            await self._forget_responses()
            self._next_trim = time.monotonic() + min(_TRIM_EVERY_S, self._settings.retention_s)
        return more_to_do

    async def _forget_responses(self) -> None:
        """Delete the requests of the responses whose jobs are in neither Redis nor SQL."""
        responses = self._history.responses
        ids = responses.outside_history()
        found = await lookup.read_replicated(self._redis, [lookup.Query(job_id) for job_id in ids])
        if gone := {job_id for job_id, job in zip(ids, found, strict=True) if job is None}:
            # Read again, since another keeper may have moved one from Redis to SQL meanwhile.
            responses.delete([job_id for job_id in responses.outside_history() if job_id in gone])
