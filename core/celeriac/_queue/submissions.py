"""Turns what a caller asks for into what `lua/enqueue.lua` takes. Pure."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from celeriac import _messages as messages
from celeriac import _values as values
from celeriac._cluster import ModelSpec
from celeriac._cost import BYTES_PER_TOKEN, Cost
from celeriac._jobs import LEVELS, JobFile, Priority, Record, step_limit
from celeriac.errors import TooLarge

# Reading eight tokens costs about as much as generating one.
_INPUT_BYTES_PER_STEP = 8 * BYTES_PER_TOKEN
# Start tags are integers, so a step is charged finely enough to be divided by any weight.
_CHARGE_PER_STEP = 1000
# A limit is allowed for apart, and a seed changes which answer is drawn but not how long they are.
_NOT_DIGESTED = {"max_new_tokens", "max_length", "seed"}


@dataclass(slots=True)
class Submission:
    model: str
    input: msgspec.Raw
    params: dict[str, Any] = field(default_factory=dict)
    priority: Priority | None = None
    """None stands for normal."""
    deadline_s: float | None = None
    webhook: str | None = None
    metadata: dict[str, Any] | None = None
    idempotency_key: str | None = None
    caller: str | None = None
    weight: int = 1
    max_queued: int | None = None
    parent: Record | None = None
    """The run that this is a step of."""
    streamed: bool = False
    """Whether the job keeps a log of events."""
    takes_file: bool = False
    """Whether the caller can take an output that is in the file store."""
    in_batch: bool = False
    files: list[JobFile] = field(default_factory=list)
    """What the input's references stand for."""
    from_stock: bool = False
    trace: dict[str, str] | None = None
    request_id: str | None = None
    """Shared by the jobs of one request, which a canary gets all or none of."""
    on_stored: Callable[["Submission"], None] | None = None
    """Is called once `input` and `params` are no longer needed, before any wait for the job."""


class EnqueueRequest(msgspec.Struct, omit_defaults=True):
    """`max_load` and `is_tight` are the job's `admission.Allowance`."""

    charge: int
    max_jobs: int
    max_bytes: int
    max_queued: int | None = None
    max_load: int | None = None
    is_tight: bool = False
    idempotency_key: str | None = None
    digest: str | None = None
    upload: str | None = None
    """The name that a large payload was uploaded under."""


def prepare(
    job_id: str, submission: Submission, spec: ModelSpec, cost: Cost | None, now: float
) -> tuple[Record, EnqueueRequest, bytes]:
    """Gives the job's record, the request to queue it, and its payload."""
    payload, parent = messages.encode(submission.input, submission.params), submission.parent
    if len(payload) > spec.max_bytes and parent is None:
        raise TooLarge(f"The job is larger than the whole queue of {spec.name} (queue.max_bytes).")
    record = Record(
        job_id,
        spec.name,
        LEVELS[submission.priority or "normal"],
        len(payload),
        created_at=round(now, 6),
        step_limit=step_limit(submission.params) or spec.step_limit,
        params_digest=_params_digest(submission.params) if cost and cost.lengths else 0,
        caller=submission.caller,
        weight=submission.weight,
        webhook=submission.webhook,
        in_batch=submission.in_batch,
        streamed=submission.streamed,
        input_files=submission.files,
        from_stock=submission.from_stock,
        trace=submission.trace,
    )
    if spec.name != submission.model:
        record.canary_of = submission.model
    if submission.metadata is not None:
        record.metadata = msgspec.json.encode(submission.metadata).decode()
    if parent:
        record.parent, record.depth, record.deadline_at = (
            parent.id,
            parent.depth + 1,
            parent.deadline_at,
        )
        record.caller, record.weight = parent.caller, parent.weight
        record.nested = spec.runtime == "pipeline"
    elif deadline_s := submission.deadline_s or (None if record.in_batch else spec.deadline_s):
        record.deadline_at = record.created_at + deadline_s
    request = EnqueueRequest(
        charge(record, cost), spec.max_jobs, spec.max_bytes, submission.max_queued
    )
    if submission.idempotency_key is not None:
        request.idempotency_key = _digest((submission.caller, submission.idempotency_key))
        request.digest = _request_digest(submission)
    return record, request, payload


def charge(record: Record, cost: Cost | None) -> int:
    """What a job adds to its key's finish tag: an estimate of its work, over the key's weight."""
    lengths = cost.price(record.demand).lengths if cost else (record.step_limit or 1,)
    work = sum(lengths) / len(lengths) + record.size / _INPUT_BYTES_PER_STEP
    return max(1, round(work * _CHARGE_PER_STEP / record.weight))


def by_content(submission: Submission) -> Any:
    """The input with each file's digest for its id, as a file that is sent again has a new id."""
    input = values.decode(submission.input)
    if not (digests := {file.id: file.digest for file in submission.files}):
        return input
    return values.with_files(input, lambda id: values.file_reference(digests.get(id) or id))


def _params_digest(params: dict[str, Any]) -> int:
    shaping = {name: value for name, value in params.items() if name not in _NOT_DIGESTED}
    return int(_digest(shaping)[:8], 16) if shaping else 0


def _request_digest(submission: Submission) -> str:
    # Decoded and sorted, so that a client's spacing and key order don't matter.
    request = [
        submission.model,
        by_content(submission),
        submission.params,
        submission.priority or "normal",
        submission.deadline_s,
        submission.webhook,
    ]
    # Only when it is there, so that digests that were stored before it existed still match.
    return _digest(request if submission.metadata is None else [*request, submission.metadata])


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]
