"""The Celery application of workers and of Flower."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from celery import Celery

from celeriac._queue.connection import TIMEOUT_S, sentinel_options
from celeriac._settings import Settings

_PARTS = "celeriac_workers.bridge.redis_parts"
_TIMEOUTS = {
    "socket_timeout": TIMEOUT_S,
    "socket_connect_timeout": TIMEOUT_S,
    "socket_keepalive": True,
}


def create_app(settings: Settings) -> Any:
    redis = settings.redis
    url, kind, sentinel = _verified(redis.url), "", {}
    if redis.sentinels:
        kind = "Sentinel"
        sentinel = {
            "master_name": redis.sentinel_master,
            "sentinel_kwargs": sentinel_options(redis),
        }
    app = Celery("celeriac", set_as_current=True)
    app.conf.update(
        broker_url=url,
        broker_transport=f"{_PARTS}:{kind}Transport",
        broker_transport_options=_TIMEOUTS | sentinel,
        result_backend=f"{_PARTS}:{kind}Backend+{url}",
        result_backend_transport_options=sentinel,
        **{f"redis_{name}": value for name, value in _TIMEOUTS.items()},
        accept_content=["json"],
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A Redis that is full, demoted or out of disk refuses commands, and is waited for too.
        broker_channel_error_retry=True,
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
