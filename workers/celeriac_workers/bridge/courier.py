"""The thread that publishes through Celery: task events, and what follows a job in a canvas.

It is apart from the supervisor because kombu may block, and leases must still be renewed.
"""

import logging
import threading
import time
from typing import Any

from celery.worker import state

from celeriac.errors import StoreUnavailable
from celeriac.messages import task_name
from celeriac.store import outbox
from celeriac.store.connection import Store
from celeriac_workers.bridge.canvas import continue_canvas
from celeriac_workers.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

_PAUSE_S = 0.1
_LETTERS_AT_ONCE = 100
_HOLD_S = 8.0
_MAX_TRIES = 10


class Courier(threading.Thread):
    def __init__(self, app: Any, hostname: str, store: Store, supervisor: Supervisor) -> None:
        super().__init__(name="courier", daemon=True)
        self._app = app
        self._hostname = hostname
        self._store = store
        self._supervisor = supervisor
        self._dispatcher: Any = None

    def run(self) -> None:
        self._app.set_current()
        while self._supervisor.is_alive():
            self._count()
            self._send_events()
            if not self._continue_canvases():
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

    def _continue_canvases(self) -> bool:
        try:
            letters = self._store.run(outbox.take("continuations", _LETTERS_AT_ONCE, _HOLD_S))
            for letter in letters:
                self._continue(letter)
        except StoreUnavailable:
            return False
        return bool(letters)

    def _continue(self, letter: outbox.Letter) -> None:
        entry, _, message = letter.payload.partition(b"\n")
        try:
            continue_canvas(self._app, entry, message)
        except Exception:
            log.exception("The canvas of job %s could not go on.", letter.job_id)
            if letter.tries < _MAX_TRIES:
                self._store.run(outbox.postpone(letter, 2.0**letter.tries, letter.tries + 1))
                return
        self._store.run(outbox.close(letter))
