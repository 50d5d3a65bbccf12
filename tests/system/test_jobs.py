"""Submitting, waiting, polling and canceling, through `celeriac serve`."""

import base64
import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import load
from tests.harness import eventually


@pytest.fixture(scope="module")
def api(shared_stack):
    shared_stack.add_puppet("echo", params={"tone": "plain"}, examples=["warm"])
    shared_stack.add_puppet("wide", replicas=2, batch={"max_size": 256})
    shared_stack.add_puppet("patient", batch={"max_size": 3, "max_wait_s": 60})
    shared_stack.add_puppet("lazy", preload=False)
    api = shared_stack.serve("--gateways", 2).api
    api.await_ready("echo", "patient")
    api.await_ready("wide", replicas=2)
    return api


def test_predict_answers_with_the_whole_job(api):
    job = api.predict("echo", "héllo <b>").raise_for_status().json()

    assert job["output"] == {"echo": "héllo <b>", "params": {"tone": "plain"}, "edition": None}
    assert uuid.UUID(job["id"]).version == 7
    assert (job["status"], job["attempts"], job["batch_size"]) == ("succeeded", 1, 1)
    assert (job["error"], job["warnings"], job["usage"]) == (None, [], None)
    assert job["created_at"] and job["finished_at"] and job["model_version"]
    assert min(job["timings"].values()) >= 0
    assert api.job(job["id"]) == job


def test_a_client_that_awaits_continue_and_asks_to_close_gets_a_large_answer_whole(api):
    text = "x" * 3_000_000
    request = load.post(
        "/v1/models/echo/predict", {"input": text}, expect="100-continue", connection="close"
    )
    head, gap, body = request.partition(b"\r\n\r\n")

    with socket.create_connection(("127.0.0.1", api.port), timeout=60) as client:
        client.sendall(head + gap)
        assert client.recv(100) == b"HTTP/1.1 100 Continue" + gap
        client.sendall(body)
        response = client.makefile("rb").read()

    assert json.loads(response.partition(gap)[2])["output"]["echo"] == text


def test_a_replica_is_warmed_up_before_it_is_ready(api, shared_stack):
    assert shared_stack.inputs_seen("echo")[0] == "warm"


def test_a_submitted_job_can_be_polled_where_its_location_says(api, gate):
    accepted = api.submit("echo", {"gate": gate.name})
    assert accepted.status_code == 202
    api.await_running(accepted.json()["id"])
    gate.open()

    assert api.get(accepted.headers["location"] + "?wait_s=60").json()["status"] == "succeeded"


def test_a_wait_that_runs_out_gives_202_and_the_job_goes_on(api, gate):
    response = api.predict("echo", {"gate": gate.name}, wait_s=0.05)
    gate.open()

    assert response.status_code == 202
    assert api.ended(response.json()["id"])["status"] == "succeeded"


def test_prefer_wait_makes_a_submit_wait(api):
    response = api.submit("echo", 1, headers={"Prefer": "respond-async, wait=60"})

    assert (response.status_code, response.headers["preference-applied"]) == (200, "wait=60")


def test_a_canceled_job_stays_canceled_when_its_model_answers(api, gate):
    job_id = api.queue("echo", {"gate": gate.name})
    api.await_running(job_id)

    assert api.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "canceled"
    gate.open()
    api.predict("echo", "after").raise_for_status()
    assert api.job(job_id)["status"] == "canceled"


def test_canceling_an_ended_job_changes_nothing(api):
    job = api.predict("echo", 1).json()

    assert api.post(f"/v1/jobs/{job['id']}/cancel").json() == job


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("GET", f"/v1/jobs/{uuid.UUID(int=7)}", "", 404, "unknown_job"),
        ("POST", "/v1/jobs/%00/cancel", "", 404, "unknown_job"),
        ("POST", "/v1/models/nope/jobs", '{"input": 1}', 404, "unknown_model"),
        ("POST", "/v1/models/echo/jobs", "{}", 422, "invalid_request"),
        ("POST", "/v1/models/echo/jobs", '{"input": 1, "prority": "low"}', 422, "invalid_request"),
        ("POST", "/v1/models/echo/predict?wait_s=nan", '{"input": 1}', 422, "invalid_request"),
        ("POST", "/v1/models/echo/predict", '{"input": {"do": "invalid"}}', 422, "invalid_input"),
        ("POST", "/v1/models/echo/predict", '{"input": {"$bytes": "%"}}', 422, "invalid_input"),
        ("POST", "/v1/models/echo/predict", '{"input": {"do": "raise"}}', 500, "model_error"),
        ("POST", "/v1/models/echo/predict", '{"input": {"do": "unencodable"}}', 500, "model_error"),
    ],
)
def test_errors_are_problem_documents(api, method, path, body, status, code):
    response = api.request(method, path, content=body)

    assert response.headers["content-type"] == "application/problem+json"
    assert (response.status_code, response.json()["code"]) == (status, code)


