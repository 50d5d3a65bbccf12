"""What both clients and the command line do with jobs."""

import asyncio
import math
import re
import sys
import time
import traceback
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from celeriac import _values as values
from celeriac._client.connection import Connection
from celeriac._client.errors import GatewayUnreachable, WaitTimeout
from celeriac._client.files import FileReference, Placeholders, download, upload
from celeriac._client.retries import RetryPolicy
from celeriac._jobs import Job, Priority
from celeriac.errors import (
    InvalidRequest,
    JobFailed,
    JobWarning,
    StoreUnavailable,
    UnknownJob,
    UnknownModel,
)

Params = Mapping[str, Any] | None

# Under the 30 s after which many proxies cut a silent request.
_LONG_POLL_S = 25
_SHORTEST_POLL_S = 0.1
_MEANINGS = {
    "input_truncated": "The input was too long for the model, which read only a part of it.",
    "input_members_ignored": "The input has members that the model does not read.",
    "params_ignored": "The job has params that the model does not take.",
}
_SEGMENT = re.compile(r"(?!\.\.?$)[!-.0-~]{1,128}")


class Body(NamedTuple):
    """A job as JSON, whose files have yet to be uploaded."""

    text: bytes
    files: Placeholders

    async def complete(self, connection: Connection, policy: RetryPolicy) -> bytes:
        return await self.files.fill_in(self.text, connection, policy) if self.files else self.text


class Post(NamedTuple):
    """A request that queues a job. Its key makes it safe to send again when the answer was lost."""

    path: str
    body: Body
    headers: dict[str, str]


