"""Keeps Flower's rows true to Redis.

Workers' events say which jobs get a row, but not how they end: a cancel, a deadline or a lost lease
may have overruled a replica. So each unfinished row is read again until Redis has its outcome.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any

from celery.states import PENDING, READY_STATES, STARTED

from celeriac._jobs import Record
from celeriac._messages import task_name
from celeriac._queue import states
from celeriac._queue.connection import Connection
from celeriac_workers import events
from celeriac_workers.events import Event

_ROWS_PER_ROUND = 500
_LIST_EVERY_S = 1.0
_WAITING_PER_QUEUE, _WAITING_IN_ALL = 100, 1000
_MAX_UNREAD_EVENTS = 30_000
# A replica's events may come this long after Redis has the outcome.
_EVENT_DELAY_S = 2.0

_ENDINGS = ("task-succeeded", "task-failed", "task-revoked")
# A client's `task-sent` has the input in it, and Redis shows when a job waits again.
_IGNORED = ("task-sent", "task-retried")
_NO_WORKER = ""
_UNKNOWN = "UNKNOWN"
_GONE = {"type": "task-unknown", "exception": "purged, or no longer in Redis"}


@dataclass
class _OpenRow:
    ending: Event | None = None
    """What a replica has reported. It is shown only if Redis has already dropped the result."""
    awaits_events_until: float | None = None


class Rows:
    """`state` is Flower's. Only `hear` may be called from another thread than Flower's own."""

    def __init__(self, state: Any, redis: Connection) -> None:
        self._state = state
        self._redis = redis
        self._unread: deque[Event] = deque(maxlen=_MAX_UNREAD_EVENTS)
        # In the order in which they are to be read. Flower may have saved some before a restart.
        self._open = {
            job_id: _OpenRow()
            for job_id, task in state.tasks.items()
            if not (task.ready or is_foreign_name(task.name))
        }
        self._heads: dict[str, str] = {}
        self._next_listing = 0.0

    def hear(self, event: Event) -> None:
        self._unread.append(event)

    async def update(self) -> None:
        """Events come first, so that what Redis says is never older than they are."""
        for count in range(len(self._unread)):
            self._take(self._unread.popleft())
            if count % _ROWS_PER_ROUND == 0:
                await asyncio.sleep(0)
        if time.monotonic() >= self._next_listing:
            self._next_listing = time.monotonic() + _LIST_EVERY_S
            await self._add_waiting()
        reported = [job_id for job_id, row in self._open.items() if row.ending]
        ids = list(dict.fromkeys([*reported, *islice(self._open, _ROWS_PER_ROUND)]))
        for job_id, found in zip(ids, await states.read(self._redis, ids), strict=True):
            row = self._open.pop(job_id, None)
            if row and job_id in self._state.tasks and self._follow(job_id, row, found):
                self._open[job_id] = row

    async def look_up(self, job_id: str) -> None:
        """Give any job that Redis knows a row, or bring its row up to date."""
        (found,) = await states.read(self._redis, [job_id])
        if found and not self.is_foreign(job_id):
            self._show(found)
            if not self._state.tasks[job_id].ready:
                self._open.setdefault(job_id, _OpenRow())

    def is_foreign(self, task_id: str) -> bool:
        """A task of another Celery application on this Redis, which is left to stock Flower."""
        task = self._state.tasks.get(task_id)
        return task is not None and is_foreign_name(task.name)

    def _take(self, event: Event) -> None:
        job_id = event.get("uuid", "")
        task = self._state.tasks.get(job_id)
        if not job_id or is_foreign_name(event.get("name")) or self.is_foreign(job_id):
            self._state.event(event)
        elif event["type"] in _IGNORED or (task and task.ready):
            pass
        elif event["type"] in _ENDINGS:
            if task:
                self._open.setdefault(job_id, _OpenRow()).ending = event
        elif not task or task.state != STARTED:
            self._apply(event, event["hostname"])
            self._open[job_id] = _OpenRow()

    async def _add_waiting(self) -> None:
        """Only jobs that are in two listings get rows, so a queue that moves fast adds none."""
        before = self._heads
        self._heads = await states.queue_heads(self._redis, _WAITING_PER_QUEUE, _WAITING_IN_ALL)
        ids = [job_id for job_id in self._heads if job_id in before and job_id not in self._open]
        for job_id, found in zip(ids, await states.read(self._redis, ids), strict=True):
            # A stock client's message has no record, and no time, until a replica reaches it.
            message = Record(job_id, self._heads[job_id], 0, 0, created_at=time.time())
            self._show(found or states.JobState(message))
            self._open[job_id] = _OpenRow()

    def _follow(self, job_id: str, row: _OpenRow, found: states.JobState | None) -> bool:
        """Gives whether the row is still open."""
        task = self._state.tasks[job_id]
        if task.ready:
            return False
        if found is None:
            if row.ending:
                self._apply(row.ending, row.ending["hostname"])
            elif job_id in self._heads or _awaits_events(row):
                return True
            else:
                self._apply(_GONE | {"uuid": job_id}, _worker_of(task))
            return False
        # Only a replica's events can say where a job ran, once it has ended.
        ran_unseen = found.record.finished_at and _is_new_attempt(found.record, task.started)
        if not (ran_unseen and not row.ending and _awaits_events(row)):
            self._show(found, row.ending)
        return not task.ready

    def _show(self, found: states.JobState, ending: Event | None = None) -> None:
        task = self._state.tasks.get(found.record.id)
        is_new, start = task is None or task.state == _UNKNOWN, task and task.started
        news = _changes(None if is_new else task.state, start, found.record)
        # The record of a large result is not read, and then the replica's event says more.
        if news and ending and not found.record.model and ending["type"] == news[-1]["type"]:
            news[-1] = ending
        worker = _worker_of(task)
        if _is_new_attempt(found.record, start):
            worker = found.worker or (ending["hostname"] if ending else _NO_WORKER)
        for event in news:
            self._apply(event, worker)

    def _apply(self, event: Event, worker: str) -> None:
        now, state = time.time(), self._state
        if task := state.tasks.get(event["uuid"]):
            # Celery would take a step back, as from STARTED to RECEIVED, for a late event.
            task.state, task.exception = PENDING, None
        # It would also take the event for a sign of life from a worker that may be lost.
        stamps = {"hostname": worker, "timestamp": now, "local_received": None, "clock": 0}
        state.event(event | stamps)
        if worker == _NO_WORKER:
            state.tasks[event["uuid"]].worker = None
            del state.workers[worker]


def _changes(shown: str | None, shown_start: float | None, record: Record) -> list[Event]:
    """The events that bring a row from the state that it shows to that of the job's record."""
    if shown in READY_STATES:
        return []
    if record.status == "queued" and shown == STARTED:
        return [events.ended(record, "deferred", None)]
    news = []
    if _is_new_attempt(record, shown_start):
        news = events.begun(record)
    elif shown is None and record.model:
        news = [events.received(record)]
    if record.status not in ("queued", "running"):
        news.append(events.ended(record, record.status, record.error))
    return news


def is_foreign_name(name: str | None) -> bool:
    return name is not None and not name.startswith(task_name(""))


def _is_new_attempt(record: Record, shown_start: float | None) -> bool:
    return record.started_at not in (None, shown_start)


def _awaits_events(row: _OpenRow) -> bool:
    row.awaits_events_until = row.awaits_events_until or time.monotonic() + _EVENT_DELAY_S
    return time.monotonic() < row.awaits_events_until


def _worker_of(task: Any) -> str:
    return str(task.worker.hostname) if task and task.worker else _NO_WORKER
