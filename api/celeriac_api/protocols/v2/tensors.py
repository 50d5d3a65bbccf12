"""Tensors, between the protocol's JSON or binary form and nested lists. Pure."""

import base64
import math
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from operator import mul
from typing import Any

from celeriac import _values as values
from celeriac._json_limits import MAX_JSON_CONTAINERS
from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.protocols.v2.documents import InputParameters, RequestInput

MAX_ELEMENTS = 2**21
"""In all of a request's tensors. Each becomes a Python number, and then JSON."""

_STRUCT_CODES = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "BF16": "f",
    "FP32": "f",
    "FP64": "d",
}
_LENGTH = struct.Struct("<I")
_CONTENT_TYPES = (None, "np", "pd", "str", "base64", "datetime")


@dataclass(slots=True)
class Tensor:
    name: str
    datatype: str
    shape: list[int]
    elements: list[Any]
    """Row-major. None stands for NaN."""

    def nested(self) -> Any:
        rows = self.elements
        for depth in range(len(self.shape) - 1, 0, -1):
            size, count = self.shape[depth], math.prod(self.shape[:depth])
            rows = [rows[index * size : (index + 1) * size] for index in range(count)]
        return rows if self.shape else rows[0]

    def binary(self) -> bytes:
        if self.datatype != "BYTES":
            return _packed(self.datatype, self.elements)
        strings = (each.encode() if isinstance(each, str) else each for each in self.elements)
        return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def read_tensors(
    inputs: Sequence[RequestInput], binary: bytes, content_types: Mapping[str, str]
) -> list[Tensor]:
    """`binary` is what follows the JSON. Sizes are checked before anything is built from them."""
    if len({input.name for input in inputs}) < len(inputs):
        raise InvalidRequest("Each input needs a name of its own.")
    tensors, offset, room, lists = [], 0, MAX_ELEMENTS, 0
    for input in inputs:
        parameters = input.parameters or InputParameters()
        if math.prod(map(abs, input.shape)) > room:
            raise _too_many_elements()
        if (size := parameters.binary_data_size) is None:
            elements = _from_json(input)
        elif offset + size > len(binary):
            raise _mistake(input, "ends after the body does")
        else:
            elements = _from_binary(input, binary[offset : offset + size], room)
            offset += size
        room -= len(elements)
        if room < 0:
            raise _too_many_elements()
        shape = _shape(input, len(elements))
        lists += sum(accumulate(shape[:-1], mul))
        if lists > MAX_JSON_CONTAINERS:
            raise TooLarge(f"The tensors' shapes need over {MAX_JSON_CONTAINERS:,} nested lists.")
        content_type = parameters.content_type or content_types.get(input.name)
        tensors.append(
            Tensor(input.name, input.datatype, shape, _decoded(input, elements, content_type))
        )
    if offset < len(binary):
        raise InvalidRequest(f"No input accounts for the last {len(binary) - offset} bytes.")
    return tensors


def tensor_of(name: str, value: Any, declared: str | None) -> Tensor:
    """Any output as a tensor. What is neither a number nor a string becomes a string of JSON."""
    shape, elements = _flattened(value)
    for datatype in filter(None, (declared, "BOOL", "INT64", "UINT64", "FP64")):
        if _fits(datatype, elements):
            return Tensor(name, datatype, shape or [1], elements)
    strings = [
        each if isinstance(each, str | bytes) else values.encode(each).decode() for each in elements
    ]
    return Tensor(name, "BYTES", shape or [1], strings)


def _flattened(value: Any) -> tuple[list[int], list[Any]]:
    """Opens lists for as long as they are all of one length."""
    shape, elements = [], [value]
    while elements and all(isinstance(each, list) for each in elements):
        if len(lengths := set(map(len, elements))) > 1:
            break
        shape.append(lengths.pop())
        elements = list(chain.from_iterable(elements))
    return shape, elements


