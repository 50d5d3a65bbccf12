"""A job as Redis records it, and as callers see it."""

import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

Status = Literal["queued", "running", "succeeded", "failed", "canceled", "expired"]
Priority = Literal["high", "normal", "low"]

LEVELS: dict[Priority, int] = {"high": 1, "normal": 2, "low": 3}
"""Which of kombu's four lists a priority uses. Only stock clients reach the fourth."""

NULL = msgspec.Raw(b"null")


class JobError(msgspec.Struct):
    code: str
    message: str


class Usage(msgspec.Struct):
    """The tokens that a model read and generated for a job."""

    input_tokens: int
    output_tokens: int


class StepRecord(msgspec.Struct, omit_defaults=True):
    """What a pipeline's record keeps of one of its steps."""

    id: str
    model: str
    status: Status
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None


class Record(msgspec.Struct, omit_defaults=True):
    """A job's state, as the scripts keep it. Times are Unix seconds on Redis's clock."""

    id: str
    model: str
    level: int
    size: int
    status: Status = "queued"
    created_at: float = 0
    deadline_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    step_limit: int | None = None
    """The most tokens that a generator may produce for it, if that is known."""
    stock: bool = False
    """Sent by a stock Celery client."""
    stored: bool = False
    """Its whole message is under a key of its own."""
    caller: str | None = None
    """The name of the API key that it came with."""
    parent: str | None = None
    """The pipeline's job that it is a step of."""
    depth: int = 0
    steps: list[StepRecord] | None = None
    webhook: str | None = None
    listeners: list[str] | None = None
    replica: str | None = None
    attempts: int = 0
    suspect: bool = False
    """It was in a process that died, so it is claimed alone."""
    batch_size: int | None = None
    model_version: str | None = None
    warnings: list[str] = []
    usage: Usage | None = None
    error: JobError | None = None


class Ended(msgspec.Struct):
    """A job in a final state."""

    record: Record
    output: msgspec.Raw = NULL


class Timings(msgspec.Struct):
    queued_s: float | None
    run_s: float | None


class Step(msgspec.Struct):
    """A job that a pipeline's run has called for."""

    id: str
    model: str
    status: Status
    created_at: datetime
    timings: Timings


class Job(msgspec.Struct):
    """A job, in any state."""

    id: str
    model: str
    status: Status
    output: msgspec.Raw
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
    # The default lets a client read the jobs of a gateway from before this member.
    usage: Usage | None = None
    steps: list[Step] | msgspec.UnsetType = msgspec.UNSET


class _Entry(msgspec.Struct):
    result: msgspec.Raw = NULL
    celeriac: Record | None = None


decode_record = msgspec.json.Decoder(Record).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode


def decode_entry(entry: bytes) -> Ended | None:
    """Read an entry of Celery's result backend. Gives None for one that is not a job's."""
    try:
        decoded = _decode_entry(entry)
    except msgspec.DecodeError:
        return None
    if decoded.celeriac is None:
        return None
    return Ended(decoded.celeriac, NULL if decoded.celeriac.error else decoded.result)


def document(
    record: Record,
    output: msgspec.Raw = NULL,
    position: int | None = None,
    eta_s: float | None = None,
) -> Job:
    return Job(
        id=record.id,
        model=record.model,
        status=record.status,
        output=output,
        error=record.error,
        attempts=record.attempts,
        position=position,
        eta_s=None if eta_s is None else round(eta_s, 4),
        created_at=datetime.fromtimestamp(record.created_at, UTC),
        finished_at=datetime.fromtimestamp(record.finished_at, UTC) if record.finished_at else None,
        timings=timings(record),
        batch_size=record.batch_size,
        model_version=record.model_version,
        warnings=record.warnings,
        usage=record.usage,
        steps=_steps(record.steps) if record.steps else msgspec.UNSET,
    )


def _steps(steps: list[StepRecord]) -> list[Step]:
    return [
        Step(s.id, s.model, s.status, datetime.fromtimestamp(s.created_at, UTC), timings(s))
        for s in sorted(steps, key=lambda step: (step.created_at, step.id))
    ]


def timings(record: Record | StepRecord) -> Timings:
    return Timings(
        queued_s=_span(record.created_at, record.started_at or record.finished_at),
        run_s=_span(record.started_at, record.finished_at),
    )


def _span(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else max(0.0, round(end - start, 4))


def new_job_id() -> str:
    """A UUIDv7 with sub-millisecond time, so that one process's ids sort as they were made."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    return uuid7(milliseconds, nanoseconds * 4096 // 1_000_000, os.urandom(8))


def uuid7(milliseconds: int, sequence: int, noise: bytes) -> str:
    digits = f"{milliseconds:012x}7{sequence:03x}{int.from_bytes(noise) >> 2 | 1 << 63:016x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def step_limit(params: Mapping[str, Any]) -> int | None:
    """The most decode steps that these params allow, if they say."""
    limit = params.get("max_new_tokens", params.get("max_length"))
    return limit if type(limit) is int and 0 < limit < 2**20 else None
