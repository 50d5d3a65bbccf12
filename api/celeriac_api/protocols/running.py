"""Runs jobs for clients that can't poll: they get the outputs or an error, and leave no job."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Request
from starlette.types import Message

from celeriac import _values as values
from celeriac._jobs import Ended, Priority
from celeriac._queue.submissions import Submission
from celeriac.errors import CeleriacError, JobFailed, RetryLater, TooLarge
from celeriac_api.budget import reservation_of
from celeriac_api.gateway import gateway_of
from celeriac_api.reading import MAX_BODY_BYTES, wait_s_of

DEFAULT_WAIT_S = 120
MAX_JOBS = 1024
_WAITING_JOB_BYTES = 6000


class NotReady(RetryLater):
    code = "not_ready"

    def __init__(self, message: str) -> None:
        super().__init__(message, retry_after_s=1)


@dataclass(slots=True)
class Work:
    """One job of a request."""

    input: Any
    params: dict[str, Any]


async def run(
    request: Request,
    model: str,
    works: Sequence[Work],
    priority: Priority | None = None,
    deadline_s: float | None = None,
) -> list[msgspec.Raw]:
    wait_s = wait_s_of(request, deadline_s or DEFAULT_WAIT_S)
    if len(works) > 1:
        if (copied := len(works) * len(msgspec.json.encode(works[0].params))) > MAX_BODY_BYTES:
            raise TooLarge(f"The parameters are too large to be copied into {len(works)} jobs.")
        reservation_of(request).add(2 * copied + len(works) * _WAITING_JOB_BYTES)
    await reservation_of(request).take_turn()
    submissions = [
        Submission(model, msgspec.Raw(values.encode(work.input)), work.params, priority, deadline_s)
        for work in works
    ]
    return [job.output for job in await run_to_end(request, submissions, wait_s)]


async def run_to_end(request: Request, submissions: list[Submission], wait_s: float) -> list[Ended]:
    """Gives the jobs if they all succeed. The first error cancels the others."""
    if len(submissions) == 1:
        return [await _run_one(request, submissions[0], wait_s)]
    return await _run_together(request, submissions, wait_s)


def job_each(inputs: Sequence[Any], params: dict[str, Any]) -> list[Work]:
    if len(inputs) > MAX_JOBS:
        raise TooLarge(f"A request can hold {MAX_JOBS} inputs; this one has {len(inputs)}.")
    return [Work(input, params) for input in inputs]


async def _run_one(request: Request, submission: Submission, wait_s: float) -> Ended:
    gateway, started = gateway_of(request), time.monotonic()
    job = await gateway.submit(request, submission, wait_s)
    if not isinstance(job, Ended):
        was_cut_short = time.monotonic() - started < wait_s
        job = await gateway.cancel(request, job.record.id)
        if not isinstance(job, Ended) or job.record.status == "canceled":
            if was_cut_short:
                raise NotReady("The gateway is stopping, so the job was canceled.")
            raise JobFailed("expired", f"No answer came in {wait_s:g} s, so the job was canceled.")
    if error := job.record.error:
        raise JobFailed(error.code, error.message)
    return job


async def _run_together(
    request: Request, submissions: list[Submission], wait_s: float
) -> list[Ended]:
    """To each job, the first error looks like its caller leaving, which cancels it."""
    errors: list[CeleriacError] = []
    abandoned = asyncio.Event()

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        abandoned.set()

    async def receive() -> Message:
        await abandoned.wait()
        return {"type": "http.disconnect"}

    async def attempt(submission: Submission) -> Ended | None:
        try:
            return await _run_one(Request(request.scope, receive), submission, wait_s)
        except CeleriacError as error:
            errors.append(error.with_traceback(None))  # Or a cycle would keep the input.
            abandoned.set()
            return None

    watcher = asyncio.create_task(watch())
    try:
        jobs = await asyncio.gather(*map(attempt, submissions))
    finally:
        watcher.cancel()
    if errors:
        raise errors[0]
    return [job for job in jobs if job]
