"""The inference route."""

import base64
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from celeriac import _values as values
from celeriac._jobs import Priority, new_job_id
from celeriac.errors import InvalidRequest
from celeriac_api.answers import json_response
from celeriac_api.budget import reservation_of
from celeriac_api.problems import PlainError
from celeriac_api.protocols.described import route
from celeriac_api.protocols.model_metadata import metadata_of, with_signature
from celeriac_api.protocols.running import run
from celeriac_api.protocols.v2.documents import (
    InferenceRequest,
    InferenceResponse,
    Options,
    OutputParameters,
    ResponseOutput,
)
from celeriac_api.protocols.v2.tensors import Tensor, read_tensors
from celeriac_api.protocols.v2.translation import MLSERVER_RUNTIMES, answer_tensors, plan_jobs
from celeriac_api.reading import MAX_WAIT_S, parse_json, read_body

router = APIRouter(tags=["Open Inference"])

_JSON_LENGTH = "Inference-Header-Content-Length"
_PRIORITIES: dict[int, Priority | None] = {0: None, 1: "high", 2: "normal"}
_MICROSECONDS = 1_000_000
_ELEMENT_BYTES = 80  # One of a byte or two becomes a Python number, and then JSON.
_request_decoder = msgspec.json.Decoder(InferenceRequest)


def _route(path: str) -> dict[str, Any]:
    body = {"application/json": InferenceRequest}
    return route(path, InferenceResponse, PlainError, body, waits=True)


@router.post(**_route("/v2/models/{model}/versions/{version}/infer"))
@router.post(**_route("/v2/models/{model}/infer"))
async def infer(request: Request) -> Response:
    """Run a model on tensors, in JSON or binary form."""
    name = request.path_params["model"]
    model = await metadata_of(request, name, request.path_params.get("version"))
    listing = model.listing

    text, binary = _split(await read_body(request), request.headers.get(_JSON_LENGTH))
    asked: InferenceRequest = parse_json(text, _request_decoder)
    options, params = _options_and_params(asked.parameters or {})
    requested = _requested_outputs(asked, options)
    tensors = read_tensors(asked.inputs, binary, listing.content_types)
    if binary:
        reservation_of(request).add(_ELEMENT_BYTES * sum(len(it.elements) for it in tensors))
    plan = plan_jobs(
        listing,
        tensors,
        options.content_type or listing.content_types.get(""),
        params,
        list(requested),
    )
    priority = _PRIORITIES.get(options.priority, "low")
    deadline_s = min(options.timeout, MAX_WAIT_S * _MICROSECONDS) / _MICROSECONDS or None
    outputs = await run(request, listing.name, plan.works, priority, deadline_s)

    model = await with_signature(request, model)
    tensors, is_table = answer_tensors(model, plan, list(map(values.decode, outputs)), [*requested])
    is_mlserver = listing.runtime in MLSERVER_RUNTIMES
    written = [
        _written(tensor, requested.get(tensor.name, options.binary_data_output), is_mlserver)
        for tensor in tensors
    ]
    answer = InferenceResponse(
        model_name=name,
        model_version=model.version,
        id=new_job_id() if asked.id is None else asked.id,
        parameters={"content_type": "pd"} if is_table and is_mlserver else {},
        outputs=[output for output, _ in written],
    )
    return _framed(answer, [data for _, data in written if data is not None])


def _split(body: bytes, header: str | None) -> tuple[bytes, bytes]:
    if header is None:
        return body, b""
    if not (header.isdecimal() and len(header) < 20 and int(header) <= len(body)):
        raise InvalidRequest(f"{_JSON_LENGTH} must be a number of bytes within the body.")
    length = int(header) or len(body)
    return body[:length], body[length:]


def _options_and_params(parameters: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    try:
        options = msgspec.convert(parameters, Options)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The parameters can't be read: {error}") from None
    if options.sequence_id:
        raise InvalidRequest("Stateful sequences (sequence_id) are not supported.")
    ours = Options.__struct_fields__
    return options, {name: value for name, value in parameters.items() if name not in ours}


def _requested_outputs(asked: InferenceRequest, options: Options) -> dict[str, bool]:
    """Whether each is wanted in binary form."""
    requested = {}
    for output in asked.outputs or ():
        parameters = output.parameters or OutputParameters()
        if parameters.classification or parameters.shared_memory_region:
            raise InvalidRequest(
                "The classification and shared memory extensions are not supported."
            )
        is_binary = parameters.binary_data
        requested[output.name] = options.binary_data_output if is_binary is None else is_binary
    return requested


def _written(
    tensor: Tensor, is_binary: bool, is_mlserver: bool
) -> tuple[ResponseOutput, bytes | None]:
    output = ResponseOutput(tensor.name, tensor.shape, tensor.datatype)
    if is_binary:
        data = tensor.binary()
        output.parameters = {"binary_data_size": len(data)}
        return output, data
    output.data = tensor.elements
    if tensor.datatype == "BYTES" and bytes in map(type, tensor.elements):
        strings = (each.encode() if isinstance(each, str) else each for each in tensor.elements)
        output.data = [base64.b64encode(string).decode() for string in strings]
        output.parameters = {"content_type": "base64"}
    elif is_mlserver:
        output.parameters = {"content_type": "str" if tensor.datatype == "BYTES" else "np"}
    return output, None


def _framed(answer: InferenceResponse, binary: list[bytes]) -> Response:
    if not binary:
        return json_response(answer)
    text = msgspec.json.encode(answer)
    headers = {_JSON_LENGTH: str(len(text))}
    return Response(b"".join([text, *binary]), 200, headers, "application/octet-stream")
