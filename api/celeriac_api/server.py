"""Runs the gateway on uvicorn."""

import logging
import socket

import uvicorn

from celeriac._processes import allow_many_connections, calm_collector
from celeriac._queue import registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import await_redis
from celeriac._repository import read_repository
from celeriac._settings import Settings
from celeriac_api.app import create_app
from celeriac_api.gateway import Gateway
from celeriac_api.one_write import OneWriteProtocol

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        config = uvicorn.Config(
            create_app(gateway),
            http=OneWriteProtocol,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=4096,
            # Longer than load balancers keep a connection, so that it is they who close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)
        self._gateway = gateway

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        calm_collector()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gateway.producer.release_waiters()
        await super().shutdown(sockets)


def run_gateway(settings: Settings, listener: socket.socket) -> None:
    specs = []
    if settings.source:
        repository = read_repository(settings.source)
        for problem in repository.broken.values():
            log.error("%s", problem)
        specs = [entry.spec() for entry in repository.models.values()]
    gateway = Gateway(settings, specs)
    redis = BlockingConnection(settings.redis)
    redis.run(await_redis(redis))
    redis.run(registry.register(redis, specs))
    redis.close()
    allow_many_connections()
    _Server(gateway).run([listener])
