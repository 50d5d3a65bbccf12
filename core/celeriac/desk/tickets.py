"""Turns what a caller asks for into what the admit script takes. Pure."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from celeriac import messages, values
from celeriac.errors import TooLarge
from celeriac.fleet import ModelSpec
from celeriac.jobs import LEVELS, Priority, Record, step_limit
from celeriac.store.intake import Idempotency, Ticket

# A script holds Redis while it copies a message, so a longer one goes under a key of its own.
_MAX_INLINE_BYTES = 32 * 1024


@dataclass(slots=True)
class Submission:
    model: str
    input: msgspec.Raw
    params: dict[str, Any] = field(default_factory=dict)
    priority: Priority = "normal"
    deadline_s: float | None = None
    webhook: str | None = None
    idempotency_key: str | None = None
    caller: str | None = None
    max_queued: int | None = None
    parent: Record | None = None
    """The run that this is a step of."""


def make_ticket(job_id: str, submission: Submission, spec: ModelSpec) -> tuple[Ticket, str | None]:
    """Also gives the message to store beforehand, if the ticket holds only a stand-in."""
    level = LEVELS[submission.priority]
    message = messages.encode(job_id, spec.name, level, submission.input, submission.params)
    parent = submission.parent
    if len(message) > spec.max_bytes and parent is None:
        raise TooLarge(f"The job is larger than the whole queue of {spec.name} (queue.max_bytes).")
    is_large = len(message) > _MAX_INLINE_BYTES
    record = Record(
        id=job_id,
        model=spec.name,
        level=level,
        size=len(message),
        step_limit=step_limit(submission.params) or spec.step_limit,
        stored=is_large,
        webhook=submission.webhook,
        caller=submission.caller,
    )
    if parent:
        record.parent, record.depth = parent.id, parent.depth + 1
        record.caller, record.deadline_at = parent.caller, parent.deadline_at
    ticket = Ticket(
        job=record,
        message=messages.encode(job_id, spec.name, level) if is_large else message,
        deadline_s=None if parent else submission.deadline_s or spec.deadline_s,
        max_queued=submission.max_queued,
        idempotency=_idempotency(submission),
    )
    return ticket, message if is_large else None


def _idempotency(submission: Submission) -> Idempotency | None:
    if submission.idempotency_key is None:
        return None
    # Decoded and sorted, so that a client's spacing and key order don't matter.
    request = (
        submission.model,
        values.decode(submission.input),
        submission.params,
        submission.priority,
        submission.deadline_s,
        submission.webhook,
    )
    key = (submission.caller, submission.idempotency_key)
    return Idempotency(key=_digest(key), request=_digest(request))


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]
