"""From a job's outcome to what the scripts store: its result entry, and what follows it. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from celeriac._jobs import JobError, JobFile, Record, StepRecord, Usage, outline
from celeriac._usage import usage_of

SMALL_ENTRY_BYTES = 2048

_CELERY_STATES = {"succeeded": "SUCCESS", "failed": "FAILURE"}
_encode = msgspec.json.Encoder().encode
pack_record = msgspec.msgpack.Encoder().encode


@dataclass(slots=True)
class Outcome:
    status: Literal["succeeded", "failed", "canceled", "expired", "deferred"]
    error: JobError | None = None
    output: bytes = b"null"
    """JSON."""
    batch_size: int | None = None
    model_version: str | None = None
    warnings: Sequence[str] = ()
    usage: Usage | None = None
    steps: list[StepRecord] | None = None
    """Only for a pipeline's run."""
    until_at: float | None = None
    """When a deferred job is due."""
    files: Sequence[JobFile] = ()
    """Those that the output refers to."""
    tagged_output: bytes = b""
    """The output as a Celery client reads it, if that differs."""


CANCELED = Outcome("canceled", JobError("canceled", "The job was canceled."))
ABANDONED = Outcome(
    "canceled", JobError("canceled", "The run that this step belongs to has ended.")
)
EXPIRED = Outcome("expired", JobError("expired", "The deadline passed before the job was done."))


class Settlement(msgspec.Struct, omit_defaults=True):
    """What `lua/lib/settle.lua` needs to know of a job, so that it need not read the record."""

    id: str
    model: str
    token: str | None
    sample: str | None = None
    """For the metrics. Without one, the job goes back to its queue."""
    reply_to: str | None = None
    failed: bool = False
    stored: bool = False
    webhook: bool = False
    streamed: bool = False
    has_progress: bool = False
    continues: bool = False
    """Whether a Celery canvas may go on from it."""
    deadline_level: int | None = None
    parent: str | None = None
    outline: str | None = None
    may_have_steps: bool = False
    ttl_ms: int | None = None
    """For a result that stays out of history."""
    usage: str | None = None
    """A `JobUsage`, for a job whose entry may be gone when the keeper comes to count it."""
    upload: str | None = None
    """The name that its entry was uploaded under."""
    large_size: int | None = None
    """The entry's bytes, if the keeper can't take them for small."""
    until_at: float | None = None


class _Entry(msgspec.Struct):
    """An entry of Celery's result backend."""

    status: str
    result: Any
    traceback: None
    children: tuple[()]
    date_done: datetime
    task_id: str
    celeriac: Record | msgspec.UnsetType
    output: msgspec.Raw | msgspec.UnsetType = msgspec.UNSET


def finished(
    record: Record,
    outcome: Outcome,
    now: float,
    token: str | None = None,
    ttl_s: float | None = None,
) -> tuple[Settlement, bytes]:
    """Gives the settlement and the result entry. The record is brought to its final state.

    With `ttl_s`, a success stays out of history.
    """
    assert outcome.status != "deferred"
    reply_to, record.reply_to, record.takes_file = record.reply_to, None, False
    record.status, record.error, record.finished_at = outcome.status, outcome.error, round(now, 6)
    record.batch_size = outcome.batch_size or record.batch_size
    record.model_version, record.usage = outcome.model_version, outcome.usage
    record.warnings, record.steps = list(outcome.warnings), outcome.steps or None
    record.output_files = list(outcome.files)
    sample = f"{record.model} {record.status}"
    if record.status == "succeeded" and record.started_at:
        queue_us, run_us = (
            (record.started_at - record.created_at) * 1e6,
            (now - record.started_at) * 1e6,
        )
        sample = f"{sample} {queue_us:.0f} {run_us:.0f} {record.batch_size}"
        if record.usage or record.first_token_at:
            sample += _token_figures(record, now)
    settlement = Settlement(
        record.id,
        record.model,
        token,
        sample,
        reply_to,
        failed=record.status == "failed",
        stored=record.stored,
        webhook=record.webhook is not None,
        streamed=record.streamed,
        has_progress=record.progress is not None,
        continues=record.stock,
        deadline_level=record.level if record.deadline_at else None,
        parent=record.parent,
        outline=_encode(outline(record)).decode() if record.parent else None,
        may_have_steps=outcome.steps is not None,
    )
    if ttl_s is not None and record.status == "succeeded":
        settlement.ttl_ms = math.ceil(ttl_s * 1000)
    if settlement.ttl_ms is not None or record.stock:  # A Celery client may forget its result.
        settlement.usage = _encode(usage_of(record)).decode()
    entry = result_entry(record.id, outcome, now, record)
    settlement.large_size = len(entry) if len(entry) > SMALL_ENTRY_BYTES else None
    return settlement, entry


def requeued(record: Record, token: str, until_at: float | None = None) -> tuple[Settlement, bytes]:
    """Gives the settlement and the record for a job that goes back to the front of its queue."""
    waiting = msgspec.structs.replace(record, status="queued", started_at=None, batch_size=None)
    waiting.has_log, waiting.progress = record.streamed, None
    return Settlement(record.id, record.model, token, until_at=until_at), pack_record(waiting)


def result_entry(job_id: str, outcome: Outcome, now: float, record: Record | None = None) -> bytes:
    result: Any = msgspec.Raw(outcome.tagged_output or outcome.output)
    if outcome.error and outcome.status == "failed":
        result = _exception("celeriac", "JobFailed", outcome.error.code, outcome.error.message)
    elif outcome.error:
        result = _exception("celery.exceptions", "TaskRevokedError", outcome.status)
    state, date_done = (
        _CELERY_STATES.get(outcome.status, "REVOKED"),
        datetime.fromtimestamp(now, UTC),
    )
    entry = _Entry(state, result, None, (), date_done, job_id, record or msgspec.UNSET)
    if outcome.tagged_output:
        entry.output = msgspec.Raw(outcome.output)
    return _encode(entry)


def _token_figures(record: Record, now: float) -> str:
    """The end of a sample, as `metrics.sum_up` reads it."""
    usage = record.usage or Usage(0, 0)
    figures = f" {usage.input_tokens} {usage.output_tokens}"
    if record.first_token_at:
        figures += f" {(record.first_token_at - record.created_at) * 1e6:.0f}"
        if usage.output_tokens > 1:
            figures += f" {(now - record.first_token_at) * 1e6 / (usage.output_tokens - 1):.0f}"
    return figures


def _exception(module: str, name: str, *args: str) -> dict[str, Any]:
    return {"exc_module": module, "exc_type": name, "exc_message": args}
