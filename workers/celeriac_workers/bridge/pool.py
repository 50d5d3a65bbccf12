"""A Celery pool whose processes are the replicas."""

import logging
import signal
import warnings
from typing import Any

from celery.concurrency.base import BasePool
from celery.worker import heartbeat

from celeriac import _tracing as tracing
from celeriac._cluster import ReplicaInfo
from celeriac._logs import configure_logging
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import await_redis
from celeriac._settings import load_settings
from celeriac_workers.bridge import commands
from celeriac_workers.bridge.publisher import Publisher
from celeriac_workers.worker.supervisor import Supervisor


class ReplicaPool(BasePool):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._settings = load_settings()
        configure_logging("worker", self._settings.log_level, self._settings.log_format)
        tracing.start("worker")
        # They log every try at reconnecting, with its traceback. The renewer logs an outage once.
        for name in ("celery.worker.consumer", "kombu"):
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        # At each lost connection it gives advice on late acknowledgement, which we don't use.
        warnings.filterwarnings("ignore", r"\s*In Celery 5\.1 we introduced")
        _, hostname = self.options["initargs"]
        self.redis = BlockingConnection(self._settings.redis)
        self.supervisor = Supervisor(self._settings, hostname)
        self._publisher = Publisher(self.app, hostname, self._settings.redis, self.supervisor)

    def on_start(self) -> None:
        self.redis.run(await_redis(self.redis))
        # Celery's own handler would restart the worker, and its replicas with it.
        signal.signal(signal.SIGHUP, lambda *_: self.supervisor.reload())
        heartbeat.active_requests = _ActiveJobs(self.supervisor)
        self.supervisor.start()
        self._publisher.start()

    def on_close(self) -> None:
        self.supervisor.stop(self._settings.drain_s)

    def on_stop(self) -> None:
        self._stop(self._settings.drain_s)

    def on_terminate(self) -> None:
        self._stop(0)

    def _stop(self, within_s: float) -> None:
        if self.supervisor.is_alive():
            self.supervisor.stop(within_s)
            self.supervisor.join()
            self._publisher.join(timeout=1)

    def restart(self) -> None:
        self.supervisor.restart()

    @property
    def num_processes(self) -> int:
        return len(self.supervisor.replica_set.slots)

    def _get_info(self) -> dict[str, Any]:
        """Flower shows each member as a row of the worker's page."""
        replicas = list(self.supervisor.replica_set.replicas)
        return {
            **{f"replica {replica.pid}": _describe(replica.info("")) for replica in replicas},
            **super()._get_info(),
            "max-concurrency": self.num_processes,
            "processes": [replica.pid for replica in replicas],
        }


def _describe(replica: ReplicaInfo) -> list[str]:
    models = replica.models.items()
    return [f"{name} on {replica.device} ({info.state})" for name, info in models] or ["stopping"]


class _ActiveJobs:
    """Stands in for the set of requests whose size heartbeats report."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def __len__(self) -> int:
        return len(self._supervisor.active())


commands.install()
