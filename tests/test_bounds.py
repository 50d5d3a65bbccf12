"""What a gateway does with more bodies than it has room for, and with clients that stop."""

import gzip
import http.client
import json
import select
import socket
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from celeriac import Client
from celeriac import _values as values
from celeriac._json_limits import parsed_bytes
from celeriac.errors import GatewayBusy
from celeriac_api.connections import MAX_HEAD_BYTES
from celeriac_api.reading import parse_json
from tests.harness import ROOT, eventually

MIB = 2**20
TIMEOUT_S = 2
PREDICT, JOBS = "/v1/models/echo/predict", "/v1/models/echo/jobs"
# Of the 48 MiB that large bodies may use, one of these takes 27.
LARGE = json.dumps({"input": 7}).encode().ljust(9 * MIB)


@pytest.fixture(scope="module")
def gateway(shared_stack):
    echo = [ROOT / "tests/models/echo.py"]
    for name in ("echo", "unserved"):
        shared_stack.add_model(name, echo, runtime="python", source="echo.py:Echo")
    shared_stack.environment["CELERIAC_FILES_URL"] = str(shared_stack.folder / "files")
    shared_stack.start_redis()
    shared_stack.worker("--models", "echo")
    gateway = shared_stack.gateway(
        CELERIAC_BODY_BUDGET="64MiB",
        CELERIAC_CLIENT_TIMEOUT_S=str(TIMEOUT_S),
    )
    gateway.api.await_ready("echo")
    yield gateway
    assert "Traceback" not in gateway.log()


@pytest.fixture
def api(gateway):
    return gateway.api


def head(path, length, *lines):
    lines = [f"POST {path} HTTP/1.1", "Host: a", f"Content-Length: {length}", *lines]
    return "\r\n".join([*lines, "", ""]).encode()


def connect(api, data=b""):
    connection = socket.create_connection(("127.0.0.1", api.port), timeout=30)
    connection.sendall(data)
    return connection


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def has_room(api):
    with connect(api, head(JOBS, len(LARGE), "Expect: 100-continue")) as connection:
        return connection.recv(12) == b"HTTP/1.1 100"


@contextmanager
def budget_taken(api):
    """By a request that keeps its parsed body while it waits for a model with no worker."""
    queued = lambda: api.get("/v1/jobs?model=unserved&status=queued").json()["jobs"]  # noqa: E731
    with connect(api, head("/v1/models/unserved:predict", len(LARGE)) + LARGE):
        eventually(queued)
        yield
    eventually(lambda: not queued() and has_room(api))


@pytest.fixture(scope="class")
def full(gateway):
    with budget_taken(gateway.api):
        yield


@pytest.mark.usefixtures("full")
class TestWithTheBudgetTaken:
    @pytest.mark.parametrize(
        ("route", "member", "expected"),
        [
            (PREDICT, "code", "gateway_busy"),
            (JOBS, "limit", "body_budget"),
            ("/v2/models/echo/infer", "error", "no room"),
            ("/v2/repository/index", "error", "no room"),
            ("/v1/models/echo:predict", "error", "no room"),
            ("/predictions/echo", "type", "TooManyRequestsException"),
            ("/v1/embeddings", "error", "rate_limit_error"),
            ("/v1/batches", "error", "gateway_busy"),
        ],
    )
    def test_a_stated_length_is_refused_before_the_body_is_sent(self, api, route, member, expected):
        with connect(api, head(route, len(LARGE))) as connection:
            response = http.client.HTTPResponse(connection)
            response.begin()

            assert (response.status, response.headers["Retry-After"]) == (429, "1")
            assert expected in str(json.loads(response.read())[member])

    def test_a_body_counts_however_its_size_comes_to_light(self, api):
        chunked = api.post(PREDICT, content=iter([LARGE]))
        packed = gzip.compress(LARGE, 1)
        unpacked = api.post(PREDICT, content=packed, headers={"Content-Encoding": "gzip"})
        parsed = api.post("/v1/models/echo:predict", json=[[]] * 100_000)
        in_params = api.predict("echo", 1, params={"a": [[]] * 100_000})

        assert {it.status_code for it in (chunked, unpacked, parsed, in_params)} == {429}

    @pytest.mark.parametrize("manner", ["keep-alive", "close"])
    def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(self, api, manner):
        with connect(api, head(PREDICT, len(LARGE), f"Connection: {manner}") + LARGE) as connection:
            assert answer(connection)[0] == 429
            if manner == "close":
                assert connection.recv(1) == b""
            else:
                connection.sendall(head(PREDICT, 12) + LARGE[:12])
                assert answer(connection)[1]["output"] == 7

    def test_uploads_count_and_smaller_jobs_keep_their_room(self, api):
        form = head("/v1/files", 5 * MIB, "Content-Type: multipart/form-data; boundary=b")
        with ExitStack() as open_ones:
            uploads = [open_ones.enter_context(connect(api, form)) for _ in range(10)]
            readable, _, _ = select.select(uploads, [], [], 30)

            assert answer(readable[0])[0] == 429
            assert api.predict("echo", "a" * 50_000).status_code == 200


