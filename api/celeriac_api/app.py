"""Assembles the FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from celeriac_api import openapi, problems, protocols
from celeriac_api.access import RequireKey
from celeriac_api.gateway import Gateway
from celeriac_api.openai import batches, files, hub_ids, inference, responses, transcriptions
from celeriac_api.routes import docs, events, jobs, models, monitoring, probes, submit, usage
from celeriac_api.shortcut import Shortcut


def create_app(gateway: Gateway) -> ASGIApp:
    app = FastAPI(
        title="Celeriac",
        summary="Queued inference: submit a job, then wait for it or poll it.",
        version=version("celeriac"),
        lifespan=lambda _: gateway.open(),
        docs_url=None,
        redoc_url=None,
        # The order of the docs page. Other protocols follow.
        openapi_tags=[
            {"name": tag} for tag in ("jobs", "models", "monitoring", "probes", "OpenAI")
        ],
    )
    app.state.gateway = gateway
    ours = (module.router for module in (submit, jobs, events, models, monitoring, usage, probes))
    for router in (*protocols.ROUTERS, *ours):
        app.include_router(router)
    for module in (inference, responses, transcriptions, files, batches, hub_ids):
        app.include_router(module.router)
    app.include_router(docs.router)
    problems.install(app)
    openapi.install(app)
    return RequireKey(Shortcut(app), gateway.keyring)
