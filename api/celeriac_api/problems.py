"""Errors as RFC 9457 problem documents."""

import math
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from celeriac.errors import CeleriacError, Refused, RetryLater
from celeriac.jobs import Job

MEDIA_TYPE = "application/problem+json"

STATUS_OF = {
    "unknown_model": 404,
    "unknown_job": 404,
    "canceled": 409,
    "too_large": 413,
    "invalid_request": 422,
    "invalid_input": 422,
    "idempotency_conflict": 422,
    "queue_full": 429,
    "deadline_unreachable": 429,
    "store_unavailable": 503,
    "expired": 504,
}
"""Any other code is the model's fault, and a 500."""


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


def problem(code: str, detail: str, status: int | None = None, **members: Any) -> Response:
    status = status or STATUS_OF.get(code, 500)
    body = Problem(
        "about:blank", HTTPStatus(status).phrase, status, code, _printable(detail), **members
    )
    return Response(msgspec.json.encode(body), status, media_type=MEDIA_TYPE)


def error_response(error: CeleriacError) -> Response:
    members: dict[str, Any] = {}
    if isinstance(error, RetryLater):
        members["retry_after_s"] = round(error.retry_after_s, 3)
    if isinstance(error, Refused):
        members |= {"limit": error.limit, "eta_s": error.eta_s}
    response = problem(error.code, str(error), **members)
    response.headers.update(headers_for(error))
    return response


def headers_for(error: CeleriacError) -> dict[str, str]:
    if isinstance(error, RetryLater):
        return {"Retry-After": str(max(1, math.ceil(error.retry_after_s)))}
    return {}


def install(app: FastAPI) -> None:
    @app.exception_handler(CeleriacError)
    async def ours(_: Request, error: CeleriacError) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def bad_argument(_: Request, error: RequestValidationError) -> Response:
        mistakes = (f"{mistake['loc'][-1]}: {mistake['msg']}" for mistake in error.errors())
        return problem("invalid_request", "; ".join(mistakes))

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        response = problem(
            HTTPStatus(error.status_code).name.lower(), error.detail, error.status_code
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def gone(_: Request, __: ClientDisconnect) -> Response:
        return problem("invalid_request", "The request ended before its body did.")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
