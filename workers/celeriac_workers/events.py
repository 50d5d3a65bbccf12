"""A job as Celery's task events, which make Flower's rows. They hold no input and no output."""

import time
from typing import Any

from celeriac._jobs import JobError, Record
from celeriac._messages import task_name

Event = dict[str, Any]


def begun(record: Record) -> list[Event]:
    received = {
        "type": "task-received",
        "uuid": record.id,
        "timestamp": record.created_at,
        "name": task_name(record.model),
        "parent_id": record.parent,
        "args": "",
        "kwargs": "",
        "retries": max(0, record.attempts - 1),
    }
    return [received, {"type": "task-started", "uuid": record.id, "timestamp": record.started_at}]


def ended(record: Record, status: str, error: JobError | None) -> Event:
    now = time.time()
    event = {"uuid": record.id, "timestamp": now}
    if status == "succeeded":
        return event | {
            "type": "task-succeeded",
            "result": "",
            "runtime": now - (record.started_at or now),
        }
    if status == "deferred":
        return event | {"type": "task-retried", "exception": "countdown"}
    if status == "failed" and error:
        # Only the code: a model's message may quote its input.
        return event | {"type": "task-failed", "exception": error.code}
    return event | {"type": "task-revoked", "expired": status == "expired"}
