"""Status for people, and metrics for Prometheus."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from celeriac._queue.metrics import read as read_metrics
from celeriac._queue.registry import queued_by_caller
from celeriac_api import openapi
from celeriac_api.access import caller_of
from celeriac_api.answers import Status, json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.metrics import Metrics
from celeriac_api.status import system_status

router = APIRouter(tags=["monitoring"])


@router.get("/v1/status", responses={200: openapi.answer(Status, "Now."), **openapi.errors()})
async def status(request: Request) -> Response:
    """Show every model's backlog and recent figures, and name the bottleneck."""
    producer, scope = gateway_of(request).producer, caller_of(request).scope
    queued = await queued_by_caller(producer.redis)
    visible = {name: count for name, count in queued.items() if scope in (None, name)}
    return json_response(
        system_status(await producer.read_cluster(), await read_metrics(producer.redis), visible)
    )


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}, **openapi.errors()},
)
async def metrics(request: Request) -> Response:
    """Report the whole system, whichever gateway is asked."""
    producer = gateway_of(request).producer
    readings = await read_metrics(producer.redis, with_older=False)
    collector = Metrics(await producer.read_cluster(), readings)
    # With hundreds of models this is long enough to hold up callers.
    text = await asyncio.to_thread(collector.text)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
