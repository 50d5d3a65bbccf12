"""The stated limits, and bodies that are odd but within them, on every route that reads one."""

import gzip
import json
import socket
import tracemalloc
import zlib

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from celeriac._json_limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.reading import MAX_BODY_BYTES, parse_json
from tests.harness import ROOT

JOB_ROUTES = [
    "/v1/models/echo/predict",
    "/v1/models/echo/jobs",
    "/v2/models/echo/infer",
    "/v1/models/echo:predict",
    "/predictions/echo",
    "/wfpredict/echo",
]
each_route = pytest.mark.parametrize("route", [*JOB_ROUTES, "/v2/repository/index"])
AS_JSON = {"Content-Type": "application/json"}
ODD_VALUES = [
    r'"\ud800"',
    r'{"\udc00": 1}',
    r'"\u0000"',
    "true",
    "-0.0",
    "1e999",
    "1e-999",
    "NaN",
    str(2**63),
    str(-(2**64)),
    "9" * 400,
    "9" * 5000,
    '{"$bytes": "*"}',
    '{"$bytes": "é"}',
]


@pytest.fixture(scope="module")
def gateway(shared_stack):
    shared_stack.add_model(
        "echo", [ROOT / "tests/models/echo.py"], runtime="python", source="echo.py:Echo"
    )
    shared_stack.start_redis()
    shared_stack.worker()
    gateway = shared_stack.gateway()
    gateway.api.await_ready("echo")
    return gateway


@pytest.fixture(scope="module")
def api(gateway):
    return gateway.api


def nested(depth):
    return "[" * depth + "]" * depth


def body_for(route, value):
    """A request that holds this JSON text wherever the route's format takes any value."""
    params = f'{{"max_new_tokens": {value}}}'
    if route.endswith(("/predict", "/jobs")):
        return f'{{"input": {value}, "params": {params}}}'
    if route.endswith("/infer"):
        tensor = '{"name": "x", "shape": [1], "datatype": "FP64", "data": [1]}'
        return f'{{"inputs": [{tensor}], "parameters": {params}}}'
    return f'{{"instances": [{value}], "parameters": {params}}}'


@each_route
def test_a_stated_length_over_the_limit_is_refused_before_the_body_is_sent(api, route):
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n"

    with socket.create_connection(("127.0.0.1", api.port), timeout=60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@each_route
def test_a_chunked_body_over_the_limit_is_refused(api, route):
    assert api.post(route, content=(bytes(2**20) for _ in range(17))).status_code == 413


@pytest.fixture(scope="module")
def bomb():
    stream = zlib.compressobj(1, wbits=31)
    return b"".join(stream.compress(bytes(2**20)) for _ in range(256)) + stream.flush()


@each_route
def test_a_compressed_body_is_not_unpacked_past_the_limit(gateway, bomb, route):
    response = gateway.api.post(route, content=bomb, headers={"Content-Encoding": "gzip"})

    assert response.status_code == 413
    assert peak_memory_mib(gateway.pid) < 256


def peak_memory_mib(pid):
    if not psutil.LINUX:
        return psutil.Process(pid).memory_info().rss >> 20
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_body_at_the_limit_is_accepted(api, encoding, compress):
    body = compress(b'{"input": 7}'.ljust(MAX_BODY_BYTES), 1)

    response = api.post(JOB_ROUTES[0], content=body, headers={"Content-Encoding": encoding})

    assert response.json()["output"] == 7


@pytest.mark.parametrize(
    ("encoding", "body", "message"),
    [
        ("br", b"{}", "must be gzip or deflate"),
        ("gzip", b'{"input": 1}', "not gzip data"),
        ("gzip", gzip.compress(b'{"input": 1}', mtime=0)[:-4], "not one whole"),
        ("gzip", gzip.compress(b'{"input": 1}', mtime=0) * 2, "not one whole"),
    ],
    ids=["unknown", "plain", "cut", "two streams"],
)
def test_a_body_that_cannot_be_unpacked_is_told_why(api, encoding, body, message):
    response = api.post(JOB_ROUTES[0], content=body, headers={"Content-Encoding": encoding})

    assert (response.status_code, message in response.text) == (422, True)


@each_route
def test_deep_json_is_refused(api, route):
    response = api.post(route, content=body_for(route, nested(100_000)), headers=AS_JSON)

    assert response.status_code in (400, 422)
    assert f"deeper than {MAX_JSON_DEPTH}" in response.text


def test_json_as_deep_as_the_limit_comes_back_whole(api):
    value = json.loads(nested(MAX_JSON_DEPTH - 1))

    assert api.predict("echo", value).json()["output"] == value


@given(st.integers(MAX_JSON_DEPTH - 2, MAX_JSON_DEPTH + 2), st.text('[]{}"\\a', max_size=6))
def test_depth_is_counted_outside_strings_only(depth, text):
    value = text
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value, text]
    body = json.dumps(value).encode()

    if depth <= MAX_JSON_DEPTH:
        assert parse_json(body) == value
    else:
        with pytest.raises(InvalidRequest, match="deeper"):
            parse_json(body)