def _fits(datatype: str, elements: list[Any]) -> bool:
    types = set(map(type, elements))
    if datatype == "BYTES":
        return types <= {str, bytes}
    if datatype == "BOOL":
        return types <= {bool}
    if not types <= ({int, float, type(None)} if _is_float(datatype) else {int}):
        return False
    try:
        _packed(datatype, elements)
    except (struct.error, OverflowError):
        return False
    return True


def _packed(datatype: str, elements: list[Any]) -> bytes:
    if None in elements:
        elements = [math.nan if each is None else each for each in elements]
    return struct.pack(f"<{len(elements)}{_STRUCT_CODES[datatype]}", *elements)


def _from_json(input: RequestInput) -> list[Any]:
    if input.data is None:
        raise _mistake(input, "has neither data nor a binary_data_size")
    _, elements = _flattened(input.data)
    if len(elements) > MAX_ELEMENTS:
        raise _too_many_elements()
    if "INT" in input.datatype and float in map(type, elements):
        elements = [int(x) if isinstance(x, float) and x.is_integer() else x for x in elements]
    if not _fits(input.datatype, elements):
        raise _mistake(input, f"has data that is ragged, or that {input.datatype} can't hold")
    # A model that goes by its input's types must see 1.0 where the client wrote 1.
    if _is_float(input.datatype) and int in map(type, elements):
        return [None if each is None else float(each) for each in elements]
    return elements


def _from_binary(input: RequestInput, data: bytes, room: int) -> list[Any]:
    if input.datatype == "BYTES":
        return _strings(input, data, room)
    code = _STRUCT_CODES[input.datatype]
    count, spare = divmod(len(data), 2 if input.datatype == "BF16" else struct.calcsize(f"<{code}"))
    if spare:
        raise _mistake(input, f"has {len(data)} bytes, not a whole number of {input.datatype}")
    if count > room:
        raise _too_many_elements()
    if input.datatype == "BF16":  # The upper half of an FP32.
        widened = array("H", bytes(4 * count))
        widened[1::2] = array("H", data)
        data = widened.tobytes()
    elements = list(struct.unpack(f"<{count}{code}", data))
    if _is_float(input.datatype) and any(map(math.isinf, elements)):
        raise _mistake(input, "holds an infinity, which a job's JSON can't carry")
    return elements


def _strings(input: RequestInput, data: bytes, room: int) -> list[Any]:
    strings: list[str | bytes] = []
    offset = 0
    while offset < len(data):
        if len(strings) == room:
            raise _too_many_elements()
        start = offset + _LENGTH.size
        offset = start + int.from_bytes(data[offset:start], "little")
        if offset > len(data):
            raise _mistake(input, "has a string that ends after its binary_data_size")
        try:
            strings.append(data[start:offset].decode())
        except UnicodeDecodeError:
            strings.append(data[start:offset])
    return strings


def _shape(input: RequestInput, count: int) -> list[int]:
    shape = input.shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)):
        shape = [count // known if size == -1 else size for size in shape]
    if -1 in shape or math.prod(shape) != count:
        raise _mistake(input, f"has {count} values, which don't make the shape {input.shape}")
    return shape


def _decoded(input: RequestInput, elements: list[Any], content_type: str | None) -> list[Any]:
    if content_type not in _CONTENT_TYPES:
        raise _mistake(input, f"has the unknown content_type {content_type!r:.60}")
    if content_type != "base64":
        return elements
    try:
        return [base64.b64decode(each, validate=True) for each in elements]
    except (ValueError, TypeError):
        raise _mistake(input, "is not base64") from None


def _is_float(datatype: str) -> bool:
    return datatype.startswith(("FP", "BF"))


def _mistake(input: RequestInput, what: str) -> InvalidRequest:
    return InvalidRequest(f"The input {input.name!r:.60} {what}.")


def _too_many_elements() -> TooLarge:
    return TooLarge(f"The tensors have more than the limit of {MAX_ELEMENTS:,} elements.")