def test_the_python_client_tries_again_until_there_is_room(api):
    with (
        Client(api.url) as client,
        Client(api.url, retry_s=0) as hasty,
        ThreadPoolExecutor() as pool,
    ):
        refusals = []
        client._calls.connection.on_retry = refusals.append
        with budget_taken(api):
            with pytest.raises(GatewayBusy):
                hasty.submit("echo", "a" * 9 * MIB)
            output = pool.submit(client.predict, "echo", "a" * 9 * MIB)
            eventually(lambda: refusals)

        assert len(output.result()) == 9 * MIB


def test_a_caller_who_waits_for_a_stored_job_holds_no_memory_and_no_budget(gateway, api):
    body = json.dumps({"input": "a" * 9 * MIB}).encode()
    queued = lambda: api.get("/v1/jobs?model=unserved&status=queued").json()["jobs"]  # noqa: E731
    before = psutil.Process(gateway.pid).memory_info().rss
    with ExitStack() as waiting:
        for count in range(1, 9):
            request = head("/v1/models/unserved/predict", len(body)) + body
            waiting.enter_context(connect(api, request))
            eventually(lambda count=count: len(queued()) == count and has_room(api))

        assert psutil.Process(gateway.pid).memory_info().rss - before < 5 * len(body)
    eventually(lambda: not queued())


def test_clients_that_stall_or_trickle_are_cut_off_and_a_slow_upload_goes_on(api):
    body = LARGE[: 10 * 4096]
    with ExitStack() as open_ones:
        silent, in_head, stalled, trickling, other_protocol, slow, waiting, idle = (
            open_ones.enter_context(connect(api, data))
            for data in (
                b"",
                b"GET / HTTP/1.1\r\nA: ",
                head(PREDICT, len(LARGE)) + b"{",
                head(PREDICT, 1000),
                head("/predictions/echo", 1000),
                head(PREDICT, len(body)),
                head(f"/v1/models/unserved/predict?wait_s={TIMEOUT_S + 2}", 12) + LARGE[:12],
                head(PREDICT, 12) + LARGE[:12],
            )
        )
        assert answer(idle)[0] == 200
        for start in range(0, len(body), 4096):
            time.sleep((TIMEOUT_S + 2) / 10)
            slow.sendall(body[start : start + 4096])
            for connection in (in_head, trickling):
                if not select.select([connection], [], [], 0)[0]:
                    connection.sendall(b" ")
        idle.sendall(head(PREDICT, 12) + LARGE[:12])

        assert [answer(it)[0] for it in (slow, idle)] == [200, 200]
        status, job = answer(waiting)
        api.post(f"/v1/jobs/{job['id']}/cancel")
        assert status == 202
        assert answer(stalled)[1]["code"] == answer(trickling)[1]["code"] == "request_timeout"
        assert answer(other_protocol)[1]["code"] == 408
        for connection in (silent, in_head, stalled):
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_an_upload_that_has_sent_little_keeps_no_room_from_others(api):
    with connect(api, head(PREDICT, len(LARGE), "Expect: 100-continue")) as slow:
        assert slow.recv(100).startswith(b"HTTP/1.1 100")
        assert not has_room(api)

        eventually(lambda: slow.sendall(b" " * 1024) or has_room(api))

        assert not select.select([slow], [], [], 0)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="It takes TCP_USER_TIMEOUT.")
def test_a_client_that_never_reads_is_dropped(gateway, api):
    job_id = api.predict("echo", "a" * 8 * MIB).json()["id"]
    with connect(api, f"GET /v1/jobs/{job_id} HTTP/1.1\r\nHost: a\r\n\r\n".encode()) as reader:
        assert reader.recv(12) == b"HTTP/1.1 200"
        peers = lambda: [it.raddr for it in psutil.Process(gateway.pid).net_connections()]  # noqa: E731
        assert reader.getsockname() in peers()

        eventually(lambda: reader.getsockname() not in peers(), timeout_s=30)


@pytest.mark.parametrize(("spare", "status"), [(0, 200), (-1, 413)])
def test_a_head_has_a_limit(api, spare, status):
    start = b"GET /healthz HTTP/1.1\r\nHost: a\r\nA: "
    request = start.ljust(MAX_HEAD_BYTES - 4 - spare, b"a") + b"\r\n\r\n"

    with connect(api, request) as connection:
        assert answer(connection)[0] == status


@pytest.mark.parametrize(
    "item", ["a" * 100, "a" * 100 + "\U0001f600", "ab", 1.5, 0, [], [1.5], {"a": 1.5, "b": "cd"}]
)
def test_the_estimate_covers_what_parsing_and_encoding_take(item):
    body = json.dumps([item] * 10_000, separators=(",", ":"), ensure_ascii=False).encode()

    tracemalloc.start()
    values.encode(parse_json(body))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < parsed_bytes(body) + 2 * len(body)