class Calls:
    def __init__(self, url: str | None, api_key: str | None, retry_s: float) -> None:
        self.connection = Connection(url, api_key)
        self.policy = RetryPolicy(retry_s)

    async def submit(
        self,
        model: str,
        input: Any,
        params: Params = None,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        webhook: str | None = None,
        idempotency_key: str | None = None,
        timeout_s: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Job:
        body = _body(input, params, priority, deadline_s, webhook, metadata)
        policy = self.policy_for(timeout_s, deadline_s)
        return await self._post(model, body, idempotency_key, policy, wait_s=0)

    async def run(
        self,
        model: str,
        input: Any,
        params: Params,
        priority: Priority | None,
        deadline_s: float | None,
        timeout_s: float | None,
    ) -> Job:
        """Submit a job and wait for its end."""
        body = _body(input, params, priority, deadline_s)
        policy = self.policy_for(timeout_s, deadline_s)
        job = await self._post(model, body, None, policy, _LONG_POLL_S)
        return await self._follow(job, policy)

    async def run_in_bulk(
        self,
        model: str,
        input: Any,
        params: Params,
        priority: Priority | None,
        idempotency_key: str | None = None,
        wait: bool = True,
    ) -> Job:
        """Like `run`, but it waits for room in the queue for as long as that takes."""
        policy = replace(self.policy, refusals="outwait")
        body = _body(input, params, priority)
        job = await self._post(model, body, idempotency_key, policy, _LONG_POLL_S if wait else 0)
        return await self._follow(job, policy) if wait else job

    async def wait(self, job: Job, timeout_s: float | None = None) -> Job:
        return await self._follow(job, self.policy_for(timeout_s))

    async def get(self, job_id: str) -> Job:
        return await self.connection.request("GET", job_path(job_id), Job, self.policy)

    async def cancel(self, job_id: str) -> Job:
        path = job_path(job_id) + "/cancel"
        return await self.connection.request("POST", path, Job, self.policy)

    async def upload(self, path: Path) -> FileReference:
        return values.file_reference(await upload(self.connection, self.policy, path, {}))

    async def download(self, file: FileReference | str, path: Path) -> Path:
        return await download(self.connection, self.policy, file, path)

    def policy_for(self, timeout_s: float | None, deadline_s: float | None = None) -> RetryPolicy:
        until = math.inf if timeout_s is None else time.monotonic() + timeout_s
        policy = replace(self.policy, until=until)
        if deadline_s is None:
            return policy
        # The gateway counts a deadline from when it accepts the job, so every pause before that
        # would be added to it. The caller can do better with a refusal: shed the work, or degrade.
        return replace(policy, retry_s=min(policy.retry_s, deadline_s), refusals="raise")

    async def _post(
        self, model: str, body: Body, key: str | None, policy: RetryPolicy, wait_s: float
    ) -> Job:
        path, _, headers = _post_to(model, "predict" if wait_s else "jobs", body, key)
        text = await body.complete(self.connection, policy)
        return await self.connection.request(
            "POST", path, Job, policy, body=text, headers=headers, wait_s=wait_s
        )

    async def _follow(self, job: Job, policy: RetryPolicy) -> Job:
        while not job.finished_at:
            asked_at = time.monotonic()
            try:
                job = await self.connection.request(
                    "GET", job_path(job.id), Job, policy, wait_s=_LONG_POLL_S
                )
            except (GatewayUnreachable, StoreUnavailable) as error:
                if time.monotonic() + error.retry_after_s >= policy.until:
                    raise _timed_out(job) from error
                error.add_note(f"Job {job.id} was accepted, and can be looked up later.")
                raise
            if not job.finished_at:
                if time.monotonic() >= policy.until:
                    raise _timed_out(job)
                # A gateway that is shutting down answers every wait at once.
                await asyncio.sleep(asked_at + _SHORTEST_POLL_S - time.monotonic())
        return job


def output_of(job: Job) -> Any:
    """The output of a job that has ended."""
    if job.error:
        error = JobFailed(job.error.code, job.error.message)
        error.add_note(f"The job's id is {job.id}.")
        raise error
    return values.decode(job.output)


def warned_output(job: Job) -> Any:
    """For a caller that gets only the output, and so can't see the job's warnings."""
    warn_of(job)
    return output_of(job)


def warn_of(job: Job) -> None:
    """Call it on the caller's thread. Python shows a warning once for each line that meets it."""
    for warning in job.warnings:
        frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
        level = next(
            (n for n, (frame, _) in frames if frame.f_globals.get("__package__") != __package__), 1
        )
        meaning = _MEANINGS.get(warning, "")
        message = f"A job of {job.model} has the warning {warning}. {meaning}".strip()
        warnings.warn(message, JobWarning, stacklevel=level)


def model_path(model: str) -> str:
    if not _SEGMENT.fullmatch(model):
        raise UnknownModel(model)
    return "/v1/models/" + quote(model)


def job_path(job_id: str) -> str:
    if not _SEGMENT.fullmatch(job_id):
        raise UnknownJob(job_id)
    return "/v1/jobs/" + quote(job_id)


def streamed_post(
    model: str, input: Any, params: Params, priority: Priority | None, deadline_s: float | None
) -> Post:
    return _post_to(model, "jobs", _body(input, params, priority, deadline_s, stream=True), None)


def _post_to(model: str, route: str, body: Body, key: str | None) -> Post:
    if key is not None and not re.fullmatch(r"[ -~]+", key):
        raise InvalidRequest("An idempotency key must be printable ASCII, and not empty.")
    return Post(f"{model_path(model)}/{route}", body, {"Idempotency-Key": key or uuid.uuid4().hex})


def _body(
    input: Any,
    params: Params,
    priority: Priority | None,
    deadline_s: float | None = None,
    webhook: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    stream: bool = False,
) -> Body:
    request: dict[str, Any] = {
        "params": dict(params or {}),
        "priority": priority,
        "deadline_s": deadline_s,
        "webhook": webhook,
    }
    if metadata is not None:  # A gateway from before this member would refuse a null.
        request["metadata"] = dict(metadata)
    if stream:
        request["stream"] = True
    try:
        files = Placeholders()
        request["input"] = msgspec.Raw(values.encode(input, files.convert))
        return Body(values.encode(request), files)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The job can't be written as JSON: {error}") from None


def _timed_out(job: Job) -> WaitTimeout:
    error = WaitTimeout(f"Job {job.id} was still {job.status} when the wait ran out. It goes on.")
    error.job_id = job.id
    return error
