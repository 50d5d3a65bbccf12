"""The result backend `celeriac+redis://…`: Celery's own for Redis, and then the SQL history."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend, ResultConsumer, SentinelBackend
from celery.exceptions import ImproperlyConfigured
from kombu.utils.functional import LRUCache

from celeriac._jobs import Ended
from celeriac._queue import keys
from celeriac._queue.connection import NO_REPLICA, REPLICA_WAIT_MS
from celeriac._queue.lookup import CHUNK
from celeriac._queue.settlements import Outcome, result_entry
from celeriac._settings import load_settings
from celeriac._sql.database import Database
from celeriac._sql.history import History
from celeriac.errors import StoreUnavailable

_MAX_SENT_IDS = 100_000
_SETTINGS = ("database_url", "durability")
"""Those that `result_backend_transport_options` may give in place of their variables."""


def open_backend(app: Any, url: str | None = None) -> Any:
    """The entry point. Celery has taken `celeriac+` off the URL."""
    scheme = (url or "").partition("://")[0]
    if scheme not in ("redis", "rediss", "sentinel"):
        raise ImproperlyConfigured(
            "This backend's URL starts with celeriac+redis://, celeriac+rediss:// or "
            "celeriac+sentinel://."
        )
    return (SentinelHistoryBackend if scheme == "sentinel" else HistoryBackend)(app=app, url=url)


class _Subscriber(ResultConsumer):  # type: ignore[misc]
    def on_state_change(self, meta: dict[str, Any], message: Any) -> None:
        """A message may be ahead of Redis's replica. Reading the result waits for the replica."""
        if self.backend.needs_replica and meta["status"] in states.READY_STATES:
            meta = self.backend.get_task_meta(meta["task_id"], cache=False)
        super().on_state_change(meta, message)


class HistoryBackend(RedisBackend):  # type: ignore[misc]
    ResultConsumer = _Subscriber

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = self.app.conf.result_backend_transport_options or {}
        settings = load_settings(**{name: options.get(name) for name in _SETTINGS})
        self.needs_replica = settings.durability == "replica"
        self._history = _open_history(settings.database)
        self._sent = LRUCache(_MAX_SENT_IDS)

    def on_task_call(self, producer: Any, task_id: str) -> None:
        self._sent[task_id] = None
        super().on_task_call(producer, task_id)

    def get(self, key: bytes) -> bytes | None:
        return self.mget([key])[0]

    def mget(self, names: Sequence[bytes]) -> list[bytes | None]:
        """Redis comes first: it drops a result only once history has it."""
        entries = super().mget(names)
        if self.needs_replica and any(entries):
            entries = self._replicated(names)
        prefix = self.task_keyprefix
        missing = {
            name: name.removeprefix(prefix).decode()
            for name, entry in zip(names, entries, strict=True)
            if entry is None and name.startswith(prefix)
        }
        archived = self._archived(list(missing.values()))
        return [
            entry or archived.get(missing.get(name, ""))
            for name, entry in zip(names, entries, strict=True)
        ]

    def _replicated(self, names: Sequence[bytes]) -> list[bytes | None]:
        """As `Connection.check_replica` does. A pipeline keeps its commands on one socket."""
        calls = self.client.pipeline(transaction=False).mget(names).publish(keys.BARRIER, "")
        entries, _, replicas = calls.wait(1, REPLICA_WAIT_MS).execute()
        if not replicas:
            raise StoreUnavailable(problem=NO_REPLICA)
        return list(entries)

    def _archived(self, ids: list[str]) -> dict[str, bytes]:
        try:
            return {
                job.record.id: _entry(job)
                for start in range(0, len(ids), CHUNK)
                for job in self._history.results(ids[start : start + CHUNK])
            }
        except StoreUnavailable:
            # The outcome of a job that is new or under way will be published, with no SQL.
            if all(job_id in self._sent or self.client.exists(keys.JOB + job_id) for job_id in ids):
                return {}
            raise


class SentinelHistoryBackend(HistoryBackend, SentinelBackend):  # type: ignore[misc]
    pass


def _open_history(url: str) -> History:
    database = Database(url)
    # SQLite would make an empty file, in which every job is missing.
    if database.is_sqlite and not (file := Path(database.engine.url.database or "")).is_file():
        raise ImproperlyConfigured(
            f"There is no history at {file}. Set CELERIAC_DATABASE_URL, or `database_url` in "
            "result_backend_transport_options."
        )
    return History(database)


def _entry(job: Ended) -> bytes:
    record = job.record
    assert record.status not in ("queued", "running") and record.finished_at
    outcome = Outcome(
        record.status, record.error, bytes(job.output), tagged_output=job.tagged_output
    )
    return result_entry(record.id, outcome, record.finished_at, record)
