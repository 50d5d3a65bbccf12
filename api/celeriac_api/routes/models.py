"""The models, their replicas and their backlogs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from celeriac._manifest import NAME_PATTERN
from celeriac._queue import lookup, registry
from celeriac._queue.settlements import CANCELED
from celeriac_api import openapi
from celeriac_api.access import caller_of, require_admin
from celeriac_api.answers import Canceled, ModelDetail, ModelList, OpenAIModel, json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.status import model_detail, model_status

router = APIRouter(prefix="/v1/models", tags=["models"])

_ERRORS = openapi.errors("unknown_model", "invalid_request", "forbidden")
_MODEL_RESPONSES = {200: openapi.answer(ModelDetail, "The model."), **_ERRORS}


@router.get(
    "", responses={200: openapi.answer(ModelList, "The models' names."), **openapi.errors()}
)
async def list_models(request: Request) -> Response:
    """List the models, whether or not a worker serves them now."""
    names = sorted((await gateway_of(request).producer.read_cluster()).specs)
    return json_response(ModelList(names, [OpenAIModel(id=name) for name in names]))


@router.get("/{model}", responses=_MODEL_RESPONSES)
async def get_model(request: Request, model: str) -> Response:
    """Show a model's backlog and replicas."""
    return json_response(model_detail(await gateway_of(request).producer.read_cluster(), model))


@router.post(
    "/{model}/cancel",
    responses={200: openapi.answer(Canceled, "How many were canceled."), **_ERRORS},
)
async def cancel_backlog(
    request: Request,
    model: str,
    caller: Annotated[str | None, Query(pattern=NAME_PATTERN, description="A key's name.")] = None,
) -> Response:
    """Cancel a model's waiting jobs, or one key's. Any but the key's own need an admin key."""
    if caller != caller_of(request).name or caller is None:
        require_admin(request)
    producer = gateway_of(request).producer
    # Counted first, so that this ends even while new jobs keep arriving.
    waiting = model_status(await producer.read_cluster(), model).queued
    total, more, socket = 0, True, producer.redis.next_socket
    while more and total < waiting:
        canceled, more = await lookup.interrupt_backlog(producer.redis, model, CANCELED, caller)
        total += canceled
    await producer.redis.await_stored(socket)
    return json_response(Canceled(total))


@router.post("/{model}/pause", responses=_MODEL_RESPONSES)
async def pause_model(request: Request, model: str) -> Response:
    """Start no more of a model's jobs. New ones are accepted and wait. Needs an admin key."""
    return await _set_paused(request, model, True)


@router.post("/{model}/resume", responses=_MODEL_RESPONSES)
async def resume_model(request: Request, model: str) -> Response:
    """End a model's pause. Needs an admin key."""
    return await _set_paused(request, model, False)


@router.delete("/{model}", status_code=204, responses=_ERRORS)
async def remove_model(request: Request, model: str) -> Response:
    """Take a model out of the registry, which fails its waiting jobs. Needs an admin key."""
    require_admin(request)
    producer = gateway_of(request).producer
    await producer.spec(model)
    socket = producer.redis.next_socket
    await registry.register(producer.redis, removed=[model])
    await producer.redis.await_stored(socket)
    return Response(status_code=204)


async def _set_paused(request: Request, model: str, is_paused: bool) -> Response:
    require_admin(request)
    await registry.set_paused(gateway_of(request).producer.redis, model, is_paused)
    return await get_model(request, model)
