"""Flower's thread for events, which here knows whether it is listening and is quiet in outages."""

import time
from collections.abc import Callable
from typing import Any

from celery.events import EventReceiver
from flower.events import Events

from celeriac._logs import Outage
from celeriac_workers.events import Event

_RETRY_S = 0.5
# Workers send a heartbeat every 2 s, so a connection that is this quiet may be dead.
_SILENCE_S = 10


class Listener(Events):  # type: ignore[misc]
    outage: Outage
    on_event: Callable[[Event], None]
    is_listening = False

    def run(self) -> None:
        while True:
            try:
                with self.capp.connection() as connection:
                    self._capture(connection)
            except Exception as error:
                self.is_listening = False
                self.outage.begin(error)
                time.sleep(_RETRY_S)

    def _capture(self, connection: Any) -> None:
        receiver = EventReceiver(connection, handlers={"*": self.on_event}, app=self.capp)
        receiver.connect_max_retries = 0
        waits = 0

        def before_wait() -> None:
            # kombu subscribes in its first wait.
            nonlocal waits
            self.is_listening |= waits > 0
            waits += 1

        receiver.on_iteration = before_wait
        try:
            receiver.capture(timeout=_SILENCE_S)
        except TimeoutError:
            if waits < 2:
                raise