def test_a_model_sees_bytes_even_megabytes_of_them(api):
    data = bytes(range(256)) * 8000
    order = {"do": "bytes", "data": {"$bytes": base64.b64encode(data).decode()}}

    assert base64.b64decode(api.predict("echo", order).json()["output"]["$bytes"]) == data[::-1]


def test_only_jobs_with_equal_params_share_a_call(api, shared_stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    ids = [api.queue("echo", f"mixed {n}", params={"n": n % 2}) for n in range(6)]
    gate.open()

    for n, job in enumerate(map(api.ended, ids)):
        assert job["output"]["echo"] == f"mixed {n}"
        assert (job["output"]["params"], job["batch_size"]) == ({"tone": "plain", "n": n % 2}, 3)


def test_max_wait_lets_a_batch_fill(api):
    ids = [api.queue("patient", n) for n in range(3)]

    assert [api.ended(job_id)["batch_size"] for job_id in ids] == [3, 3, 3]


def test_a_model_without_preload_loads_at_its_first_job(api, shared_stack):
    eventually(lambda: api.replicas("lazy", "unloaded"))
    assert not shared_stack.journal("lazy", "load")

    assert api.predict("lazy", 1).status_code == 200


def test_a_backlog_is_served_in_full_batches_by_both_replicas(api, shared_stack, gate):
    for _ in range(2):
        api.await_running(api.queue("wide", {"gate": gate.name}))
    path = "/v1/models/wide/jobs"
    load.closed_loop(api.port, lambda n: load.post(path, {"input": n}), clients=50, count=5000)
    gate.open()
    eventually(lambda: len(shared_stack.inputs_seen("wide")) == 5002)

    full = [call for call in shared_stack.journal("wide") if len(call["inputs"]) == 256]
    assert len(full) == 5000 // 256
    assert len({call["pid"] for call in full}) == 2


def test_a_thousand_waiters_get_their_own_answers_over_a_few_connections(api, shared_stack, gate):
    def connections():
        return shared_stack.redis.info("clients")["connected_clients"]

    def request(n):
        return load.post("/v1/models/echo/predict?wait_s=120", {"input": n})

    api.await_running(api.queue("echo", {"gate": gate.name}))
    before = connections()
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(load.closed_loop, api.port, request, clients=1000, count=1000)
        try:
            eventually(lambda: api.model("echo")["queued"] == 1000)
            during = connections()
        finally:
            gate.open()

    assert {r.number: r.json()["output"]["echo"] for r in replies.result()} == {
        n: n for n in range(1000)
    }
    assert during - before <= 8


def test_one_idempotency_key_gives_one_job_also_when_sent_at_once(api, shared_stack):
    request = load.post("/v1/models/echo/predict", {"input": "once"}, idempotency_key='"k1"')

    replies = load.closed_loop(api.port, lambda _: request, clients=40, count=40)

    assert len({reply.json()["id"] for reply in replies}) == 1
    assert shared_stack.inputs_seen("echo").count("once") == 1


def test_an_idempotency_key_ignores_spacing_but_not_another_body(api):
    def send(body):
        return api.post("/v1/models/echo/jobs", content=body, headers={"Idempotency-Key": "k2"})

    first = send('{"input": {"a": 1, "b": 2}}').json()

    assert send('{"input":{"b":2,"a":1}}').json()["id"] == first["id"]
    other = send('{"input": 3}')
    assert (other.status_code, other.json()["code"]) == (422, "idempotency_conflict")


def test_metadata_comes_back_with_the_job_and_is_part_of_its_request(api):
    metadata = {"order": 2**70, "tags": [], "é": {"nul": "\0", "none": None}}
    headers = {"Idempotency-Key": "with metadata"}

    job = api.submit("echo", 1, headers, metadata=metadata).json()

    ended = api.ended(job["id"])
    assert (job["metadata"], job["caller"]) == (metadata, None)
    assert (ended["metadata"], ended["created_at"]) == (metadata, job["created_at"])
    eventually(lambda: ended in api.get("/v1/jobs?limit=5").json()["jobs"])
    assert api.submit("echo", 1, headers).json()["code"] == "idempotency_conflict"
    assert api.submit("echo", 1, metadata={"a": "x" * 4088}).status_code == 202
    assert api.submit("echo", 1, metadata={"a": "x" * 4089}).json()["code"] == "too_large"
    assert api.submit("echo", 1, metadata=[]).json()["code"] == "invalid_request"


def test_the_openapi_example_is_a_request_that_works(api):
    paths = api.get("/openapi.json").json()["paths"]
    body = paths["/v1/models/{model}/predict"]["post"]["requestBody"]["content"]["application/json"]

    example = json.dumps(body["examples"]["plain"]["value"])

    assert api.post("/v1/models/echo/predict", content=example).status_code == 200


def test_nothing_is_left_in_redis_afterwards(api, shared_stack):
    eventually(lambda: not shared_stack.leftovers())
