"""The few of Flower's routes that need to know of Redis, or that would claim what isn't so."""

import re
from contextlib import suppress
from typing import Any, Self

from flower.api import control, tasks
from flower.views import broker, workers
from flower.views import tasks as task_views
from tornado import web

from celeriac._messages import task_name
from celeriac._queue import lookup, registry
from celeriac.errors import StoreUnavailable
from celeriac_workers.bridge.commands import REFUSALS
from celeriac_workers.bridge.flower.rows import is_foreign_name

_JOB_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}")
_NEEDS_LOGIN = (
    "Flower's buttons need a login. Set the environment variable FLOWER_BASIC_AUTH=user:password, "
    "and start `celeriac serve` or `celeriac flower` again."
)


class Ready(web.RequestHandler):
    application: Any

    def get(self) -> None:
        is_ready = self.application.is_ready
        self.set_status(200 if is_ready else 503)
        self.write("OK" if is_ready else "Flower is not listening for events.")


async def _look_up(handler: Any, job_id: str) -> None:
    with suppress(StoreUnavailable):
        await handler.application.rows.look_up(job_id)


class TaskPage(task_views.TaskView):  # type: ignore[misc]
    @web.authenticated
    async def get(self, job_id: str) -> None:
        await _look_up(self, job_id)
        super().get(job_id)


class TaskInfo(tasks.TaskInfo):  # type: ignore[misc]
    @web.authenticated
    async def get(self, job_id: str) -> None:
        await _look_up(self, job_id)
        super().get(job_id)


class TaskSearch(task_views.TasksDataTable):  # type: ignore[misc]
    @web.authenticated
    async def get(self) -> None:
        if match := _JOB_ID.search(self.get_argument("search[value]", "")):
            await _look_up(self, match[0])
        super().get()


class Revoke(control.TaskRevoke):  # type: ignore[misc]
    """Flower's own asks the workers, and says "Revoked" even if there are none."""

    @web.authenticated
    async def post(self, job_id: str) -> None:
        app = self.application
        if app.options.read_only or app.rows.is_foreign(job_id):
            await super().post(job_id)
            return
        try:
            await lookup.revoke(app.redis, [job_id])
            await app.rows.look_up(job_id)
        except StoreUnavailable as error:
            raise web.HTTPError(503, "%s", error) from None
        task = app.events.state.tasks.get(job_id)
        if task and task.state != "REVOKED":
            raise web.HTTPError(409, "The job has already ended, as %s.", task.state)
        self.write({"message": f"Revoked '{job_id}'"})


class Limit(control.ControlHandler):  # type: ignore[misc]
    """Flower's own says "Unknown task", since it has no Python function for a model."""

    @web.authenticated
    def post(self, kind: str, _name: str) -> None:
        _refuse(self, 403, REFUSALS["time_limit" if kind == "timeout" else "rate_limit"])


class NeedsLogin(web.RequestHandler):
    """Flower's own refusal advises opening its API, which any web page could then call."""

    def check_xsrf_cookie(self) -> None:
        """Nothing is done here that a forged request could abuse."""

    def prepare(self) -> None:
        _refuse(self, 401, _NEEDS_LOGIN)


def _refuse(handler: web.RequestHandler, status: int, reason: str) -> None:
    handler.set_status(status)
    # The page reads this one reply as HTML.
    handler.finish(f"<p>{reason}</p>" if "/task/timeout/" in handler.request.path else reason)


class WorkerPage(workers.WorkerView):  # type: ignore[misc]
    """Flower's own shows what the worker said at the visit before."""

    @web.authenticated
    async def get(self, name: str) -> None:
        await self.application.update_workers(name)
        await super().get(name)


class _EveryQueue:
    """Flower lists only the queues that some worker serves, and asks only the first Sentinel."""

    application: Any

    def get_broker(self) -> Self:
        return self

    async def queues(self, served: list[str]) -> list[dict[str, Any]]:
        try:
            cluster = await registry.read_cluster(self.application.redis)
        except StoreUnavailable as error:
            raise web.HTTPError(503, "%s", error) from None
        lines = [
            {
                "name": task_name(model),
                "messages": sum(cluster.backlog(model).queued),
                "messages_ready": sum(cluster.backlog(model).queued),
                "messages_unacknowledged": cluster.backlog(model).running,
                "consumers": len(cluster.replicas(model)),
            }
            for model in sorted(cluster.specs)
        ]
        # Until a worker has answered, `served` is Celery's default queue.
        if self.application.workers and (others := list(filter(is_foreign_name, served))):
            lines += await super().get_broker().queues(others)  # type: ignore[misc]
        return lines


class BrokerPage(_EveryQueue, broker.BrokerView):  # type: ignore[misc]
    pass


class QueueLengths(_EveryQueue, tasks.GetQueueLengths):  # type: ignore[misc]
    pass


ROUTES = [
    (r"/task/(.+)", TaskPage),
    (r"/tasks/datatable", TaskSearch),
    (r"/worker/(.+)", WorkerPage),
    (r"/broker", BrokerPage),
    (r"/api/queues/length", QueueLengths),
    (r"/api/task/info/(.+)", TaskInfo),
    (r"/api/task/revoke/(.+)", Revoke),
    (r"/api/task/(timeout|rate-limit)/(.+)", Limit),
]
