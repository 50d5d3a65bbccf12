"""Assembles the FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from celeriac_api import openapi, problems, protocols
from celeriac_api.access import RequireKey
from celeriac_api.gateway import Gateway
from celeriac_api.routes import jobs, models, monitoring, probes, submit


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="Celeriac",
        summary="Queued inference: submit a job, then wait for it or poll it.",
        version=version("celeriac"),
        lifespan=lambda _: gateway.open(),
        redoc_url=None,
    )
    app.state.gateway = gateway
    # Routes are tried in order, so the busiest come first.
    others = (module.router for module in (jobs, models, monitoring, probes))
    for router in (submit.router, *protocols.ROUTERS, *others):
        app.include_router(router)
    app.add_middleware(RequireKey, keyring=gateway.keyring)
    problems.install(app)
    openapi.install(app)
    return app
