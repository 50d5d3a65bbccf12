"""The protocol's JSON documents."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from celeriac_api.protocols.model_metadata import TensorSpec

MAX_RANK = 16
MAX_TENSORS = 10_000

Datatype = Literal[
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "BF16",
    "FP32",
    "FP64",
    "BYTES",
]
_Name = Annotated[str, Meta(max_length=1024)]
_Size = Annotated[int, Meta(ge=-1, le=2**63 - 1)]


class InputParameters(msgspec.Struct):
    content_type: str | None = None
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None


class RequestInput(msgspec.Struct):
    """Row-major `data`, flat or nested. One size in `shape` may be -1."""

    name: _Name
    shape: Annotated[list[_Size], Meta(max_length=MAX_RANK)]
    datatype: Datatype
    data: Any = None
    parameters: InputParameters | None = None


class OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    classification: int | None = None
    shared_memory_region: str | None = None


class RequestOutput(msgspec.Struct):
    name: _Name
    parameters: OutputParameters | None = None


class InferenceRequest(msgspec.Struct):
    inputs: Annotated[list[RequestInput], Meta(min_length=1, max_length=MAX_TENSORS)]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: Annotated[list[RequestOutput], Meta(max_length=MAX_TENSORS)] | None = None


class Options(msgspec.Struct):
    """The request's parameters that are meant for the server, not for the model."""

    content_type: Literal["np", "pd", "str", "dict"] | None = None
    binary_data_output: bool = False
    priority: Annotated[int, Meta(ge=0)] = 0
    timeout: Annotated[int, Meta(ge=0)] = 0
    """In microseconds."""
    sequence_id: int | str | None = None
    headers: Any = None


class ResponseOutput(msgspec.Struct, omit_defaults=True):
    name: str
    shape: list[int]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None


class InferenceResponse(msgspec.Struct):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, Any]
    outputs: list[ResponseOutput]


class ServerMetadata(msgspec.Struct):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(msgspec.Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


class TensorConfig(msgspec.Struct):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(msgspec.Struct):
    """Triton's form of the metadata. With a `max_batch_size` of 0, `dims` is the whole shape."""

    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]


class IndexRequest(msgspec.Struct):
    ready: bool | None = None


class IndexEntry(msgspec.Struct):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str
