"""The tensor parser and writer, against NumPy and Triton's own client."""

import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.http import InferInput
from tritonclient.utils import np_to_triton_dtype

from celeriac import _values as values
from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.protocols.v2.documents import Datatype, RequestInput
from celeriac_api.protocols.v2.tensors import MAX_ELEMENTS, read_tensors, tensor_of

DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
ARRAYS = arrays.arrays(
    st.sampled_from(DTYPES).map(np.dtype),
    arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=3),
    elements={"allow_nan": False, "allow_infinity": False},
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=8,
)


def read(binary=b"", **fields):
    fields = {"name": "x", "datatype": "FP32"} | fields
    if "data" not in fields:
        fields["parameters"] = {"binary_data_size": len(binary)} | fields.get("parameters", {})
    (tensor,) = read_tensors([msgspec.convert(fields, RequestInput)], binary, {})
    return tensor


@given(ARRAYS, st.booleans())
def test_what_tritons_client_writes_is_read_as_the_array_it_was(array, is_binary):
    is_binary |= array.dtype == np.float16  # The client has no JSON form for it.
    input = InferInput("x", list(array.shape), np_to_triton_dtype(array.dtype))
    input.set_data_from_numpy(array, binary_data=is_binary)

    tensor = read(input._get_binary_data() or b"", **input._get_tensor())

    assert tensor.nested() == array.tolist()
    assert tensor.binary() == array.tobytes()


@given(ARRAYS.filter(lambda array: array.size))
def test_an_output_keeps_its_declared_type_and_shape(array):
    tensor = tensor_of("y", array.tolist(), np_to_triton_dtype(array.dtype))

    assert (tensor.shape, tensor.binary()) == (list(array.shape), array.tobytes())


@given(
    datatype=st.sampled_from(Datatype.__args__),
    shape=st.lists(st.integers(-1, 3) | st.integers(0, 2**63 - 1), max_size=4),
    content=st.binary(max_size=16) | JSON,
    content_type=st.sampled_from([None, None, "base64", "str", "other"]),
)
def test_any_input_is_either_refused_or_has_its_shape(datatype, shape, content, content_type):
    form = {"binary": content} if isinstance(content, bytes) else {"data": content}
    try:
        tensor = read(
            datatype=datatype, shape=shape, parameters={"content_type": content_type}, **form
        )
    except (InvalidRequest, TooLarge):
        return
    assert all(given in (-1, found) for given, found in zip(shape, tensor.shape, strict=True))
    assert np.array(tensor.nested(), dtype=object).size == len(tensor.elements)
    values.encode(tensor.nested())


@given(JSON, st.sampled_from([None, "BOOL", "INT8", "FP16", "FP32", "BYTES"]))
def test_any_output_becomes_a_tensor_that_can_be_read_back(output, declared):
    tensor = tensor_of("y", output, declared)

    again = read(tensor.binary(), datatype=tensor.datatype, shape=tensor.shape)

    assert len(again.elements) == len(tensor.elements)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shape": [2, 2], "data": [[1, 2], [3, None]]}, [[1.0, 2.0], [3.0, None]]),
        ({"shape": [-1, 2], "data": [1.5, 2, 3, 4]}, [[1.5, 2.0], [3.0, 4.0]]),
        ({"shape": [], "datatype": "INT8", "data": [3.0]}, 3),
        ({"shape": [1], "datatype": "BYTES", "data": "one"}, ["one"]),
        ({"shape": [2], "datatype": "BF16", "binary": b"\xc0\x3f\x00\xc0"}, [1.5, -2.0]),
        ({"shape": [2], "datatype": "BYTES", "binary": b"\1\0\0\0a\1\0\0\0\xff"}, ["a", b"\xff"]),
    ],
)
def test_each_way_to_write_a_tensor_is_read(fields, expected):
    assert repr(read(**fields).nested()) == repr(expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [2, 2], "data": [1, 2, 3]}, r"3 values, which don't make the shape \[2, 2\]"),
        ({"shape": [-1, -1], "data": [1]}, "don't make the shape"),
        ({"shape": [3], "data": [[1, 2], [3]]}, "ragged"),
        ({"shape": [1], "data": ["1"]}, "FP32 can't hold"),
        ({"shape": [1], "data": [1e39]}, "FP32 can't hold"),
        ({"shape": [1], "datatype": "UINT8", "data": [256]}, "UINT8 can't hold"),
        ({"shape": [1], "datatype": "INT8", "data": [1.5]}, "INT8 can't hold"),
        ({"shape": [1], "data": None}, "neither data nor"),
        ({"shape": [1], "binary": b"abc"}, "3 bytes, not a whole number of FP32"),
        ({"shape": [1], "binary": struct.pack("<f", float("-inf"))}, "infinity"),
        ({"shape": [1], "binary": b"", "parameters": {"binary_data_size": 4}}, "after the body"),
        ({"shape": [1], "binary": bytes(6), "parameters": {"binary_data_size": 4}}, "last 2"),
        ({"shape": [1], "datatype": "BYTES", "binary": b"\xff\xff\xff\xffa"}, "string that ends"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        read(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"shape": [2**40, 2**40], "data": [1]},
        {"shape": [2**40, 0], "data": []},
        {"shape": [2**17, *[1] * 15], "datatype": "INT8", "binary": bytes(2**17)},
        {"shape": [-1], "datatype": "INT8", "binary": bytes(MAX_ELEMENTS + 1)},
    ],
    ids=["elements", "empty rows", "nested lists", "unstated size"],
)
def test_a_tensor_that_would_outgrow_its_request_is_refused(fields):
    with pytest.raises(TooLarge):
        read(**fields)
