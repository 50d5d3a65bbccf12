"""Webhooks, against a receiver of the test's own on loopback."""

import base64
import json
import signal
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import pytest
from standardwebhooks import Webhook

from benchmarks import load
from celeriac._webhook_targets import check_url, is_allowed
from celeriac.errors import InvalidRequest
from celeriac_workers.keeper.webhooks import signature
from tests.harness import eventually

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
LOOPBACK = {"CELERIAC_WEBHOOK_ALLOW": "127.0.0.0/8"}


class Receiver(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = defaultdict(list)
        self.status = defaultdict(lambda: 204)
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.may_answer.set()
        self.shutdown()
        super().__exit__(*error)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status = self.server.status[self.path]
        self.server.received[self.path].append((body, dict(self.headers)))
        self.server.may_answer.wait()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def api(shared_stack):
    shared_stack.add_puppet("echo")
    shared_stack.environment["CELERIAC_WEBHOOK_SECRET"] = SECRET
    shared_stack.start_redis()
    shared_stack.worker()
    return shared_stack.gateway(**LOOPBACK).api


@pytest.fixture
def keeper(api, shared_stack):
    keeper = shared_stack.keeper(**LOOPBACK)
    yield keeper
    keeper.kill_tree()
    for key in shared_stack.redis.keys("celeriac:webhooks:*"):
        shared_stack.redis.delete(key)


def test_the_signature_is_that_of_standard_webhooks():
    expected = "v1,fhksJF5ElKjlPoT/jtefCO5XjQPvhf7Dhf/8R1ad9yU="

    assert signature(SECRET, "msg_1", 1700000000, b"{}") == expected


def test_a_signed_job_is_retried_across_a_restart_until_it_is_taken(api, keeper, receiver):
    receiver.status["/hook"] = 307
    job_id = api.queue("echo", "é", webhook=receiver.url + "/hook", metadata={"order": 7})
    eventually(lambda: len(receiver.received["/hook"]) == 2)
    keeper.stop(signal.SIGTERM)
    receiver.status["/hook"] = 200

    keeper.start()

    eventually(lambda: "celeriac_pending_webhooks 0.0" in api.get("/metrics").text)
    assert len(receiver.received["/hook"]) >= 3
    for body, headers in receiver.received["/hook"]:
        assert Webhook(SECRET).verify(body, headers) == api.job(job_id)
        assert headers["webhook-id"] == job_id
    assert api.job(job_id)["metadata"] == {"order": 7}
    assert "/elsewhere" not in receiver.received


def test_a_slow_receiver_holds_up_no_other_and_410_ends_the_tries(api, keeper, receiver):
    receiver.status["/gone"] = 410
    with Receiver() as slow:
        slow.may_answer.clear()
        for n in range(40):
            api.queue("echo", n, webhook=slow.url + "/slow")
        eventually(lambda: slow.received["/slow"])

        api.queue("echo", {"do": "invalid"}, webhook=receiver.url + "/gone")

        eventually(lambda: "it answered 410" in keeper.log())
    ((body, _),) = receiver.received["/gone"]
    assert json.loads(body)["error"]["code"] == "invalid_input"


def test_webhooks_that_wait_for_a_slow_receiver_cost_no_calls(api, shared_stack, receiver):
    redis, due, count = shared_stack.redis, "celeriac:webhooks:due", 300
    with Receiver() as slow:
        slow.may_answer.clear()
        request = load.post("/v1/models/echo/jobs", {"input": 1, "webhook": slow.url + "/slow"})
        load.closed_loop(api.port, lambda _: request, clients=50, count=count)
        eventually(lambda: redis.zcard(due) == count)
        api.queue("echo", 1, webhook=receiver.url + "/quick")
        keeper = shared_stack.keeper(**LOOPBACK)
        eventually(lambda: receiver.received["/quick"] and redis.zcard(due) == count)

        last, due_at = redis.zrange(due, -1, -1, withscores=True)[0]
        reads = redis.info("commandstats")["cmdstat_getrange"]["calls"]
        eventually(lambda: redis.zscore(due, last) > due_at)  # The keeper renews its hold.
        # Those that were in flight may have timed out, and made way for the next.
        assert redis.info("commandstats")["cmdstat_getrange"]["calls"] - reads < count / 3

        slow.may_answer.set()
        eventually(lambda: not redis.zcard(due))
        keeper.kill_tree()
        assert len({headers["webhook-id"] for _, headers in slow.received["/slow"]}) == count


def test_the_address_that_is_dialled_is_judged_not_the_name(api, shared_stack, receiver):
    strict = shared_stack.keeper()

    api.queue("echo", 1, webhook=f"http://localhost:{receiver.server_port}/hook")

    eventually(lambda: "Gave up the webhook" in strict.log())
    strict.kill_tree()
    assert not receiver.received


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "0.0.0.0",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.1.1",
        "100.64.0.1",
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ],
)
def test_an_address_that_is_not_public_is_refused(address):
    assert not is_allowed(address, [])


def test_public_and_allowed_addresses_pass():
    assert is_allowed("93.184.215.14", [])
    assert is_allowed("10.1.2.3", [ip_network("10.1.0.0/16")])
    assert not is_allowed("10.2.2.3", [ip_network("10.1.0.0/16")])


@pytest.mark.parametrize(
    "url",
    ["ftp://a.example", "http://", "http://a.example/\r\nX: y", "http://[::1]/", "http://a:x"],
)
def test_a_url_that_gives_itself_away_is_refused_at_the_door(url):
    with pytest.raises(InvalidRequest, match="webhook"):
        check_url(url, [])
