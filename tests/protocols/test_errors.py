"""Each protocol's errors, from a gateway that has no worker. The last tests take more away."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import eventually
from tests.protocols.clients import tensor

BODY = {"inputs": [tensor("x", [1])]}
TORCHSERVE = "/predictions/{}"
PATHS = ["/v2/models/{}/infer", "/v1/models/{}:predict", TORCHSERVE]
each_protocol = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(scope="module")
def redis_server(shared_stack):
    shared_stack.add_puppet("idle")
    shared_stack.add_puppet("narrow", queue={"max_jobs": 2})
    return shared_stack.start_redis()


@pytest.fixture(scope="module")
def gateway(shared_stack, redis_server):
    return shared_stack.gateway()


@pytest.fixture
def api(gateway):
    return gateway.api


def message_of(response, status):
    """Checks the status, and that the body has the shape of the request's protocol."""
    body = response.json()
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    if not response.url.path.startswith("/predictions"):
        assert list(body) == ["error"]
        return body["error"]
    assert (list(body), body["code"]) == (["code", "type", "message"], status)
    return body["message"]


@each_protocol
def test_an_unknown_model_is_a_404(api, path):
    assert "'absent'" in message_of(api.post(path.format("absent"), json=BODY), 404)


@each_protocol
def test_broken_json_is_a_400(api, path):
    response = api.post(
        path.format("idle"), content="{", headers={"Content-Type": "application/json"}
    )

    assert "can't be read" in message_of(response, 400)


@each_protocol
def test_a_large_body_is_a_413(api, path):
    assert "16 MiB" in message_of(api.post(path.format("idle"), content=bytes(17 << 20)), 413)


def test_a_route_that_is_not_served_answers_in_its_protocols_shape(api):
    message_of(api.post("/v2/repository/models/idle/load"), 404)
    message_of(api.get("/predictions/idle"), 405)
    message_of(api.post("/predictions/idle/2.0", json=1), 404)


@each_protocol
def test_a_wait_that_runs_out_cancels_the_job(api, path):
    response = api.post(path.format("idle"), params={"wait_s": 0.05}, json=BODY)

    assert "canceled" in message_of(response, 504)
    assert api.model("idle")["queued"] == 0


def test_tritons_timeout_bounds_the_wait(api):
    response = api.post("/v2/models/idle/infer", json=BODY | {"parameters": {"timeout": 50_000}})

    message_of(response, 504)
    assert api.model("idle")["queued"] == 0


@pytest.mark.parametrize(("priority", "ahead_of_normal"), [(1, 1), (3, 0)])
def test_tritons_priority_places_the_job(api, priority, ahead_of_normal):
    body = BODY | {"parameters": {"priority": priority}}
    normal = api.queue("idle", 1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.post, "/v2/models/idle/infer", json=body)
        eventually(lambda: api.model("idle")["queued"] == 2)
        position = api.job(normal)["position"]
        api.post("/v1/models/idle/cancel")

    assert position == ahead_of_normal
    message_of(waiting.result(), 409)


@pytest.mark.parametrize("count", [1, 3])
def test_a_client_that_leaves_takes_its_jobs_with_it(api, count):
    body = json.dumps({"instances": [0] * count})
    head = f"POST /v1/models/idle:predict HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"

    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        connection.sendall((head + body).encode())
        eventually(lambda: api.model("idle")["queued"] == count)

    eventually(lambda: api.model("idle")["queued"] == 0)


def test_when_one_instance_is_refused_the_others_are_canceled(api):
    response = api.post("/v1/models/narrow:predict", json={"instances": [1, 2, 3]})

    message_of(response, 429)
    assert api.model("narrow")["queued"] == 0


@each_protocol
def test_a_full_queue_says_when_to_come_back(api, path):
    api.queue("narrow", 1), api.queue("narrow", 2)
    response = api.post(path.format("narrow"), json=BODY)
    api.post("/v1/models/narrow/cancel")

    message_of(response, 503 if path == TORCHSERVE else 429)
    assert int(response.headers["Retry-After"]) >= 1


def test_a_model_without_a_worker_is_not_ready(api):
    assert api.get("/v2/health/live").status_code == api.get("/ping").status_code == 200
    message_of(api.get("/v2/health/ready"), 503)
    assert "No worker" in message_of(api.get("/v2/models/idle/ready"), 503)
    assert api.post("/v2/repository/index").json()[0]["state"] == "UNAVAILABLE"
    assert api.post("/v2/repository/index", json={"ready": True}).json() == []


def test_a_stopping_gateway_cancels_the_job_and_asks_for_a_retry(shared_stack, api):
    leaving = shared_stack.gateway()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(leaving.api.post, "/v2/models/idle/infer", json=BODY)
        eventually(lambda: api.model("idle")["queued"] == 1)
        leaving.stop()

    assert "stopping" in message_of(waiting.result(), 503)
    assert api.model("idle")["queued"] == 0


def test_keys_and_their_quotas_hold_in_every_protocol(shared_stack, api):
    key = shared_stack.run("keys", "create", "ann", "--max-queued", 1).stdout.strip()
    eventually(lambda: api.get("/v2").status_code == 401)
    strangers = [api.post(path.format("idle"), json=BODY) for path in PATHS]
    api.headers["Authorization"] = f"Bearer {key}"
    api.queue("idle", 1)

    for path, stranger in zip(PATHS, strangers, strict=True):
        message_of(stranger, 401)
        assert stranger.headers["WWW-Authenticate"] == "Bearer"
        over_quota = api.post(path.format("idle"), json=BODY)
        message_of(over_quota, 429)
        assert "Retry-After" in over_quota.headers


def test_without_redis_every_protocol_asks_for_a_retry(api, redis_server):
    redis_server.stop()

    for path in PATHS:
        response = api.post(path.format("idle"), json=BODY)
        assert "Redis" in message_of(response, 503)
        assert "Retry-After" in response.headers
    assert api.get("/ping").status_code == 500
