"""The models, their replicas and their backlogs."""

from fastapi import APIRouter, Request, Response

from celeriac.store import intake, registry
from celeriac_api import openapi
from celeriac_api.access import require_admin
from celeriac_api.answers import Canceled, ModelList, ModelStatus, json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.status import model_status

router = APIRouter(prefix="/v1/models", tags=["models"])

_ERRORS = openapi.errors("unknown_model", "invalid_request", "forbidden")


@router.get(
    "", responses={200: openapi.answer(ModelList, "The models' names."), **openapi.errors()}
)
async def list_models(request: Request) -> Response:
    """List the models, whether or not a worker serves them now."""
    return json_response(ModelList(sorted((await gateway_of(request).desk.survey()).specs)))


@router.get("/{model}", responses={200: openapi.answer(ModelStatus, "The model."), **_ERRORS})
async def get_model(request: Request, model: str) -> Response:
    """Show a model's backlog and replicas."""
    return json_response(model_status(await gateway_of(request).desk.survey(), model))


@router.post(
    "/{model}/cancel",
    responses={200: openapi.answer(Canceled, "How many were canceled."), **_ERRORS},
)
async def cancel_backlog(request: Request, model: str) -> Response:
    """Cancel the jobs that wait in a model's queue. Running jobs go on. Needs an admin key."""
    require_admin(request)
    desk = gateway_of(request).desk
    # Counted first, so that this ends even while new jobs keep arriving.
    waiting = model_status(await desk.survey(), model).queued
    total, more = 0, True
    while more and total < waiting:
        canceled, more = await desk.store.run(intake.cancel_backlog(model))
        total += canceled
    return json_response(Canceled(total))


@router.delete("/{model}", status_code=204, responses=_ERRORS)
async def remove_model(request: Request, model: str) -> Response:
    """Take a model out of the registry, which fails its waiting jobs. Needs an admin key."""
    require_admin(request)
    desk = gateway_of(request).desk
    await desk.spec(model)
    await desk.store.run(registry.register(removed=[model]))
    return Response(status_code=204)
