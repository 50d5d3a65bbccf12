"""Runs Flower in this process."""

import logging
import os
import signal
import sys
import time
from typing import Any

from flower.app import Flower, rewrite_handler
from flower.command import apply_env_options, extract_settings
from flower.options import options
from flower.urls import settings as web_settings
from flower.utils import strtobool
from tornado.ioloop import IOLoop, PeriodicCallback

from celeriac._logs import Outage
from celeriac._queue.async_connection import AsyncConnection
from celeriac._settings import Settings
from celeriac.errors import StoreUnavailable
from celeriac_workers.bridge.app import create_app
from celeriac_workers.bridge.flower import handlers
from celeriac_workers.bridge.flower.listener import Listener
from celeriac_workers.bridge.flower.rows import Rows

log = logging.getLogger(__name__)

# A row takes about 4 KB.
_MAX_ROWS = 10_000
_MAX_WORKERS = 500
_UPDATE_ROWS_EVERY_MS = 400
_INSPECT_EVERY_MS = 5000
_FORGET_WORKER_AFTER_S = 20


def run_flower(settings: Settings) -> None:
    options.address, options.port = settings.host, settings.flower_http_port
    options.max_tasks, options.max_workers = _MAX_ROWS, _MAX_WORKERS
    options.purge_offline_workers = 300
    options.enable_events = False
    options.tasks_columns = "name,uuid,state,received,runtime,worker,exception"
    apply_env_options()
    extract_settings()
    # They log every request that is refused, and every try at reaching Redis or a worker.
    for name in ("flower.inspector", "kombu", "tornado.access"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    flower = _Flower(settings)
    flower.start_http_server()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        flower.start()
    finally:
        flower.stop()


class _Flower(Flower):  # type: ignore[misc]
    def __init__(self, settings: Settings) -> None:
        app = create_app(settings)
        # Flower picks its way of reading queue lengths by the transport's name.
        app.conf.broker_transport = None
        listener = _listener(app)
        super().__init__(capp=app, options=options, events=listener, **web_settings)
        self.redis = AsyncConnection(settings.redis)
        self.rows = Rows(listener.state, self.redis)
        self._outage = listener.outage = Outage(log, "Redis")
        listener.on_event = self.rows.hear
        routes = handlers.ROUTES
        is_open = strtobool(os.environ.get("FLOWER_UNAUTHENTICATED_API") or "false")
        if not (options.basic_auth or options.auth or is_open):
            routes = [(r"/api/.*", handlers.NeedsLogin), *routes]
        if options.url_prefix:
            routes = [rewrite_handler(route, options.url_prefix) for route in routes]
        self.add_handlers(".*", [("/ready", handlers.Ready), *routes])

    @property
    def is_ready(self) -> bool:
        return bool(self.events.is_listening and not self._outage.is_on)

    def start(self) -> None:
        PeriodicCallback(self._update_rows, _UPDATE_ROWS_EVERY_MS).start()
        PeriodicCallback(self._inspect_workers, _INSPECT_EVERY_MS).start()
        super().start()

    async def _update_rows(self) -> None:
        try:
            await self.rows.update()
        except StoreUnavailable as error:
            self._outage.begin(error)
        else:
            if self.events.is_listening:
                self._outage.end()

    async def _inspect_workers(self) -> None:
        """Flower asks only at start, and never forgets a worker that has gone."""
        if self.is_ready:
            await self.update_workers()
            for name, answers in list(self.workers.items()):
                if answers["timestamp"] < time.time() - _FORGET_WORKER_AFTER_S:
                    del self.workers[name]


def _listener(app: Any) -> Listener:
    return Listener(
        app,
        IOLoop.current(),
        db=options.db,
        persistent=options.persistent,
        state_save_interval=options.state_save_interval,
        enable_events=options.enable_events,
        max_workers_in_memory=options.max_workers,
        max_tasks_in_memory=options.max_tasks,
    )
