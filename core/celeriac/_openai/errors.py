"""Celeriac's errors in OpenAI's terms."""

from typing import TypedDict

from celeriac._http_status import COMPATIBLE_STATUS_OF
from celeriac.errors import CeleriacError, InvalidRequest, UnknownModel

_STATUS_OF = COMPATIBLE_STATUS_OF | {"not_found": 404}
_TYPE_OF = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_CODES = {"unknown_model": "model_not_found", "unauthorized": "invalid_api_key"}


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Envelope(TypedDict):
    """An error of OpenAI's routes."""

    error: Error


class BadField(InvalidRequest):
    """A mistake in one field of a request. `param` is its path, such as `messages[0].role`."""

    def __init__(self, param: str | None, message: str, code: str = InvalidRequest.code) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class NotFound(CeleriacError):
    code = "not_found"


def unsupported(param: str, what: str = "", remedy: str = "") -> BadField:
    """`what` is the field's value, where other values are supported."""
    subject = f"'{param}': {what:.80}" if what else f"'{param}'"
    return BadField(param, f"{subject} is not supported. {remedy}".strip(), "unsupported_parameter")


def status_of(error: CeleriacError) -> int:
    return 400 if isinstance(error, InvalidRequest) else _STATUS_OF.get(error.code, 500)


def envelope(error: CeleriacError) -> Envelope:
    status = status_of(error)
    usual_type = "server_error" if status >= 500 else "invalid_request_error"
    usual_param = "model" if isinstance(error, UnknownModel) else None
    return {
        "error": {
            "message": str(error).encode(errors="replace").decode(),
            "type": _TYPE_OF.get(status, usual_type),
            "param": error.param if isinstance(error, BadField) else usual_param,
            "code": _OPENAI_CODES.get(error.code, error.code),
        }
    }