def test_json_that_would_swell_in_memory_is_refused_before_it_is_built():
    body = b"[" + b"[]," * MAX_JSON_CONTAINERS + b"0]"

    tracemalloc.start()
    with pytest.raises(TooLarge, match="arrays and objects"):
        parse_json(body)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 4 * len(body)


@pytest.mark.parametrize("route", [route for route in JOB_ROUTES if not route.endswith("/jobs")])
@pytest.mark.parametrize("wait_s", ["301", "-1", "nan"])
def test_a_wait_beyond_the_limit_is_refused(api, route, wait_s):
    response = api.post(route, params={"wait_s": wait_s}, content=body_for(route, "1"))

    assert (response.status_code in (400, 422), "0 to 300" in response.text) == (True, True)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v2/models/echo/infer",
            {"inputs": [{"name": "x", "shape": [2**31, 2**31], "datatype": "FP32", "data": []}]},
        ),
        ("/v1/models/echo:predict", {"instances": [0] * 1025}),
        ("/v1/models/echo:predict", {"instances": [0] * 1024, "parameters": {"a": "b" * 2**15}}),
    ],
    ids=["tensor", "instances", "copied parameters"],
)
def test_a_small_body_cannot_ask_for_a_great_deal(api, route, body):
    assert api.post(route, json=body).status_code == 413


@pytest.mark.parametrize("route", JOB_ROUTES)
def test_values_that_only_some_parsers_take_are_answered_or_refused(api, route):
    for number, value in enumerate(ODD_VALUES):
        for once in ({}, {"Idempotency-Key": f"{route} {number}"}):
            headers = AS_JSON | {"Prefer": "wait=20"} | once
            response = api.post(route, content=body_for(route, value), headers=headers)
            assert response.status_code in (200, 400, 422), (value[:30], response.text)


@pytest.mark.parametrize("value", ["a\0b", 2**64 + 1, -(2**63) - 1, 0.1 + 0.2, "\U0001f600", []])
def test_a_value_that_redis_scripts_could_mangle_comes_back_exact(api, value):
    assert api.predict("echo", value).json()["output"] == value


@settings(max_examples=200)
@given(
    route=st.sampled_from(JOB_ROUTES),
    cut=st.tuples(st.integers(0, 120), st.integers(0, 4)),
    splice=st.binary(max_size=4) | st.sampled_from(ODD_VALUES).map(str.encode),
    content_type=st.sampled_from(
        [
            None,
            "application/json",
            "application/x-www-form-urlencoded",
            "text/plain; charset=utf-16",
            "text/plain; charset=hex",
            "text/plain; charset*=bad''%ff; charset*0=a",
            "multipart/form-data",
            "multipart/form-data; boundary=b",
        ]
    ),
    json_length=st.none() | st.sampled_from(["0", "-1", "x", "9" * 5000]) | st.integers(1, 99),
)
@example("/predictions/echo", (0, 999), b"a=%ff", "application/x-www-form-urlencoded", None)
@example("/predictions/echo", (0, 999), b"--b\r\n\r\n", "multipart/form-data; boundary=b", None)
def test_no_damaged_request_causes_an_unhandled_error(
    api, route, cut, splice, content_type, json_length
):
    start, length = cut
    body = body_for(route, "1").encode()
    headers = {"Content-Type": content_type, "Inference-Header-Content-Length": json_length}

    response = api.post(
        route,
        content=body[:start] + splice + body[start + length :],
        headers={name: str(value) for name, value in headers.items() if value is not None},
    )

    assert response.status_code < 500, response.text
