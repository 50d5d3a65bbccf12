"""Queueing a job, with or without waiting for it."""

from fastapi import APIRouter, Request, Response

from celeriac._jobs import Ended, Job
from celeriac._queue.lookup import Live
from celeriac_api import openapi
from celeriac_api.gateway import Gateway, gateway_of
from celeriac_api.job_responses import describe, job_response
from celeriac_api.problems import problem
from celeriac_api.reading import (
    form_submission,
    is_form,
    preferred_wait_s,
    read_submission,
    wait_s_of,
)
from celeriac_api.routes.events import EVENT_STREAM, event_response
from celeriac_api.uploads import discard, file_form, job_input

router = APIRouter(tags=["jobs"])

_DEFAULT_WAIT_S = 30
_RESPONSES = {
    200: {
        "description": "The job succeeded within the wait. With `stream`, its events.",
        "content": openapi.answer(Job, "")["content"] | EVENT_STREAM,
    },
    202: openapi.answer(Job, "The job goes on. `Location` is where to poll it."),
    **openapi.errors(
        *("unknown_model", "too_large", "invalid_request", "idempotency_conflict", "forbidden"),
        *(
            "queue_full",
            "deadline_unreachable",
            "quota_exceeded",
            "gateway_busy",
            "request_timeout",
            "invalid_input",
            "canceled",
            "expired",
        ),
        *("model_error", "model_crashed", "model_timeout", "load_failed"),
    ),
}


@router.post(
    "/v1/models/{model}/predict",
    responses=_RESPONSES,
    openapi_extra=openapi.submission(openapi.wait_parameter(_DEFAULT_WAIT_S)),
)
async def predict(request: Request) -> Response:
    """Queue a job and wait for it."""
    gateway, wait_s = gateway_of(request), wait_s_of(request, _DEFAULT_WAIT_S)
    job, is_streamed = await _queue(gateway, request, wait_s)
    return event_response(gateway, job) if is_streamed else await _waited_for(gateway, job)


@router.post(
    "/v1/models/{model}/jobs",
    status_code=202,
    responses=_RESPONSES,
    openapi_extra=openapi.submission(
        openapi.parameter("Prefer", "header", "`wait=N` waits up to N seconds, as `predict` does.")
    ),
)
async def submit(request: Request) -> Response:
    """Queue a job."""
    gateway, wait_s = gateway_of(request), preferred_wait_s(request)
    job, is_streamed = await _queue(gateway, request, wait_s or 0)
    if is_streamed:
        return event_response(gateway, job)
    if wait_s is None:
        return await job_response(gateway.producer, job, 202)
    response = await _waited_for(gateway, job)
    response.headers["Preference-Applied"] = f"wait={wait_s:g}"
    return response


async def _queue(gateway: Gateway, request: Request, wait_s: float) -> tuple[Live | Ended, bool]:
    """Gives the job, and whether the caller wants its events in place of a wait."""
    if not is_form(request):
        asked = await read_submission(request)
        return await gateway.submit(request, asked, 0 if asked.streamed else wait_s), asked.streamed
    await gateway.producer.spec(request.path_params["model"])  # Before a long upload.
    form = file_form(request, "input")
    async with job_input(request, form) as input:
        asked = form_submission(request, input, form.fields)
        job = await gateway.submit(request, asked, 0 if asked.streamed else wait_s)
    if job.record.input_files != asked.files:  # An earlier request has made the job.
        await discard(request, asked.files[0].id)
    return job, asked.streamed


async def _waited_for(gateway: Gateway, job: Live | Ended) -> Response:
    if error := job.record.error:
        return problem(error.code, error.message, job=describe(job, gateway.producer.cluster))
    return await job_response(gateway.producer, job, 202 if isinstance(job, Live) else 200)
