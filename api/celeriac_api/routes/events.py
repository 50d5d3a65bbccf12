"""A job's stream, as server-sent events."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import APIRouter, Request, Response

from celeriac._cluster import Cluster
from celeriac._jobs import Ended, Progress
from celeriac._queue.event_log import START, Position
from celeriac._queue.lookup import Live
from celeriac.errors import InvalidRequest, StoreUnavailable, UnknownJob
from celeriac_api import openapi, sse
from celeriac_api.gateway import Gateway, gateway_of
from celeriac_api.job_events import Done, Event, Queued, Restart, Text, job_events
from celeriac_api.job_responses import describe, with_outputs

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

EVENT_STREAM: dict[str, object] = {"text/event-stream": {"schema": {}}}
"""The answer's content, for OpenAPI."""

_EVENT_ID = re.compile(r"([0-9]{1,12})-([0-9a-f]{8})")
_LAST_ID = "done"


@router.get(
    "/{id}/events",
    response_class=Response,
    responses={
        200: {
            "description": "The events `queued`, `text`, `progress`, `restart`, and last `done`.",
            "content": EVENT_STREAM,
        },
        204: {"description": "The reader has had the last event."},
        **openapi.errors("unknown_job", "invalid_request"),
    },
    openapi_extra={
        "parameters": [
            openapi.parameter("id", "path", "The job's id."),
            openapi.parameter("Last-Event-ID", "header", "The id of the last event that arrived."),
        ]
    },
)
async def stream_job(request: Request) -> Response:
    """Follow a job: its place in the queue, its text and progress, and its outcome."""
    gateway, last_id = gateway_of(request), request.headers.get("last-event-id", "")
    job = await gateway.get(request, request.path_params["id"])
    if last_id == _LAST_ID:
        return Response(status_code=204)  # Only this stops a browser from reconnecting.
    return event_response(gateway, job, _position_of(last_id))


def event_response(gateway: Gateway, job: Live | Ended, after: Position = START) -> Response:
    producer = gateway.producer

    async def frames() -> AsyncGenerator[bytes, None]:
        # The status has been sent by now. The reader reconnects, and gets the error then.
        with suppress(UnknownJob, StoreUnavailable):
            async with aclosing(job_events(gateway, job, after, can_reconnect=True)) as events:
                async for event in events:
                    frame = _frame(event, producer.cluster)
                    if isinstance(event, Done) and (record := event.job.record).output_file:
                        async for chunk in await with_outputs(producer.files, frame, [record]):
                            yield chunk
                    else:
                        yield frame

    return sse.EventStream(frames(), {"Location": f"/v1/jobs/{job.record.id}"})


def _frame(event: Event, cluster: Cluster) -> bytes:
    match event:
        case Text(text, end):
            return sse.frame({"text": text}, "text", _event_id(end))
        case Queued():
            return sse.frame(event, "queued")
        case Progress():
            return sse.frame(event, "progress")
        case Restart():
            return sse.frame(event, "restart", _event_id(START))
        case Done(job):
            return sse.frame(describe(job, cluster), "done", _LAST_ID)
    return sse.HEARTBEAT


def _event_id(position: Position) -> str:
    return f"{position.length}-{position.crc:08x}"


def _position_of(event_id: str) -> Position:
    if not event_id:
        return START
    if not (match := _EVENT_ID.fullmatch(event_id)):
        raise InvalidRequest(f"Last-Event-ID must be the id of an event, not {event_id!r:.60}.")
    return Position(int(match[1]), int(match[2], 16))
