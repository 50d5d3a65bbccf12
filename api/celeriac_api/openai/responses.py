"""Responses. The job has a response's state and output, and SQL keeps the request beside it."""

import asyncio
from contextlib import aclosing
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from celeriac._jobs import Ended
from celeriac._openai.calls import Json
from celeriac._openai.errors import BadField, NotFound, unsupported
from celeriac._openai.response_events import ResponseEvents
from celeriac._openai.responses import ID_PREFIX, ResponseCall
from celeriac._queue.lookup import Live
from celeriac.errors import StoreUnavailable, UnknownJob
from celeriac_api import sse
from celeriac_api.gateway import Gateway, gateway_of
from celeriac_api.job_events import Done, Event, Restart, Text, job_events
from celeriac_api.openai import running
from celeriac_api.openai.described import route
from celeriac_api.protocols.running import NotReady

router = APIRouter(tags=["OpenAI"])


@router.post(**route("/v1/responses", ResponseCall, streams=True))
async def create_response(request: Request) -> Response:
    """Answer an input, at once or in the background."""
    gateway, call = gateway_of(request), await running.read_call(request, ResponseCall)
    if call.previous_response_id is not None:
        call = await _continued(request, call, call.previous_response_id)
    if not (call.stream or call.background):
        (ended,) = await running.run(request, call)
        document = call.answer([ended])
        await _store(gateway, call, ended)
        return running.answer(document, ended)

    (job,) = await running.submit_all(request, await running.submissions_of(request, call))
    await _store(gateway, call, job)
    if not call.stream:
        return running.answer(_describe(call, job), job)
    if call.background:
        return running.follow(job, _replay(gateway, call, job))
    return await running.stream(gateway, [job], _first_reading(gateway, call, job))


@router.get(**route("/v1/responses/{id}", streams=True))
async def get_response(
    request: Request,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, description="The last event's number.")] = -1,
) -> Response:
    """Read a response, or with `stream` its events, from the first or after a number."""
    if any(name.startswith("include[") for name in request.query_params):
        raise unsupported("include")
    call, job = await _load(request, request.path_params["id"])
    if stream:
        return running.follow(job, _replay(gateway_of(request), call, job, starting_after))
    return running.answer(_describe(call, job), job)


@router.post(**route("/v1/responses/{id}/cancel"))
async def cancel_response(request: Request) -> Response:
    """Cancel a response. One that has ended stays as it is."""
    call, job = await _load(request, request.path_params["id"])
    job = await gateway_of(request).cancel(request, job.record.id)
    return running.answer(_describe(call, job), job)


@router.delete(**route("/v1/responses/{id}"))
async def delete_response(request: Request) -> Response:
    """Cancel a response and forget its request. Its job stays in the history."""
    gateway, response_id = gateway_of(request), request.path_params["id"]
    _, job = await _load(request, response_id)
    await gateway.cancel(request, job.record.id)
    await asyncio.to_thread(gateway.history.responses.delete, [job.record.id])
    return running.answer({"id": response_id, "object": "response.deleted", "deleted": True}, job)


async def _continued(request: Request, call: ResponseCall, previous_id: str) -> ResponseCall:
    try:
        previous, job = await _load(request, previous_id)
    except NotFound as error:
        raise BadField("previous_response_id", str(error), "previous_response_not_found") from None
    document = _describe(previous, job)
    if (status := document["status"]) not in ("completed", "incomplete"):
        message = f"The previous response has no output to go on from: its status is {status}."
        raise BadField("previous_response_id", message)
    return call.after(previous, document["output"])


async def _store(gateway: Gateway, call: ResponseCall, job: Live | Ended) -> None:
    if call.store:
        try:
            stored = msgspec.json.encode(call)
            await asyncio.to_thread(gateway.history.responses.add, job.record.id, stored)
        except StoreUnavailable:
            await running.cancel_all(gateway, [job])
            raise


async def _load(request: Request, response_id: str) -> tuple[ResponseCall, Live | Ended]:
    gateway = gateway_of(request)
    missing = NotFound(f"No stored response has the id {response_id!r:.140}.")
    try:
        # The job first, since that checks whose it is.
        job = await gateway.get(request, response_id.removeprefix(ID_PREFIX))
    except UnknownJob:
        raise missing from None
    stored = await asyncio.to_thread(gateway.history.responses.get, job.record.id)
    if stored is None:
        raise missing
    return msgspec.json.decode(stored, type=ResponseCall), job


def _describe(call: ResponseCall, job: Live | Ended) -> Json:
    return call.describe(job if isinstance(job, Ended) else job.record)


async def _first_reading(gateway: Gateway, call: ResponseCall, job: Live | Ended) -> running.Frames:
    """Nothing is sent before the job's first text, so a failure before that can be raised."""
    events = ResponseEvents(call, job.record)
    unsent = events.opening()
    async with aclosing(job_events(gateway, job)) as updates:
        async for update in updates:
            if unsent and isinstance(update, Done):
                call.answer([update.job])
            if new := _events_of(events, update):
                new, unsent = unsent + new, []
            if new or not isinstance(update, Text):
                yield _frames(new)


async def _replay(
    gateway: Gateway, call: ResponseCall, job: Live | Ended, after: int = -1
) -> running.Frames:
    events = ResponseEvents(call, job.record, after)
    yield _frames(events.opening())
    async with aclosing(job_events(gateway, job, can_reconnect=True)) as updates:
        async for update in updates:
            if (new := _events_of(events, update)) or not isinstance(update, Text):
                yield _frames(new)
            if isinstance(update, Done):
                return
    raise NotReady("The gateway is stopping. The response goes on: resume its stream.")


def _events_of(events: ResponseEvents, update: Event) -> list[Json]:
    match update:
        case Text(text):
            return events.on_text(text)
        case Done(job):
            return events.on_end(job)
        case Restart():
            raise running.restarted()
    return []


def _frames(events: list[Json]) -> list[bytes]:
    return [sse.frame(event, event["type"]) for event in events]
