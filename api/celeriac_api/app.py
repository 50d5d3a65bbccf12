"""Assembles the FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from celeriac_api import openapi, problems
from celeriac_api.gateway import Gateway
from celeriac_api.routes import jobs, models, probes, submit


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="Celeriac",
        summary="Queued inference: submit a job, then wait for it or poll it.",
        version=version("celeriac"),
        lifespan=lambda _: gateway.desk.open(),
        redoc_url=None,
    )
    app.state.gateway = gateway
    # Routes are tried in order, so the busiest come first.
    for module in (submit, jobs, models, probes):
        app.include_router(module.router)
    problems.install(app)
    openapi.install(app)
    return app
