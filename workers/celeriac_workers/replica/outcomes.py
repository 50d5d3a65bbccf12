"""Between the queue's messages and outcomes, and a runtime's requests and results."""

import logging
from typing import Any

from celeriac import messages, values
from celeriac.errors import CeleriacError, InvalidInput
from celeriac.jobs import JobError, Record, Usage
from celeriac.store.leases import Outcome
from celeriac_workers.replica.batcher import WrongOutputs
from celeriac_workers.runtimes.base import Answer, Request, Result

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 2000


def open_job(
    record: Record, message: bytes, defaults: dict[str, Any], now: float
) -> tuple[Request, bool] | Outcome:
    """Gives the request and whether a canvas goes on from it, or the outcome if it can't run."""
    try:
        task = messages.decode(message)
        if task.expires_at is not None and task.expires_at <= now:
            return Outcome(
                record.id, "expired", error=JobError("expired", "The task expired before it ran.")
            )
        if task.not_before is not None and task.not_before > now:
            return Outcome(record.id, "deferred", until_at=task.not_before)
        input, params = values.decode(task.input), defaults | task.params
        return Request(record.id, input, params, record.caller), task.has_canvas
    except InvalidInput as error:
        return failed(record.id, error.code, str(error))


def outcome_of(result: Result, version: str | None, has_canvas: bool) -> Outcome:
    if isinstance(result, Answer):
        try:
            output = values.encode(result.output).decode()
        except Exception as error:
            return failed(result.id, "model_error", f"The output is not JSON: {error}", version)
        return Outcome(
            result.id,
            "succeeded",
            output=output,
            batch_size=result.batch_size,
            model_version=version,
            warnings=result.warnings or None,
            usage=Usage(*result.usage) if result.usage else None,
            ends_canvas=not has_canvas,
        )
    if isinstance(result.error, InvalidInput):
        return failed(result.id, result.error.code, str(result.error), version)
    log.error(
        "Job %s failed in its model.", result.id, exc_info=result.error, extra={"job": result.id}
    )
    return failed(result.id, "model_error", describe(result.error), version)


def failed(job_id: str, code: str, message: str, version: str | None = None) -> Outcome:
    return Outcome(
        job_id,
        "failed",
        error=JobError(_printable(code), _printable(message)),
        model_version=version,
    )


def describe(error: BaseException) -> str:
    is_ours = isinstance(error, CeleriacError | WrongOutputs)
    return _printable(str(error) if is_ours else f"{type(error).__name__}: {error}")


def _printable(message: str) -> str:
    return message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
