"""Liveness and readiness."""

from fastapi import APIRouter, Request, Response

from celeriac_api import openapi
from celeriac_api.answers import Health, json_response
from celeriac_api.gateway import gateway_of

router = APIRouter(tags=["probes"])


@router.get("/healthz", responses={200: openapi.answer(Health, "The process is alive.")})
async def healthz() -> Response:
    return json_response(Health("ok"))


@router.get(
    "/readyz",
    responses={
        200: openapi.answer(Health, "Jobs are accepted, workers or not."),
        **openapi.errors(),
    },
)
async def readyz(request: Request) -> Response:
    gateway = gateway_of(request)
    await gateway.producer.read_cluster()
    await gateway.producer.redis.check_storage()
    gateway.keyring.check_known()
    return json_response(Health("ok"))
