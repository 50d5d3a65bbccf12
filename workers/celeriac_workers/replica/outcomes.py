"""Between the queue's jobs and outcomes, and a runtime's requests and results."""

import logging
from typing import Any

from celeriac import _messages as messages
from celeriac import _values as values
from celeriac._jobs import JobError, Usage
from celeriac._queue.consumer import Claimed
from celeriac._queue.settlements import CANCELED, EXPIRED, Outcome
from celeriac.errors import CeleriacError, ConfigError, InvalidInput
from celeriac_workers.replica.batcher import WrongOutputs
from celeriac_workers.runtimes.base import Answer, Interrupted, Request, Result

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 2000
_RETRY_FILE_S = 2.0
_NO_FILE = "The job's input is in a file that its worker can't find. Check CELERIAC_FILES_URL."


def open_job(job: Claimed, defaults: dict[str, Any], now: float) -> Request | Outcome:
    """Gives the request, or the outcome if the job is not to run now."""
    record = job.record
    if record.revoked or (record.deadline_at and record.deadline_at <= now):
        record.attempts, record.started_at, record.batch_size = record.attempts - 1, None, None
        return CANCELED if record.revoked else EXPIRED
    if job.payload is None:
        return Outcome("deferred", until_at=now + _RETRY_FILE_S)
    if record.input_file and not job.payload:
        return failed(ConfigError.code, _NO_FILE)
    try:
        task = messages.decode(job.payload)
        if task.expires_at is not None and task.expires_at <= now:
            return Outcome("expired", JobError("expired", "The task expired before it ran."))
        if task.not_before is not None and task.not_before > now:
            return Outcome("deferred", until_at=task.not_before)
        input, params = values.decode(task.input), defaults | task.params
    except InvalidInput as error:
        return failed(error.code, str(error))
    return Request(record.id, input, params, record.caller)


def outcome_of(result: Result, version: str | None) -> Outcome:
    if isinstance(result, Answer):
        try:
            output = values.encode(result.output)
        except Exception as error:
            return failed("model_error", f"The output is not JSON: {error}", version)
        usage = Usage(*result.usage) if result.usage else None
        return Outcome(
            "succeeded", None, output, result.batch_size, version, result.warnings, usage
        )
    if isinstance(result.error, Interrupted):
        return Outcome("deferred")
    if isinstance(result.error, InvalidInput):
        return failed(result.error.code, str(result.error), version)
    log.error(
        "Job %s failed in its model.", result.id, exc_info=result.error, extra={"job": result.id}
    )
    return failed("model_error", describe(result.error), version)


def failed(code: str, message: str, version: str | None = None) -> Outcome:
    return Outcome("failed", JobError(_printable(code), _printable(message)), model_version=version)


def describe(error: BaseException) -> str:
    is_ours = isinstance(error, CeleriacError | WrongOutputs)
    return _printable(str(error) if is_ours else f"{type(error).__name__}: {error}")


def _printable(message: str) -> str:
    return message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
