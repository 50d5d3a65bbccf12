"""The contract with Celery: stock clients, remote control and Flower, on real processes."""

import json
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import celery
import httpx
import pytest
from celery.exceptions import ChordError, TaskRevokedError

from benchmarks import load
from celeriac import JobFailed
from tests.harness import eventually, is_running


@pytest.fixture(scope="module")
def api(shared_stack):
    shared_stack.add_puppet("echo")
    shared_stack.add_puppet("other")
    api = shared_stack.serve(flower=True, FLOWER_UNAUTHENTICATED_API="true").api
    api.await_ready("echo", "other")
    return api


@pytest.fixture(scope="module")
def app(api, shared_stack):
    with celery.Celery(broker=shared_stack.redis_url, backend=shared_stack.redis_url) as app:
        eventually(lambda: app.control.ping(limit=1))
        yield app


@pytest.fixture(scope="module")
def flower(app, shared_stack):
    url = f"http://127.0.0.1:{shared_stack.flower_port}"
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        eventually(lambda: client.get("/api/workers?status=1").json())
        yield client


def task(app, model, *args, **options):
    return app.signature(f"model.{model}", args=args, queue=f"model.{model}", **options)


def ask(app):
    return app.control.inspect(timeout=30, limit=1)


def test_a_stock_client_gets_the_output_and_the_job_is_known_over_http(app, api):
    result = app.send_task(
        "model.echo", args=["hi"], kwargs={"params": {"n": 1}}, queue="model.echo", priority=3
    )

    assert result.get(60) == {"echo": "hi", "params": {"n": 1}, "edition": None}
    job = api.job(result.id)
    assert job["output"]["echo"] == "hi"
    assert abs(result.date_done - datetime.fromisoformat(job["finished_at"])).total_seconds() < 1e-3


def test_a_stock_clients_own_types_survive_both_ways_and_along_a_chain(app, api):
    now = datetime.now(UTC)
    values = [b"\x89PNG", b"text", now, now.date(), now.time(), Decimal("1.10"), uuid4()]
    reverse = {"do": "bytes", "data": b"\x89PNG"}

    echoed = task(app, "echo", values, kwargs={"params": {"at": now}}).delay().get(60)
    chained = (task(app, "echo", reverse) | task(app, "other")).delay()

    assert (echoed["echo"], echoed["params"]) == (values, {"at": now})
    assert chained.get(60)["echo"] == b"GNP\x89"
    assert api.job(chained.id)["output"]["echo"] == {"$bytes": "R05QiQ=="}


def test_a_retry_over_http_gives_the_model_a_stock_clients_own_types(app, api, shared_stack):
    failed = task(app, "other", {"do": "invalid", "price": Decimal("7.25")}).delay()
    failed.get(60, propagate=False)

    api.ended(api.post(f"/v1/jobs/{failed.id}/retry").json()["id"])

    assert (
        shared_stack.inputs_seen("other").count({"do": "invalid", "price": "Decimal('7.25')"}) == 2
    )


def test_a_tag_that_kombu_cannot_read_fails_its_job(app):
    with pytest.raises(JobFailed, match="Celery tagged can't be read: its type is unknown"):
        task(app, "echo", {"__type__": "money", "__value__": 1}).delay().get(60)


def test_async_result_follows_an_http_job(app, api):
    assert app.AsyncResult(api.queue("echo", 5)).get(60)["echo"] == 5


def test_a_failure_raises_with_its_code(app):
    with pytest.raises(JobFailed, match="expected something else") as raised:
        task(app, "echo", {"do": "invalid"}).delay().get(60)

    assert raised.value.code == "invalid_input"


def test_a_task_with_the_wrong_arguments_says_how_to_call_a_model(app):
    with pytest.raises(JobFailed, match=r"args=\[input\]"):
        task(app, "echo", 1, 2).delay().get(60)


def test_a_chain_feeds_one_model_to_the_next(app):
    assert (task(app, "echo", 1) | task(app, "other")).delay().get(60)["echo"]["echo"] == 1


def test_a_chain_stops_at_a_failure(app):
    with pytest.raises(JobFailed):
        (task(app, "echo", {"do": "invalid"}) | task(app, "other")).delay().get(60)


def test_a_chord_gathers_in_order(app):
    chord = celery.chord([task(app, "echo", n) for n in range(5)], task(app, "other"), app=app)

    assert [part["echo"] for part in chord.delay().get(60)["echo"]] == list(range(5))


def test_a_countdown_holds_its_job_back_and_no_other(app):
    late = task(app, "echo", "late").apply_async(countdown=3600)
    sent_at = time.time()
    soon = task(app, "echo", "soon").apply_async(countdown=0.5)

    assert soon.get(60)["echo"] == "soon"
    assert soon.date_done.timestamp() >= sent_at + 0.5
    assert late.state == "PENDING"
    late.revoke()
    with pytest.raises(TaskRevokedError):
        late.get(60)


def test_an_expired_task_reaches_no_model(app, shared_stack):
    result = task(app, "echo", "stale").apply_async(expires=datetime.now(UTC) - timedelta(hours=1))

    with pytest.raises(TaskRevokedError):
        result.get(60)
    assert "stale" not in shared_stack.inputs_seen("echo")


