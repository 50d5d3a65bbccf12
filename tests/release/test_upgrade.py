"""What the last release stored opens whole, and its roles can do no harm afterwards."""

import json

import celery
import pytest
from standardwebhooks import Webhook

from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import FORMAT_VERSION, prepare
from tests.harness import eventually
from tests.release import as_released, is_in_history
from tests.release.freeze import FROZEN, LARGE, VARIABLES, add_models, restore
from tests.system.test_webhooks import Receiver


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def frozen(receiver):
    return json.loads(
        FROZEN.read_text().replace("127.0.0.1:9", f"127.0.0.1:{receiver.server_port}")
    )


@pytest.fixture(scope="module")
def api(shared_stack, frozen):
    """Today's gateway on the release's data. The tests that need a worker come last."""
    shared_stack.environment |= VARIABLES | {"CELERIAC_RETENTION_S": "1e10"}
    add_models(shared_stack)
    shared_stack.start_redis()
    restore(shared_stack, frozen)
    api = shared_stack.gateway().api
    api.headers["Authorization"] = f"Bearer {frozen['key']}"
    return api


def test_ended_jobs_read_as_they_did_from_sql_and_from_redis(api, frozen):
    for job in frozen["ended"].values():
        assert api.job(job["id"]) == job | {"caller": "web"} | dict.fromkeys(
            ("metadata", "usage", "progress")
        )


def test_the_api_key_works_and_has_the_usual_share(api, shared_stack):
    (key,) = json.loads(shared_stack.run("keys", "list", "--json").stdout)["keys"]

    assert (key["max_queued"], key["weight"], key["max_priority"]) == (50, 1, None)
    assert api.get("/v1/models", headers={"Authorization": "Bearer x"}).status_code == 401


def test_waiting_jobs_keep_their_order_behind_the_one_that_was_running(api, frozen):
    listed = api.get("/v1/jobs?status=queued&model=held").json()["jobs"]

    names = {job_id: name for name, job_id in frozen["ids"].items()}
    order = [names[job["id"]] for job in listed if job["id"] in names]
    assert order == ["urgent", "running", "first", "keyed", "large", "overdue"]


def test_an_idempotency_key_still_gives_its_job(api, frozen):
    headers = {"Idempotency-Key": "once"}

    assert api.queue("held", "keyed", headers=headers) == frozen["ids"]["keyed"]
    assert api.submit("held", "other", headers).json()["code"] == "idempotency_conflict"


def test_every_job_ends_as_it_would_have(api, shared_stack, frozen, receiver):
    ids, stack = frozen["ids"], shared_stack
    (stack.folder / "gate").touch()
    stack.worker()
    stack.keeper()

    jobs = {name: api.ended(ids[name]) for name in ("running", "first", "large", "run", "overdue")}
    assert (jobs["running"]["status"], jobs["running"]["attempts"]) == ("succeeded", 2)
    assert jobs["first"]["output"] == {"echo": "first", "params": {"p": 2}, "edition": None}
    assert jobs["large"]["output"]["echo"] == LARGE
    assert jobs["overdue"]["status"] == "expired"
    before, (step, (nested,)) = jobs["run"]["output"]
    assert [each["echo"] for each in (before, step, nested)] == ["done before", "step", "nested"]
    assert len(jobs["run"]["steps"]) == 3
    with celery.Celery(broker=stack.redis_url, backend=stack.redis_url) as app:
        assert app.AsyncResult(ids["chain"]).get(60)["echo"]["echo"] == "stock"
        assert app.AsyncResult(ids["countdown"]).get(60)["echo"] == "later"
        assert app.AsyncResult(ids["unarchived"]).get(60)["echo"] == "hooked"
    assert not {"done before", "unwanted", "overdue"} & {
        *filter(str.__instancecheck__, stack.inputs_seen("echo") + stack.inputs_seen("held"))
    }

    eventually(lambda: len(receiver.received["/hook"]) == 2)
    signed = Webhook(VARIABLES["CELERIAC_WEBHOOK_SECRET"])
    delivered = {signed.verify(*request)["id"] for request in receiver.received["/hook"]}
    assert delivered == {ids["unarchived"], ids["urgent"]}
    eventually(lambda: not stack.leftovers())
    for kind in ("waiting", "marks", "totals", "running", "claimed_at", "bell", "upgrading"):
        assert stack.redis.keys(f"celeriac:{kind}*") == []


def test_failed_jobs_can_be_retried_and_counters_go_on(api, frozen):
    for name in ("failed", "failed, unarchived"):
        retried = api.post(f"/v1/jobs/{frozen['ids'][name]}/retry").json()["id"]
        assert api.ended(retried)["error"]["message"] == "expected something else"

    assert 'celeriac_jobs_total{model="echo",status="failed"} 4.0' in api.get("/metrics").text


@pytest.mark.skipif(not is_in_history(), reason="The release is not in this clone's history.")
def test_roles_of_the_release_that_are_still_up_can_neither_take_nor_lose_a_job(stack, gate):
    stack.add_puppet("echo")
    stack.start_redis()
    with as_released(stack):
        worker, old = stack.worker(), stack.gateway().api
        ids = [old.queue("echo", {"gate": gate.name})]
        old.await_running(ids[0])
        ids += [old.queue("echo", n) for n in range(600)]

        connection = BlockingConnection(stack.redis_access)
        connection.run(prepare(connection))
        gate.open()

        assert old.submit("echo", "refused").status_code == old.get("/readyz").status_code == 500
        assert worker.popen.wait(60) == 1
        assert f"holds data in format {FORMAT_VERSION}" in stack.run("keeper").stderr
    stack.worker()
    api = stack.gateway().api
    assert [api.ended(job_id)["output"]["echo"] for job_id in ids[1:]] == list(range(600))
    assert api.ended(ids[0])["attempts"] == 2
    assert stack.inputs_seen("echo")[2:] == list(range(600))
