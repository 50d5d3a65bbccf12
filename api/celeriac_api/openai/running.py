"""Runs a call's jobs. OpenAI's clients never come back for one, so none outlives its request."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import TypeVar

from fastapi import Request, Response

from celeriac._jobs import Ended
from celeriac._manifest import MAX_DEADLINE_S
from celeriac._openai import Call, find_model
from celeriac._openai.calls import Json, read_body
from celeriac._queue.lookup import Live
from celeriac._queue.submissions import Submission
from celeriac.errors import CeleriacError, JobFailed, StoreUnavailable, UnknownModel
from celeriac_api import reading, sse
from celeriac_api.answers import json_response
from celeriac_api.gateway import Gateway, gateway_of
from celeriac_api.job_events import HEARTBEAT_S
from celeriac_api.openai.errors import error_frame
from celeriac_api.protocols.running import run_to_end

C = TypeVar("C", bound=Call)
Frames = AsyncGenerator[list[bytes], None]
"""The frames that each event of the jobs gives. One that only passes the time gives none."""


async def read_call(request: Request, kind: type[C]) -> C:
    return read_body(reading.parse_json(await reading.read_body(request)), kind)


async def submissions_of(request: Request, call: Call) -> list[Submission]:
    producer = gateway_of(request).producer
    try:
        spec = find_model(call.model, producer.cluster.specs)
    except UnknownModel:
        spec = find_model(call.model, (await producer.read_cluster()).specs)
    return call.submissions(spec)


async def run(request: Request, call: Call) -> list[Ended]:
    """Waits for as long as the caller does."""
    try:
        return await run_to_end(request, await submissions_of(request, call), MAX_DEADLINE_S)
    except JobFailed as error:
        # The cause tells `job_input` that this 400 has a job, whose file must stay.
        raise call.error_of(error.code, error.message) from error


def answer(document: Json, job: Live | Ended) -> Response:
    return json_response(document, headers=request_id(job))


def request_id(job: Live | Ended) -> dict[str, str]:
    return {"x-request-id": job.record.id}


async def submit_all(request: Request, submissions: Sequence[Submission]) -> list[Live | Ended]:
    """All or none: when one is refused, those that were accepted are canceled."""
    gateway = gateway_of(request)
    results = await asyncio.gather(
        *(gateway.submit(request, it, 0) for it in submissions), return_exceptions=True
    )
    jobs = [it for it in results if not isinstance(it, BaseException)]
    for result in results:
        if isinstance(result, BaseException):
            await cancel_all(gateway, jobs)
            raise result
    return jobs


async def cancel_all(gateway: Gateway, jobs: Sequence[Live | Ended]) -> None:
    with suppress(StoreUnavailable):
        await asyncio.gather(*(gateway.producer.cancel(job.record.id) for job in jobs))


async def stream(gateway: Gateway, jobs: Sequence[Live | Ended], frames: Frames) -> Response:
    """Stream jobs that end with their reader's connection.

    The status waits for the first text, since only a job can tell that its prompt is too long,
    and clients expect a 400 for that. A job that waits in its queue gets heartbeats instead.
    """
    first: list[bytes] = []
    give_up_at = time.monotonic() + HEARTBEAT_S
    try:
        while not first and time.monotonic() < give_up_at:
            first = await anext(frames)
    except BaseException:
        await cancel_all(gateway, jobs)
        raise

    async def body() -> AsyncGenerator[bytes, None]:
        try:
            yield b"".join(first) or sse.HEARTBEAT
            async for some in frames:
                yield b"".join(some) or sse.HEARTBEAT
        except CeleriacError as error:
            await cancel_all(gateway, jobs)
            yield error_frame(error)

    async def on_leave() -> None:
        await frames.aclose()
        await cancel_all(gateway, jobs)

    return sse.EventStream(body(), request_id(jobs[0]), on_leave)


def follow(job: Live | Ended, frames: Frames) -> Response:
    """Stream a job that goes on without its reader."""

    async def body() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(frames):
                async for some in frames:
                    yield b"".join(some) or sse.HEARTBEAT
        except CeleriacError as error:
            yield error_frame(error)

    return sse.EventStream(body(), request_id(job))


def restarted() -> JobFailed:
    """OpenAI's streams have no way to take text back."""
    return JobFailed("restarted", "The model was interrupted, and can't continue the same text.")