def test_revoking_a_part_ends_its_chord_and_reaches_no_model(app, api, shared_stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    parts = [task(app, "echo", "kept"), task(app, "echo", "revoked")]
    result = celery.chord(parts, task(app, "other"), app=app).delay()
    revoked = result.parent.results[1]
    revoked.revoke()
    eventually(lambda: revoked.state == "REVOKED")
    gate.open()

    with pytest.raises(ChordError):
        result.get(60, propagate=True, follow_parents=False)
    assert "revoked" not in shared_stack.inputs_seen("echo")


def test_inspect_answers_during_a_long_call(app, api, gate):
    job_id = api.queue("echo", {"gate": gate.name})
    api.await_running(job_id)

    ((pong,), (active,), (stats,)) = (
        reply.values() for reply in (ask(app).ping(), ask(app).active(), ask(app).stats())
    )

    assert pong == {"ok": "pong"}
    assert [(job["id"], job["name"]) for job in active] == [(job_id, "model.echo")]
    assert active[0]["worker_pid"] in stats["pool"]["processes"]
    assert stats["total"]["model.echo"] > 0


def test_a_malformed_message_is_set_aside_and_its_neighbours_run(api, shared_stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    before = api.queue("echo", "before", priority="high")
    headers_only = json.dumps({"headers": {"id": "no-body"}})
    shared_stack.redis.lpush("model.echo", b"\xff not json", "[1]", headers_only)
    after = api.queue("echo", "after", priority="high")
    gate.open()

    assert [api.ended(job_id)["status"] for job_id in (before, after)] == ["succeeded"] * 2
    assert api.ended("no-body")["error"]["code"] == "invalid_input"
    assert shared_stack.redis.lrange("celeriac:malformed", 0, -1) == [b"[1]", b"\xff not json"]


def test_a_message_that_was_sent_twice_runs_once(app, api, shared_stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    results = [task(app, "echo", "twin").apply_async(task_id="sent-twice") for _ in range(2)]
    gate.open()

    assert results[0].get(60)["echo"] == "twin"
    eventually(lambda: api.model("echo")["running"] == api.model("echo")["queued"] == 0)
    assert shared_stack.inputs_seen("echo").count("twin") == 1


def test_a_purged_queue_cancels_its_jobs(app, api, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    job_id = api.queue("echo", "purged")
    with app.connection() as connection:
        connection.default_channel.queue_purge("model.echo")

    assert api.ended(job_id)["status"] == "canceled"


def test_flower_shows_a_row_without_input_or_output(api, flower):
    job_id = api.predict("other", "private words").json()["id"]

    def row():
        response = flower.get(f"/api/task/info/{job_id}")
        return response.is_success and response.json()["state"] == "SUCCESS" and response

    assert eventually(row).json()["name"] == "model.other"
    assert "private words" not in row().text + flower.get(f"/task/{job_id}").text


def test_flower_shows_queue_lengths(api, flower, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    for priority in ("high", "normal", "low"):
        api.queue("echo", 1, priority=priority)

    def lengths():
        queues = flower.get("/api/queues/length").json()["active_queues"]
        return {queue["name"]: queue["messages"] for queue in queues}

    assert lengths() == {"model.echo": 3, "model.other": 0}


def test_flower_samples_a_flood_but_shows_its_failures(api, flower):
    def request(n):
        order = {"do": "invalid"} if n == 2900 else n
        return load.post("/v1/models/other/predict", {"input": order})

    replies = load.closed_loop(api.port, request, clients=50, count=3000)
    (failed,) = [reply.json()["job"]["id"] for reply in replies if reply.status != 200]

    eventually(lambda: failed in flower.get("/api/tasks?state=FAILURE").json())
    assert len(flower.get("/api/tasks?taskname=model.other").json()) < 2000


def test_grow_shrink_and_restart_act_on_the_replicas(app, api):
    app.control.pool_grow(1)
    api.await_ready("echo", replicas=2)
    app.control.pool_shrink(1)
    eventually(lambda: len(api.replicas("echo")) == 1)
    (old,) = api.replicas("echo")

    app.control.pool_restart()

    eventually(lambda: not is_running(old["pid"]))
    assert api.predict("echo", 1).status_code == 200


def test_a_count_of_replicas_lasts_until_the_manifests_own_is_edited(app, api, shared_stack):
    app.control.add_consumer("model.other")
    app.control.cancel_consumer("model.echo")
    api.await_ready("other", replicas=2)
    eventually(lambda: not api.replicas("echo"))

    shared_stack.add_puppet("echo", replicas=1)
    app.control.pool_restart()

    api.await_ready("echo")
    (stats,) = ask(app).stats().values()
    assert stats["pool"]["max-concurrency"] == 3


def test_the_stock_worker_command_starts_from_the_variables(stack):
    stack.add_puppet("echo")
    stack.start_redis()
    command = [sys.executable, "-m", "celery", "-A", "celeriac_workers", "worker"]
    stack.start("celery", command, CELERIAC_SOURCE=str(stack.repository))

    with celery.Celery(broker=stack.redis_url, backend=stack.redis_url) as app:
        assert task(app, "echo", 1).delay().get(60)["echo"] == 1
