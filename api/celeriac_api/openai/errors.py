"""Errors as OpenAI's clients read them, with the headers that steer their retries."""

import math
import re

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from celeriac._jobs import new_job_id
from celeriac._openai import envelope, status_of
from celeriac.errors import CeleriacError, InvalidRequest, JobFailed, RetryLater
from celeriac_api import sse

PATHS = re.compile(
    r"/v1/(chat|completions|embeddings|responses|audio|files|batches)(/|$)|(/v[12])?/rerank$"
)

# The `openai` client gives up at once when it is told to wait for longer.
_MAX_RETRY_AFTER_S = 120


def error_response(error: CeleriacError) -> Response:
    headers = {"x-request-id": new_job_id()}
    if isinstance(error, RetryLater):
        wait_s = min(error.retry_after_s, _MAX_RETRY_AFTER_S)
        headers["Retry-After"] = str(max(1, math.ceil(wait_s)))
        headers["retry-after-ms"] = str(max(1, math.ceil(wait_s * 1000)))
    elif isinstance(error, JobFailed):
        # The queue has already tried it again where that could help.
        headers["x-should-retry"] = "false"
    elif error.code == "unauthorized":
        headers["WWW-Authenticate"] = "Bearer"
    body = msgspec.json.encode(envelope(error))
    return Response(body, status_of(error), headers, "application/json")


def error_frame(error: CeleriacError) -> bytes:
    """For a stream whose status has been sent. The client raises it."""
    return sse.frame(envelope(error))


def no_route(request: Request, error: HTTPException) -> Response:
    """For what the framework refuses before any route of ours is reached."""
    message = f"{request.method} {request.scope['path']:.200}: {error.detail}"
    response = error_response(InvalidRequest(message))
    response.status_code = error.status_code
    return response
