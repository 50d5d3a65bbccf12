"""Reading, canceling, listing and retrying jobs."""

import asyncio
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from celeriac import _messages as messages
from celeriac._jobs import Job, Record, Status, document
from celeriac._manifest import NAME_PATTERN
from celeriac._queue import keys
from celeriac._queue.submissions import Submission
from celeriac.errors import InvalidRequest, StoreUnavailable
from celeriac_api import live_jobs, openapi
from celeriac_api.access import caller_of
from celeriac_api.answers import JobPage
from celeriac_api.bodies import reserve
from celeriac_api.budget import reservation_of
from celeriac_api.gateway import Gateway, gateway_of
from celeriac_api.job_responses import job_response, page_response
from celeriac_api.reading import MAX_BODY_BYTES, wait_s_of

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_JOB_ID = openapi.parameter("id", "path", "The job's id.")
OPTIONAL_NAME = f"^$|{NAME_PATTERN}"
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
    gateway = gateway_of(request)
    job = await gateway.get(request, request.path_params["id"], wait_s_of(request, 0))
    return await job_response(gateway.producer, job)


@router.post("/{id}/cancel", responses=_RESPONSES, openapi_extra={"parameters": [_JOB_ID]})
async def cancel_job(request: Request) -> Response:
    """Cancel a job. One that has ended stays as it is."""
    gateway = gateway_of(request)
    job = await gateway.cancel(request, request.path_params["id"])
    return await job_response(gateway.producer, job)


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
    """Queue a failed job's input, params and metadata as a new job."""
    gateway = gateway_of(request)
    old = (await gateway.get(request, request.path_params["id"])).record
    if old.status != "failed":
        raise InvalidRequest(
            f"Only failed jobs keep their input. This one's status is {old.status}."
        )
    reserve(reservation_of(request), min(old.size, MAX_BODY_BYTES))
    task, metadata = messages.decode(await _payload(gateway, old)), document(old).metadata
    model = old.canary_of or old.model  # The canary may have been taken back since.
    submission = Submission(model, task.input, task.params, metadata=metadata, takes_file=True)
    submission.from_stock = old.stock or old.from_stock
    return await job_response(gateway.producer, await gateway.submit(request, submission, 0), 202)


class JobFilter(BaseModel, extra="forbid"):
    model: str = Field("", pattern=OPTIONAL_NAME)
    status: Literal[""] | Status = ""
    caller: str = Field(
        "", pattern=OPTIONAL_NAME, description="A key's name. Others' need an admin key."
    )
    cursor: str = ""
    limit: int = Field(100, ge=1, le=1000)


@router.get(
    "",
    responses={
        200: openapi.answer(JobPage, "A page of jobs."),
        **openapi.errors("invalid_request", "forbidden"),
    },
)
async def list_jobs(request: Request, only: Annotated[JobFilter, Query()]) -> Response:
    """List ended jobs, newest first; or by `status` those that are queued or running."""
    gateway, caller = gateway_of(request), caller_of(request).narrow_to(only.caller)
    producer, place = gateway.producer, (caller, only.cursor, only.limit)
    if only.status in ("queued", "running"):
        read = live_jobs.queued if only.status == "queued" else live_jobs.running
        return await page_response(producer, *await read(producer, only.model, *place))
    page = await asyncio.to_thread(gateway.history.page, only.model, only.status, *place)
    return await page_response(producer, page.jobs, page.next)


async def _payload(gateway: Gateway, failed: Record) -> bytes:
    if failed.input_file is None:
        payload = await gateway.producer.redis.download(keys.PAYLOAD + failed.id)
        return payload or await asyncio.to_thread(gateway.history.message, failed.id) or b""
    if files := gateway.producer.files:
        with suppress(FileNotFoundError):
            return await files.call(files.read_whole, failed.caller, failed.input_file)
    raise StoreUnavailable("The file store that has the input")
