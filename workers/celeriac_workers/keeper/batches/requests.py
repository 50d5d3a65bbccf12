"""From a line of a batch to its jobs, and from what became of them to its result. Pure."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended, uuid7
from celeriac._openai import Call, envelope, find_model, read_call, status_of
from celeriac._queue.submissions import Submission
from celeriac._sql.batches import Batch, Part
from celeriac.errors import CeleriacError, JobFailed
from celeriac_workers.keeper.batches.input_file import Line, Mistake

JobEnd = Ended | CeleriacError | None
"""The ended job, why its queue can never take it, or None if the batch stopped before it."""

CANCELLED = Mistake("batch_cancelled", "The batch was canceled before this request was done.")
EXPIRED = Mistake("batch_expired", "The batch expired before this request was done.")


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    """That of its first job, if it has any."""
    custom_id: str | None
    call: Call | CeleriacError | Mistake
    jobs: list[tuple[str, Submission]] = field(default_factory=list)


def read_request(batch: Batch, spec: ModelSpec, line: Line) -> Request:
    request_id = _job_id(batch, line, 0)
    if line.mistake:
        return Request(request_id, line.custom_id, line.mistake)
    try:
        call = read_call(batch.endpoint, line.body)
        submissions = call.submissions(find_model(call.model, {spec.name: spec}))
    except Exception as error:
        return Request(request_id, line.custom_id, _as_result(error))
    from_batch: dict[str, Any] = {
        "priority": "low",
        "in_batch": True,
        "request_id": request_id,
        "caller": batch.caller,
        "weight": batch.weight,
        "max_queued": batch.max_queued,
        "metadata": {"batch_id": batch.id, "line": line.number},
    }
    jobs = [
        (_job_id(batch, line, n), replace(it, **from_batch)) for n, it in enumerate(submissions)
    ]
    return Request(request_id, line.custom_id, call, jobs)


def add_result(part: Part, request: Request, ends: Sequence[JobEnd], stop: Mistake | None) -> None:
    """`stop` is why the batch has stopped early, if it has."""
    outcome = _outcome(request.call, ends, stop)
    result: dict[str, Any] = {
        "id": "batch_req_" + request.id.replace("-", ""),
        "custom_id": request.custom_id,
        "response": None,
        "error": None,
    }
    if isinstance(outcome, Mistake):
        result["error"] = {"code": outcome.code, "message": outcome.message}
    else:
        status = 200 if isinstance(outcome, dict) else status_of(outcome)
        body = outcome if isinstance(outcome, dict) else envelope(outcome)
        result["response"] = {"status_code": status, "request_id": request.id, "body": body}
    text = msgspec.json.encode(result) + b"\n"
    if isinstance(outcome, dict):
        usage = outcome["usage"]
        read = usage.get("prompt_tokens") or usage.get("input_tokens", 0)
        part.output += text
        part.completed += 1
        part.input_tokens += read
        part.output_tokens += usage["total_tokens"] - read
    else:
        part.error += text
        part.failed += 1


def _outcome(
    call: Call | CeleriacError | Mistake, ends: Sequence[JobEnd], stop: Mistake | None
) -> dict[str, Any] | CeleriacError | Mistake:
    if not isinstance(call, Call):
        return call
    jobs = []
    for end in ends:
        if isinstance(end, CeleriacError):
            return end
        if end is None or (stop and end.record.status == "canceled"):
            assert stop
            return stop
        jobs.append(end)
    try:
        return call.answer(jobs)
    except Exception as error:
        return _as_result(error)


def _as_result(error: Exception) -> CeleriacError:
    """A gateway would answer 500. To raise it would stop the batch at this line for ever."""
    if isinstance(error, CeleriacError):
        return error
    return JobFailed("server_error", f"The request failed with {type(error).__name__}.")


def _job_id(batch: Batch, line: Line, index: int) -> str:
    noise = hashlib.blake2b(f"{batch.id} {line.number} {index}".encode(), digest_size=8)
    return uuid7(int(batch.created_at * 1000), 0, noise.digest())
