"""Runs a stock Celery worker in this process."""

import secrets
import socket
import warnings

from celery.exceptions import SecurityWarning

from celeriac._settings import Settings
from celeriac_workers.bridge.app import create_app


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
