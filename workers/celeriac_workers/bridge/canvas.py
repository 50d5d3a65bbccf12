"""Carries a stock client's chain, chord or link on from a job's outcome, by Celery's own code."""

import base64
import json
from typing import Any

from celery import states
from celery.app.task import Context
from celery.app.trace import build_tracer

_TASK_NAME = "celeriac.outcome"


def continue_canvas(app: Any, entry: bytes, message: bytes) -> None:
    """It may run twice for one job: the next tasks have fixed ids, and a second copy is dropped."""
    request = _request(message)
    if request is None:
        return
    meta = app.backend.decode_result(entry)
    if meta["status"] != states.SUCCESS:
        app.backend.mark_as_failure(
            request["id"],
            meta["result"],
            request=Context(request),
            state=meta["status"],
            call_errbacks=meta["status"] == states.FAILURE,
        )
        return
    task = app.task(name=_TASK_NAME, lazy=False, shared=False)(_given)
    trace = build_tracer(_TASK_NAME, task, app=app, propagate=True)
    trace(request["id"], (meta["result"],), {}, request | {"ignore_result": True})


def _given(output: Any) -> Any:
    return output


def _request(message: bytes) -> dict[str, Any] | None:
    """The request as a stock worker would build it, or None if nothing follows the job."""
    try:
        envelope = json.loads(message)
        _, _, canvas = json.loads(base64.b64decode(envelope["body"]))
        if not any(canvas.values()):
            return None
        properties = envelope["properties"]
        delivery = properties["delivery_info"] | {"priority": properties.get("priority")}
        return {**envelope["headers"], **canvas, "delivery_info": delivery}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
