"""Reading, canceling, listing and retrying jobs."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from celeriac import messages
from celeriac.desk.tickets import Submission
from celeriac.errors import InvalidRequest
from celeriac.jobs import Job, document
from celeriac.manifest import NAME_PATTERN
from celeriac.store import keys
from celeriac_api import openapi
from celeriac_api.access import caller_of
from celeriac_api.answers import JobPage, json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.reading import wait_s_of

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_JOB_ID = openapi.parameter("id", "path", "The job's id.")
_RESPONSES = {
    200: openapi.answer(Job, "The job, in any state."),
    **openapi.errors("unknown_job", "invalid_request"),
}


@router.get(
    "/{id}",
    responses=_RESPONSES,
    openapi_extra={"parameters": [_JOB_ID, openapi.wait_parameter(0)]},
)
async def get_job(request: Request) -> Response:
    """Read a job, at once or when it ends."""
    return json_response(
        await gateway_of(request).get(request, request.path_params["id"], wait_s_of(request, 0))
    )


@router.post("/{id}/cancel", responses=_RESPONSES, openapi_extra={"parameters": [_JOB_ID]})
async def cancel_job(request: Request) -> Response:
    """Cancel a job. One that has ended stays as it is."""
    return json_response(await gateway_of(request).cancel(request, request.path_params["id"]))


@router.post(
    "/{id}/retry",
    status_code=202,
    responses={
        202: openapi.answer(Job, "The new job."),
        **openapi.errors(
            "unknown_job",
            "unknown_model",
            "invalid_request",
            "invalid_input",
            "queue_full",
            "deadline_unreachable",
        ),
    },
    openapi_extra={"parameters": [_JOB_ID]},
)
async def retry_job(request: Request) -> Response:
    """Queue a failed job's input and params as a new job."""
    gateway = gateway_of(request)
    old = await gateway.get(request, request.path_params["id"])
    if old.status != "failed":
        raise InvalidRequest(
            f"Only failed jobs keep their input. This one's status is {old.status}."
        )
    message = await gateway.desk.store.command("GET", keys.message(old.id))
    task = messages.decode(
        message or await asyncio.to_thread(gateway.history.message, old.id) or b""
    )
    job = await gateway.submit(request, Submission(old.model, task.input, task.params), wait_s=0)
    return json_response(job, 202, {"Location": f"/v1/jobs/{job.id}"})


@router.get(
    "",
    responses={
        200: openapi.answer(JobPage, "A page of history."),
        **openapi.errors("invalid_request"),
    },
)
async def list_jobs(
    request: Request,
    model: Annotated[str, Query(pattern=f"^$|{NAME_PATTERN}")] = "",
    status: Literal["", "succeeded", "failed", "canceled", "expired"] = "",
    cursor: str = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """List ended jobs from history, newest first."""
    history, scope = gateway_of(request).history, caller_of(request).scope
    page = await asyncio.to_thread(history.page, model, status, scope, cursor, limit)
    return json_response(
        JobPage([document(job.record, job.output) for job in page.jobs], page.next)
    )
