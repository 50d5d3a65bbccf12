"""KServe's V1 protocol. Its two GET routes are Celeriac's own."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from celeriac.errors import InvalidRequest
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.problems import PlainError
from celeriac_api.protocols.described import route
from celeriac_api.protocols.model_metadata import CUSTOM, MEDIA, TABULAR
from celeriac_api.protocols.running import Work, job_each, run
from celeriac_api.reading import parse_json, read_body

router = APIRouter(tags=["KServe V1"])


@router.post(
    **route("/v1/models/{model}:predict", Any, PlainError, {"application/json": Any}, waits=True)
)
async def kserve_predict(request: Request) -> Response:
    """Answer `instances` with `predictions`, and any other JSON with the model's own output."""
    body = parse_json(await read_body(request))
    spec = await gateway_of(request).producer.spec(request.path_params["model"])
    key = _key_of_instances(body, spec.runtime)
    if key is None:
        (output,) = await run(request, spec.name, [Work(body, {})])
        return json_response(output)

    instances, params = body[key], body.get("parameters") or {}
    if not isinstance(params, dict):
        raise InvalidRequest("`parameters` must be an object.")
    predictions: Any
    if spec.runtime in TABULAR:
        (output,) = await run(request, spec.name, [Work({"instances": instances}, params)])
        predictions = _by_row(msgspec.json.decode(output), len(instances))
    else:
        inputs = _with_bytes(instances) if spec.runtime in MEDIA else instances
        predictions = await run(request, spec.name, job_each(inputs, params))
    return json_response({"predictions": predictions})


def _key_of_instances(body: Any, runtime: str) -> str | None:
    if not isinstance(body, dict):
        return None
    if runtime in CUSTOM:
        # With any other member, the body is in a format of the model's own.
        keys = ["instances"] if body.keys() <= {"instances", "parameters"} else []
    else:
        keys = ["instances", "inputs"]
    return next((key for key in keys if isinstance(body.get(key), list)), None)


def _with_bytes(value: Any) -> Any:
    """The protocol writes bytes as {"b64": ...}, and a job's input as {"$bytes": ...}."""
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"b64"}:
        return {"$bytes": value["b64"]}
    return {name: _with_bytes(member) for name, member in value.items()}


def _by_row(output: Any, count: int) -> Any:
    """Named tensors become one prediction per instance, as in TensorFlow Serving's row format."""
    if not isinstance(output, dict):
        return output
    if len(output) == 1:
        return next(iter(output.values()))
    if not all(isinstance(rows, list) and len(rows) == count for rows in output.values()):
        return output
    return [dict(zip(output, row, strict=True)) for row in zip(*output.values(), strict=True)]
