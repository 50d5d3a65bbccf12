"""Runs a stock Celery worker, or Flower, in this process."""

import logging
import secrets
import signal
import socket
import sys
import warnings

from celery.exceptions import SecurityWarning

from celeriac._settings import Settings
from celeriac_workers.bridge.app import create_app

# A row takes about 4 KB.
_FLOWER_MAX_ROWS = 10_000
_FLOWER_MAX_WORKERS = 500
_FLOWER_INSPECT_EVERY_MS = 5000


def run_worker(settings: Settings) -> int:
    # Its advice for root names a flag that we lack, and its worry is pickle, which we refuse.
    warnings.simplefilter("ignore", SecurityWarning)
    app = create_app(settings)
    worker = app.Worker(
        # Several workers may share a machine, and a restarted one is a new one.
        hostname=f"celeriac-{secrets.token_hex(2)}@{socket.gethostname()}",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
    )
    worker.start()
    return int(worker.exitcode or 0)


def run_flower(settings: Settings) -> None:
    from flower.app import Flower
    from flower.command import apply_env_options, extract_settings
    from flower.options import options
    from flower.urls import settings as web_settings
    from tornado.ioloop import PeriodicCallback

    options.address, options.port = settings.host, settings.flower_http_port
    options.max_tasks, options.max_workers = _FLOWER_MAX_ROWS, _FLOWER_MAX_WORKERS
    options.purge_offline_workers = 300
    options.enable_events = False
    options.tasks_columns = "name,uuid,state,received,started,runtime,worker,exception"
    apply_env_options()
    extract_settings()
    app = create_app(settings)
    # Flower picks its way of reading queue lengths by the transport's name.
    app.conf.broker_transport = None
    flower = Flower(capp=app, options=options, **web_settings)
    flower.start_http_server()
    # Flower asks only at start, and so would miss the queues of later workers and models.
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # No worker is no news.
    PeriodicCallback(flower.update_workers, _FLOWER_INSPECT_EVERY_MS).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        flower.start()
    finally:
        flower.stop()
