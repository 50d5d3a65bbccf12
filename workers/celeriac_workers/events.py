"""A job as Celery's task events, which make Flower's rows. They hold no input and no output.

An event's `timestamp` is left to its sender, since Celery takes an old one for a wrong clock. The
job's own times go in the fields that Celery would fill from it.
"""

import re
import time
from typing import Any

from celeriac._jobs import JobError, Record
from celeriac._messages import task_name

Event = dict[str, Any]

_EXCEPTION_CLASS = re.compile(r"([A-Za-z_]\w{0,79}): ", re.ASCII)


def received(record: Record) -> Event:
    return {
        "type": "task-received",
        "uuid": record.id,
        "received": record.created_at,
        "name": task_name(record.model),
        "parent_id": record.parent,
        "args": "",
        "kwargs": "",
        "retries": max(0, record.attempts - 1),
    }


def begun(record: Record) -> list[Event]:
    started = {"type": "task-started", "uuid": record.id, "started": record.started_at}
    return [received(record), started]


def ended(record: Record, status: str, error: JobError | None) -> Event:
    at = record.finished_at or time.time()
    event = {"uuid": record.id}
    if status == "succeeded":
        runtime = max(0, at - record.started_at) if record.started_at else None
        return event | {"type": "task-succeeded", "succeeded": at, "result": "", "runtime": runtime}
    if status == "deferred":
        return event | {"type": "task-retried", "retried": at}
    if status == "failed":
        return event | {
            "type": "task-failed",
            "failed": at,
            "exception": _exception(error),
            "traceback": _where_to_read(record.id),
        }
    is_expired = status == "expired"
    return event | {
        "type": "task-revoked",
        "revoked": at,
        "expired": is_expired,
        "exception": status,
    }


def _exception(error: JobError | None) -> str:
    """Never the message, which may quote the input."""
    if error is None:
        return "failed"
    match = _EXCEPTION_CLASS.match(error.message) if error.code == "model_error" else None
    return f"{match[1]} ({error.code})" if match else error.code


def _where_to_read(job_id: str) -> str:
    return (
        "An error's message may quote the input, so it is not shown here. To read it:\n\n"
        f"    celeriac jobs show {job_id}\n\n"
        "If the model raised an exception, the worker's log has its traceback under that id."
    )
