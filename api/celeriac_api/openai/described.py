"""The OpenAPI description of OpenAI's routes."""

from typing import Any

from celeriac._openai.calls import Json
from celeriac._openai.errors import Envelope
from celeriac_api import sse
from celeriac_api.protocols import described


def route(path: str, body: type | None = None, streams: bool = False) -> dict[str, Any]:
    """The arguments of a route's decorator."""
    arguments = described.route(path, Json, Envelope, {"application/json": body} if body else None)
    if body:
        arguments["openapi_extra"]["requestBody"]["required"] = True
    if streams:
        arguments["responses"][200]["content"][sse.EventStream.media_type] = {"schema": {}}
    return arguments


def form_route(path: str, schema: Json) -> dict[str, Any]:
    """As `route`, for one that takes a form with this schema."""
    arguments = route(path)
    content = {"multipart/form-data": {"schema": schema}}
    arguments["openapi_extra"]["requestBody"] = {"required": True, "content": content}
    return arguments
