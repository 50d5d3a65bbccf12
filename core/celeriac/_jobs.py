"""A job as Redis records it, and as callers see it."""

import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from celeriac._cost import Demand

Status = Literal["queued", "running", "succeeded", "failed", "canceled", "expired"]
Priority = Literal["high", "normal", "low"]

LEVELS: dict[Priority, int] = {"high": 1, "normal": 2, "low": 3}
"""Which of kombu's four lists a priority uses. Only stock clients reach the fourth."""

NULL = msgspec.Raw(b"null")
_MAX_PROGRESS_LENGTH = 500


class JobError(msgspec.Struct):
    code: str
    message: str


class Usage(msgspec.Struct):
    """The tokens that a model read and generated for a job."""

    input_tokens: int
    output_tokens: int


class Progress(msgspec.Struct):
    """What a model last said of its work on a job."""

    fraction: float | None
    message: str | None


class JobFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file that a job's input or output refers to."""

    id: str
    owner: str | None = None
    filename: str = ""
    size: int = 0
    digest: str = ""
    """Of its content, if that is known."""


class StepRecord(msgspec.Struct, omit_defaults=True):
    """What a pipeline's record keeps of one of its steps."""

    id: str
    model: str
    status: Status
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None


class Record(msgspec.Struct, omit_defaults=True):
    """A job's state, in Redis and in history. Times are Unix seconds on Redis's clock."""

    id: str
    model: str
    level: int
    size: int
    """The bytes of its payload: its input and params."""
    status: Status = "queued"
    created_at: float = 0
    deadline_at: float | None = None
    started_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None
    step_limit: int | None = None
    """The most tokens that a generator may produce for it, if that is known."""
    params_digest: int = 0
    """Equal for jobs whose answers are likely to be of like length."""
    caller: str | None = None
    """The name of the API key that it came with."""
    weight: int = 1
    metadata: str | None = None
    """The caller's own JSON object."""
    webhook: str | None = None
    reply_to: str | None = None
    """The listener of the process that queued it and waits for it."""
    streamed: bool = False
    """It keeps a log of events."""
    has_log: bool = False
    """An earlier claim may have written to that log."""
    trace: dict[str, str] | None = None
    """The `traceparent` and `tracestate` of the span that sent it, if that was sampled."""

    stock: bool = False
    """A stock Celery client sent it."""
    revoked: bool = False
    """That client revoked it before any replica had seen it."""
    from_stock: bool = False
    """It is a retry of such a job, so its input has that client's tagged values."""
    stored: bool = False
    """Its payload is under a key of its own."""
    input_file: str | None = None
    """Its payload is in the file store."""
    takes_file: bool = False
    """Its output may go there too."""
    output_file: str | None = None
    output_size: int = 0
    output_has_text: bool = False
    """That file has a `text`, which readers of the job's events must be given."""
    input_files: list[JobFile] = []
    """What the `{"$file": ID}` in its input stand for, where its sender has looked them up."""
    output_files: list[JobFile] = []

    in_batch: bool = False
    """A keeper queued it for an OpenAI batch, under an id that it may use again."""

    canary_of: str | None = None
    """The model that its caller asked for, if that one's canary took it."""

    parent: str | None = None
    """The pipeline's job that it is a step of."""
    depth: int = 0
    nested: bool = False
    """It is a step that is a run of a pipeline itself."""
    steps: list[StepRecord] | None = None

    attempts: int = 0
    yields: int = 0
    """How often it has given its place to a high job."""
    strikes: int = 0
    """The processes that it ended while it ran alone."""
    losses: int = 0
    """The workers that were lost while they held it."""
    suspect: bool = False
    """It may be what ends processes, so it is claimed alone."""

    batch_size: int | None = None
    run_share_s: float = 0
    """Its share of its replicas' time, which the jobs that ran together divide equally."""
    model_version: str | None = None
    warnings: list[str] = []
    usage: Usage | None = None
    progress: Progress | None = None
    error: JobError | None = None

    @property
    def deadline_s(self) -> float | None:
        return self.deadline_at and round(self.deadline_at - self.created_at, 6)

    @property
    def demand(self) -> Demand:
        return Demand(self.size, self.step_limit, self.params_digest)


class Ended(msgspec.Struct):
    """A job in a final state."""

    record: Record
    output: msgspec.Raw = NULL
    tagged_output: bytes = b""
    """The output as a Celery client reads it, if that differs."""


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
    # The defaults let a client read the jobs of a gateway from before these members.
    usage: Usage | None = None
    caller: str | None = None
    metadata: dict[str, Any] | None = None
    progress: Progress | None = None
    steps: list[Step] | msgspec.UnsetType = msgspec.UNSET


class _Entry(msgspec.Struct):
    result: msgspec.Raw = NULL
    celeriac: Record | None = None
    output: msgspec.Raw = msgspec.Raw()
    """Only where `result` has a Celery client's tagged values."""


decode_record = msgspec.json.Decoder(Record).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode


class _Output(msgspec.Struct):
    text: str | None = None


def output_text(output: bytes | msgspec.Raw) -> str | None:
    try:
        return msgspec.json.decode(output, type=_Output).text
    except msgspec.ValidationError:
        return None


def decode_entry(entry: bytes) -> Ended | None:
    """Read an entry of Celery's result backend. Gives None for one that is not a job's."""
    try:
        decoded = _decode_entry(entry)
    except msgspec.DecodeError:
        return None
    if decoded.celeriac is None:
        return None
    if decoded.celeriac.error:
        return Ended(decoded.celeriac)
    if decoded.output:
        return Ended(decoded.celeriac, decoded.output, bytes(decoded.result))
    return Ended(decoded.celeriac, decoded.result)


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
        caller=record.caller,
        metadata=msgspec.json.decode(record.metadata) if record.metadata else None,
        progress=record.progress,
        steps=_steps(record.steps) if record.steps else msgspec.UNSET,
    )


def new_progress(fraction: float | None, message: str | None) -> Progress:
    """Takes NumPy's numbers too, and a sum of steps that has come out a little over 1."""
    if fraction is not None and not 0 <= (fraction := round(float(fraction), 6)) <= 1:
        raise ValueError(f"progress takes a fraction from 0 to 1, not {fraction:g}")
    if message is not None:
        message = str(message)[:_MAX_PROGRESS_LENGTH].encode(errors="replace").decode()
    return Progress(fraction, message)


def outline(step: Record) -> StepRecord:
    return StepRecord(
        step.id, step.model, step.status, step.created_at, step.started_at, step.finished_at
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
