"""What the two clients have in common."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any

from celeriac import _values as values
from celeriac._client.calls import Calls, Params, output_of, streamed_post, warned_output
from celeriac._client.stream import Stream
from celeriac._jobs import Job, JobError, Priority, Progress, Status, Step, Timings, Usage
from celeriac.errors import InvalidInput, InvalidRequest, JobFailed, TooLarge

RETRY_S = 30
CONCURRENCY = 64

INPUT_FAULTS = (InvalidInput, InvalidRequest, TooLarge)
"""Errors that keep one input from becoming a job, and say nothing about the next."""


class JobView:
    """A job's document, as of the last call on it."""

    id: str
    model: str
    status: Status
    error: JobError | None
    attempts: int
    position: int | None
    eta_s: float | None
    created_at: datetime
    finished_at: datetime | None
    timings: Timings
    batch_size: int | None
    model_version: str | None
    warnings: list[str]
    usage: Usage | None
    caller: str | None
    metadata: dict[str, Any] | None
    progress: Progress | None

    def __init__(self, calls: Calls, document: Job) -> None:
        self._calls = calls
        self._see(document)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} on {self.model}: {self.status}>"

    @property
    def output(self) -> Any:
        """None unless the job has succeeded."""
        return values.decode(self._document.output)

    @property
    def steps(self) -> list[Step]:
        """The jobs that a pipeline's run has called for so far."""
        return self._document.steps or []

    def _see(self, document: Job) -> None:
        self._document = document
        vars(self).update({name: getattr(document, name) for name in JobView.__annotations__})

    async def _wait(self, timeout_s: float | None) -> Job:
        self._see(await self._calls.wait(self._document, timeout_s))
        return self._document

    def _stream(self, timeout_s: float | None) -> Stream:
        return Stream(self._calls.connection, self._calls.policy_for(timeout_s), self.id, self._see)

    async def _refresh(self) -> None:
        self._see(await self._calls.get(self.id))

    async def _cancel(self) -> bool:
        self._see(await self._calls.cancel(self.id))
        return self.status == "canceled"


def new_stream(
    calls: Calls,
    model: str,
    input: Any,
    params: Params,
    priority: Priority | None,
    deadline_s: float | None,
    timeout_s: float | None,
) -> Stream:
    """The stream of a job that is queued when it is first read."""
    post = streamed_post(model, input, params, priority, deadline_s)
    return Stream(calls.connection, calls.policy_for(timeout_s, deadline_s), post)


def mapper(
    calls: Calls,
    model: str,
    inputs: object,
    params: Params,
    priority: Priority | None,
    keep_errors: bool,
) -> Callable[[Any], Awaitable[Any]]:
    """The call that `map` makes for each of `inputs`. `mapped` takes what it gives."""
    if isinstance(inputs, str | bytes | dict):
        raise TypeError(f"map takes many inputs, and this is one {type(inputs).__name__}")

    async def predict(input: Any) -> Any:
        try:
            job = await calls.run_in_bulk(model, input, params, priority)
            return output_of(job) if job.error else job
        except (JobFailed, *INPUT_FAULTS) as error:
            if keep_errors:
                return error
            raise

    return predict


def mapped(result: Job | Exception) -> Any:
    return warned_output(result) if isinstance(result, Job) else result
