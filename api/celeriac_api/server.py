"""Runs the gateway on uvicorn."""

import logging
import socket
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from celeriac import _tracing as tracing
from celeriac._processes import allow_many_connections, collect_garbage_rarely
from celeriac._queue import registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import await_redis
from celeriac._repository import read_repository
from celeriac._settings import Settings
from celeriac_api.app import create_app
from celeriac_api.budget import BodyBudget
from celeriac_api.connections import BoundedProtocol, Pacer, drop_readers_that_stop
from celeriac_api.gateway import Gateway

log = logging.getLogger(__name__)

_TICKS_PER_S = 10  # Of uvicorn's main loop.


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        settings = gateway.settings
        protocol: Any = partial(BoundedProtocol, settings.client_timeout_s, Pacer())
        app: ASGIApp = BodyBudget(create_app(gateway), settings.body_budget)
        if tracing.spans:
            from celeriac_api.tracing import TraceRequests

            app = TraceRequests(app, tracing.spans.tracer)
        config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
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
        collect_garbage_rarely()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_S == 0:
            for connection in list(self.server_state.connections):
                cast(BoundedProtocol, connection).check_progress()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gateway.producer.release_waiters()
        await super().shutdown(sockets)
        tracing.stop()  # uvicorn raises its signal again, so no exit handler runs.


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
    drop_readers_that_stop(listener, settings.client_timeout_s)
    _Server(gateway).run([listener])
