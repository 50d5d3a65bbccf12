"""The thread that publishes through Celery: task events, and what follows a job in a canvas.

It is a thread of its own because kombu may block.
"""

import logging
import threading
import time
from typing import Any

from celery.worker import state

from celeriac._messages import task_name
from celeriac._queue import outbox
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._redis_access import RedisAccess
from celeriac.errors import StoreUnavailable
from celeriac_workers.bridge.canvas import continue_canvas
from celeriac_workers.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

_PAUSE_S = 0.1
_ENTRIES_AT_ONCE = 100
_HOLD_S = 8.0
_MAX_TRIES = 10


class Publisher(threading.Thread):
    def __init__(
        self, app: Any, hostname: str, access: RedisAccess, supervisor: Supervisor
    ) -> None:
        super().__init__(name="publisher", daemon=True)
        self._app = app
        self._hostname = hostname
        self._redis = BlockingConnection(access)
        self._supervisor = supervisor
        self._dispatcher: Any = None

    def run(self) -> None:
        self._app.set_current()
        while self._supervisor.is_alive():
            self._count()
            self._send_events()
            if not self._redis.run(self._continue_canvases()):
                time.sleep(_PAUSE_S)
        self._send_events()

    def _count(self) -> None:
        """Feed the totals of `inspect stats` and of heartbeats."""
        finished = dict(self._supervisor.finished)
        for model, count in finished.items():
            state.total_count[task_name(model)] = count
        state.all_total_count[0] = sum(finished.values())

    def _send_events(self) -> None:
        events = self._supervisor.events
        if not events:
            return
        try:
            self._dispatcher = self._dispatcher or self._app.events.Dispatcher(
                self._app.connection_for_write(),
                hostname=self._hostname,
                buffer_group=["task"],
                buffer_limit=200,
                buffer_while_offline=False,
            )
            for _ in range(len(events)):
                self._dispatcher.send(**events.popleft())
            self._dispatcher.flush()
        except Exception as error:
            log.debug("Some of Flower's events were lost: %s", error)
            self._dispatcher = None

    async def _continue_canvases(self) -> bool:
        try:
            entries = await outbox.take(self._redis, "continuations", _ENTRIES_AT_ONCE, _HOLD_S)
            for entry in entries:
                await self._continue(entry)
        except StoreUnavailable:
            return False
        return bool(entries)

    async def _continue(self, entry: outbox.Entry) -> None:
        result, _, message = (await self._redis.download(entry.key) or b"").partition(b"\n")
        try:
            continue_canvas(self._app, result, message)
        except Exception:
            log.exception("The canvas of job %s could not go on.", entry.job_id)
            if entry.tries < _MAX_TRIES:
                await outbox.postpone(self._redis, entry, 2.0**entry.tries, entry.tries + 1)
                return
        await outbox.close(self._redis, entry)
