"""A Celery pool whose processes are the replicas, and the remote commands that ask about them."""

import logging
import signal
from typing import Any

from celery.concurrency.base import BasePool
from celery.worker import control, heartbeat

from celeriac._logs import configure_logging
from celeriac._messages import task_name
from celeriac._queue import lookup
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import await_redis
from celeriac._settings import load_settings
from celeriac.errors import StoreUnavailable
from celeriac_workers.bridge.publisher import Publisher
from celeriac_workers.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


class ReplicaPool(BasePool):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._settings = load_settings()
        configure_logging("worker", self._settings.log_level, self._settings.log_format)
        # They log every try at reconnecting, with its traceback. The renewer logs an outage once.
        for name in ("celery.worker.consumer", "kombu"):
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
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

    def grow(self, n: int = 1) -> None:
        self.supervisor.resize(n)

    def shrink(self, n: int = 1) -> None:
        self.supervisor.resize(-n)

    def restart(self) -> None:
        self.supervisor.restart()

    @property
    def num_processes(self) -> int:
        return len(self.supervisor.replica_set.slots)

    def _get_info(self) -> dict[str, Any]:
        processes = [replica.pid for replica in list(self.supervisor.replica_set.replicas)]
        return {
            **super()._get_info(),
            "max-concurrency": self.num_processes,
            "processes": processes,
        }


class _ActiveJobs:
    """Stands in for the set of requests whose size heartbeats report."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def __len__(self) -> int:
        return len(self._supervisor.active())


def active(state: Any, **_: Any) -> list[dict[str, Any]]:
    return [
        {
            "id": job.id,
            "name": task_name(job.model),
            "type": task_name(job.model),
            "args": [],
            "kwargs": {},
            "hostname": state.hostname,
            "time_start": job.started_at,
            "acknowledged": True,
            "delivery_info": {"routing_key": task_name(job.model)},
            "worker_pid": pid,
        }
        for job, pid in state.consumer.pool.supervisor.active()
    ]


def registered(state: Any, **_: Any) -> list[str]:
    return [task_name(name) for name in state.consumer.pool.supervisor.catalog.entries]


def active_queues(state: Any, **_: Any) -> list[dict[str, Any]]:
    return [{"name": name, "routing_key": name, "durable": True} for name in registered(state)]


def revoke(state: Any, task_id: str | list[str], **_: Any) -> dict[str, str]:
    redis = state.consumer.pool.redis
    try:
        redis.run(lookup.revoke(redis, [task_id] if isinstance(task_id, str) else task_id))
    except StoreUnavailable as error:
        return {"error": str(error)}
    return {"ok": "canceled"}


for _command in (active, registered, active_queues):
    control.inspect_command()(_command)
control.control_command(variadic="task_id")(revoke)
