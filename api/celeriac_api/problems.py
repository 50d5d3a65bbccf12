"""Errors as HTTP: RFC 9457 problem documents, or the shape that another protocol's clients read."""

import math
import re
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from celeriac._http_status import COMPATIBLE_STATUS_OF, STATUS_OF
from celeriac._jobs import Job
from celeriac._openai import BadField
from celeriac.errors import CeleriacError, InvalidRequest, Refused, RetryLater
from celeriac_api.openai import errors as openai_errors

MEDIA_TYPE = "application/problem+json"

_PLAIN_STATUS_OF = COMPATIBLE_STATUS_OF | {"load_failed": 503}
_TORCHSERVE_STATUS_OF = _PLAIN_STATUS_OF | dict.fromkeys(
    ("queue_full", "model_error", "model_crashed", "model_timeout"), 503
)
_TORCHSERVE_TYPES = {
    400: "BadRequestException",
    401: "InvalidKeyException",
    404: "ResourceNotFoundException",
    405: "MethodNotAllowedException",
    408: "RequestTimeoutException",
    413: "RequestTooLargeException",
    429: "TooManyRequestsException",
    503: "ServiceUnavailableException",
    504: "RequestTimeoutException",
}

_PLAIN_PATHS = re.compile(r"/v2(/|$)|/v1/models/[^/]*:[^/]*$")
_TORCHSERVE_PATHS = re.compile(r"/(ping|predictions|wfpredict)(/|$)")


class Problem(msgspec.Struct, omit_defaults=True):
    """An error. `code` is stable; `detail` is for people."""

    type: str
    title: str
    status: int
    code: str
    detail: str
    job: Job | None = None
    limit: str | None = None
    eta_s: float | msgspec.UnsetType | None = msgspec.UNSET
    retry_after_s: float | None = None


class PlainError(msgspec.Struct):
    """An error of Open Inference or KServe V1."""

    error: str


class TorchServeError(msgspec.Struct):
    code: int
    type: str
    message: str


def problem(code: str, detail: str, status: int | None = None, **members: Any) -> Response:
    status = status or STATUS_OF.get(code, 500)
    body = Problem(
        "about:blank", HTTPStatus(status).phrase, status, code, _printable(detail), **members
    )
    return Response(msgspec.json.encode(body), status, media_type=MEDIA_TYPE)


def error_response(error: CeleriacError, path: str) -> Response:
    """The error in the shape of the protocol that `path` belongs to."""
    if openai_errors.PATHS.match(path):
        return openai_errors.error_response(error)
    members: dict[str, Any] = {}
    if isinstance(error, RetryLater):
        members["retry_after_s"] = round(error.retry_after_s, 3)
    if isinstance(error, Refused):
        members |= {"limit": error.limit, "eta_s": error.eta_s}
    response = _shaped(path, error.code, str(error), **members)
    response.headers.update(_headers_for(error))
    return response


def _headers_for(error: CeleriacError) -> dict[str, str]:
    if isinstance(error, RetryLater):
        return {"Retry-After": str(max(1, math.ceil(error.retry_after_s)))}
    return {"WWW-Authenticate": "Bearer"} if error.code == "unauthorized" else {}


def install(app: FastAPI) -> None:
    @app.exception_handler(CeleriacError)
    async def ours(request: Request, error: CeleriacError) -> Response:
        # Its frames hold the body, and a cycle through them would outlast the reservation.
        return error_response(error.with_traceback(None), request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def bad_argument(request: Request, error: RequestValidationError) -> Response:
        mistakes = (f"{mistake['loc'][-1]}: {mistake['msg']}" for mistake in error.errors())
        return await ours(request, BadField(str(error.errors()[0]["loc"][-1]), "; ".join(mistakes)))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        if openai_errors.PATHS.match(path := request.scope["path"]):
            response = openai_errors.no_route(request, error)
        else:
            response = _shaped(path, code, error.detail, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, _: ClientDisconnect) -> Response:
        return await ours(request, InvalidRequest("The request ended before its body did."))


def _shaped(path: str, code: str, text: str, status: int | None = None, **members: Any) -> Response:
    body: msgspec.Struct
    if _PLAIN_PATHS.match(path):
        status = status or _PLAIN_STATUS_OF.get(code, 500)
        body = PlainError(_printable(text))
    elif _TORCHSERVE_PATHS.match(path):
        status = status or _TORCHSERVE_STATUS_OF.get(code, 500)
        type = _TORCHSERVE_TYPES.get(status, "InternalServerException")
        type = "ModelNotFoundException" if code == "unknown_model" else type
        body = TorchServeError(status, type, _printable(text))
    else:
        return problem(code, text, status, **members)
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
