"""The Celery application of workers and of Flower."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from celery import Celery

from celeriac._settings import Settings

_PARTS = "celeriac_workers.bridge.redis_parts"


def create_app(settings: Settings) -> Any:
    url = _verified(settings.redis)
    app = Celery("celeriac", set_as_current=True)
    app.conf.update(
        broker_url=url,
        broker_transport=f"{_PARTS}:Transport",
        result_backend=f"{_PARTS}:Backend+{url}",
        accept_content=["json"],
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        worker_pool="celeriac_workers.bridge.pool:ReplicaPool",
        worker_pool_restarts=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app


def _verified(url: str) -> str:
    """redis-py checks certificates unless told not to. Celery wants to be told either way."""
    parts = urlsplit(url)
    if parts.scheme != "rediss" or "ssl_cert_reqs" in parse_qs(parts.query):
        return url
    return f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"
