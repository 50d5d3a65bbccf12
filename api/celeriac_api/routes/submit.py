"""Queueing a job, with or without waiting for it."""

from fastapi import APIRouter, Request, Response

from celeriac.jobs import Job
from celeriac_api import openapi
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.problems import problem
from celeriac_api.reading import preferred_wait_s, read_submission, wait_s_of

router = APIRouter(tags=["jobs"])

_DEFAULT_WAIT_S = 30
_RESPONSES = {
    200: openapi.answer(Job, "The job succeeded within the wait."),
    202: openapi.answer(Job, "The job goes on. `Location` is where to poll it."),
    **openapi.errors(
        *("unknown_model", "too_large", "invalid_request", "idempotency_conflict"),
        *(
            "queue_full",
            "deadline_unreachable",
            "quota_exceeded",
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
    wait_s = wait_s_of(request, _DEFAULT_WAIT_S)
    return _waited_for(
        await gateway_of(request).submit(request, await read_submission(request), wait_s)
    )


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
    wait_s = preferred_wait_s(request)
    job = await gateway_of(request).submit(request, await read_submission(request), wait_s or 0)
    if wait_s is None:
        return _accepted(job)
    response = _waited_for(job)
    response.headers["Preference-Applied"] = f"wait={wait_s:g}"
    return response


def _waited_for(job: Job) -> Response:
    if job.error:
        return problem(job.error.code, job.error.message, job=job)
    return json_response(job) if job.status == "succeeded" else _accepted(job)


def _accepted(job: Job) -> Response:
    return json_response(job, 202, {"Location": f"/v1/jobs/{job.id}"})
