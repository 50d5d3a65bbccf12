"""The client's own errors, and the gateway's answers as documents or exceptions. Pure."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from celeriac import errors
from celeriac._jobs import Job
from celeriac.errors import CeleriacError, Refused, RetryLater, TooLarge

T = TypeVar("T")


class GatewayUnreachable(CeleriacError):
    """No answer came from the gateway, or a proxy answered that it is away."""

    code = "gateway_unreachable"
    retry_after_s = 0.0


class UnexpectedAnswer(CeleriacError):
    """What answered is not a working gateway."""

    code = "unexpected_answer"


class WaitTimeout(CeleriacError, TimeoutError):
    """`timeout_s` ran out. The job goes on, under `job_id`."""

    code = "wait_timeout"
    job_id: str


class StreamRestarted(CeleriacError):
    """The text so far is not that of the job's output. The job goes on, under `job_id`."""

    code = "stream_restarted"
    job_id: str


class _Problem(msgspec.Struct):
    code: str
    detail: str
    job: Job | None = None
    limit: str | None = None
    eta_s: float | None = None


class _OpenAIError(msgspec.Struct):
    code: str
    message: str


class _OpenAIEnvelope(msgspec.Struct):
    """How `/v1/files` answers with an error."""

    error: _OpenAIError


_CLASS_OF = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, CeleriacError) and "code" in vars(kind)
}
_CODE_OF_OPENAI = {"invalid_api_key": "unauthorized", "not_found": "unknown_file"}
_COME_BACK = {429, 502, 503, 504}


def read_answer(kind: type[T], url: str, status: int, headers: Mapping[str, str], body: bytes) -> T:
    """Gives the document of an answer, or raises its error. A job that failed is a document."""
    try:
        if status in (200, 202):
            return msgspec.json.decode(body, type=kind)
        problem = _problem(body)
    except ValueError:
        raise _foreign(url, status, _retry_after_s(headers)) from None
    if isinstance(problem.job, kind):
        return problem.job
    if problem.code == "not_found":
        raise UnexpectedAnswer(f"The gateway has no such route under {url}. Check the URL's path.")
    raise _ours(problem, status, _retry_after_s(headers))


def _problem(body: bytes) -> _Problem:
    try:
        return msgspec.json.decode(body, type=_Problem)
    except msgspec.ValidationError:
        error = msgspec.json.decode(body, type=_OpenAIEnvelope).error
        return _Problem(_CODE_OF_OPENAI.get(error.code, error.code), error.message)


def _retry_after_s(headers: Mapping[str, str]) -> float:
    header = headers.get("Retry-After", "")
    return float(header) if header.isdecimal() else 0.0


def _ours(problem: _Problem, status: int, retry_after_s: float) -> CeleriacError:
    kind = _CLASS_OF.get(problem.code, RetryLater if status in _COME_BACK else CeleriacError)
    # The constructors compose a message, and here the gateway has done that already.
    error = kind.__new__(kind)
    error.args, error.code = (problem.detail,), problem.code
    if isinstance(error, RetryLater):
        error.retry_after_s = retry_after_s
    if isinstance(error, Refused):
        error.limit, error.eta_s = problem.limit or problem.code, problem.eta_s
    return error


def _foreign(url: str, status: int, retry_after_s: float) -> CeleriacError:
    if status == 413:
        return TooLarge(f"The request is too large for the proxy at {url}.")
    if status in _COME_BACK:
        error = GatewayUnreachable(f"The gateway behind {url} can't be reached: HTTP {status}.")
        error.retry_after_s = retry_after_s
        return error
    return UnexpectedAnswer(f"{url} did not answer as a Celeriac gateway does: HTTP {status}.")
