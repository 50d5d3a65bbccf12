"""The OpenAPI description of the protocols' routes."""

import re
from typing import Any

import msgspec

from celeriac_api import openapi
from celeriac_api.protocols.running import DEFAULT_WAIT_S


def route(
    path: str,
    answer: Any,
    error: type,
    body: dict[str, Any] | None = None,
    waits: bool = False,
) -> dict[str, Any]:
    """The arguments of a route's decorator. `body` has a type for each media type."""
    parameters = [
        openapi.parameter(name, "path", f"The {name}, as it is listed.")
        for name in re.findall(r"{(\w+)}", path)
    ]
    extra: dict[str, Any] = {"parameters": parameters}
    if waits:
        parameters.append(openapi.wait_parameter(DEFAULT_WAIT_S))
    if body:
        content = {media_type: {"schema": _schema(type)} for media_type, type in body.items()}
        extra["requestBody"] = {"required": waits, "content": content}
    responses = {
        status: {"description": text, "content": {"application/json": {"schema": _schema(type)}}}
        for status, text, type in ((200, "The answer.", answer), ("default", "An error.", error))
    }
    return {"path": path, "responses": responses, "openapi_extra": extra}


def _schema(type: Any) -> Any:
    (schema,), parts = msgspec.json.schema_components([type], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inlined(parts[node["$ref"]])
        return {key: inlined(value) for key, value in node.items()}

    return inlined(schema)
