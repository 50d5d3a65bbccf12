"""Between the queue's jobs and outcomes, and a runtime's requests and results."""

import logging
from dataclasses import replace
from typing import Any

from celeriac import _messages as messages
from celeriac import _values as values
from celeriac._jobs import JobError, Record, Usage
from celeriac._queue.consumer import Claimed
from celeriac._queue.files import FileStore
from celeriac._queue.settlements import CANCELED, EXPIRED, Outcome
from celeriac.errors import CeleriacError, ConfigError, InvalidInput, StoreUnavailable
from celeriac_workers.bridge import tagged_json
from celeriac_workers.replica.batcher import WrongOutputs
from celeriac_workers.replica.job_files import RETRY_STORE_S, Paths
from celeriac_workers.runtimes.base import Answer, Interrupted, Request, Result

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 2000
_NO_FILE = "The job's input is in a file that its worker can't find. Check CELERIAC_FILES_URL."


def open_job(job: Claimed, defaults: dict[str, Any], now: float) -> Request | Outcome:
    """Gives the request, or the outcome if the job is not to run now."""
    record = job.record
    if record.revoked or (record.deadline_at and record.deadline_at <= now):
        record.attempts, record.started_at, record.batch_size = record.attempts - 1, None, None
        return CANCELED if record.revoked else EXPIRED
    if job.payload is None:
        return Outcome("deferred", until_at=now + RETRY_STORE_S)
    if record.input_file and not job.payload:
        return failed(ConfigError.code, _NO_FILE)
    try:
        task = messages.decode(job.payload)
        if task.expires_at is not None and task.expires_at <= now:
            return Outcome("expired", JobError("expired", "The task expired before it ran."))
        if task.not_before is not None and task.not_before > now:
            return Outcome("deferred", until_at=task.not_before)
        input, params = _arguments(task, record.stock or record.from_stock)
    except InvalidInput as error:
        return failed(error.code, str(error))
    return Request(record.id, input, defaults | params, record.caller)


def _arguments(task: messages.Task, is_stock: bool) -> tuple[Any, dict[str, Any]]:
    if is_stock and tagged_json.TAG in (both := messages.encode(task.input, task.params)):
        input, params = values.decode(both, tagged_json.loads)
        return input, params
    return values.decode(task.input), task.params


def has_files(job: Claimed) -> bool:
    """Whether its input may have any. A Celery message has its input in base64."""
    payload = job.payload or b""
    return values.may_have_files(messages.decode(payload).input if job.record.stock else payload)


def unfetched(error: CeleriacError, now: float) -> Outcome:
    """For a job whose input has a file that could not be fetched."""
    if isinstance(error, StoreUnavailable):
        return Outcome("deferred", until_at=now + RETRY_STORE_S)
    return failed(error.code, str(error))


def outcome_of(
    result: Result, version: str | None, paths: Paths | None = None, is_stock: bool = False
) -> Outcome:
    """`paths` gathers the files of the output, for `with_files_stored`."""
    if isinstance(result, Answer):
        try:
            output, tagged = _encoded(result.output, paths, is_stock)
        except Exception as error:
            return failed("model_error", f"The output is not JSON: {error}", version)
        usage = Usage(*result.usage) if result.usage else None
        outcome = Outcome(
            "succeeded", None, output, result.batch_size, version, result.warnings, usage
        )
        outcome.tagged_output = tagged
        return outcome
    if isinstance(result.error, Interrupted):
        return Outcome("deferred")
    if isinstance(result.error, InvalidInput):
        return failed(result.error.code, str(result.error), version)
    log.error(
        "Job %s failed in its model.", result.id, exc_info=result.error, extra={"job": result.id}
    )
    return failed("model_error", describe(result.error), version)


def _encoded(output: Any, paths: Paths | None, is_stock: bool) -> tuple[bytes, bytes]:
    """For HTTP, and for a Celery client if that differs."""
    convert = None if paths is None else paths.convert
    plain = values.encode(output, convert)
    if not is_stock:
        return plain, b""
    tagged = values.encode(output, lambda it: tagged_json.tagged(convert(it) if convert else it))
    return plain, b"" if tagged == plain else tagged


def with_files_stored(
    outcome: Outcome, paths: Paths, store: FileStore | None, job: Record
) -> Outcome:
    """It blocks, and raises StoreUnavailable."""
    if outcome.status != "succeeded":
        return outcome
    try:
        return replace(outcome, files=paths.store(store, job.caller))
    except StoreUnavailable:
        raise
    except CeleriacError as error:
        message = f"A file of the output can't be stored. {error}"
        log.error(
            "Job %s failed. %s", job.id, message, exc_info=error.__cause__, extra={"job": job.id}
        )
        return failed("model_error", message, outcome.model_version)


def failed(code: str, message: str, version: str | None = None) -> Outcome:
    return Outcome("failed", JobError(_printable(code), _printable(message)), model_version=version)


def describe(error: BaseException) -> str:
    is_ours = isinstance(error, CeleriacError | WrongOutputs)
    return _printable(str(error) if is_ours else f"{type(error).__name__}: {error}")


def _printable(message: str) -> str:
    return message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
