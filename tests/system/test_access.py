"""API keys, quotas, and listening beyond loopback."""

import json

import pytest

from celeriac import Client
from celeriac._settings import Settings
from celeriac._sql.api_keys import create_key, revoke_key
from celeriac._sql.database import Database
from tests.harness import ROOT, Api, eventually
from tests.postgres import start_postgres


def with_key(api, key):
    client = Api(api.port)
    client.headers["Authorization"] = f"Bearer {key}"
    # Until the gateway has seen its first key, it lets everyone in as nobody.
    eventually(lambda: api.get("/v1/models", headers={"Authorization": ""}).status_code == 401)
    eventually(lambda: client.get("/v1/models").status_code == 200)
    return client


@pytest.fixture(scope="module")
def serve(shared_stack):
    shared_stack.add_puppet("echo")
    flows = [ROOT / "tests" / "models" / "flows.py"]
    shared_stack.add_model("flow", flows, runtime="pipeline", source="flows.py:script")
    serve = shared_stack.serve(CELERIAC_LOG_FORMAT="json", CELERIAC_LOG_LEVEL="debug")
    serve.api.await_ready("echo", "flow")
    return serve


@pytest.fixture(scope="module")
def callers(serve, shared_stack):
    created = shared_stack.run("keys", "create", "web", "--max-queued", 3)
    assert serve.api.get("/v1/models").status_code == 401
    database = Database(f"sqlite:///{shared_stack.state / 'history.db'}")
    keys = [
        created.stdout.removesuffix("\n"),
        create_key(database, "batch", admin=False, max_queued=None),
        create_key(database, "root", admin=True, max_queued=None),
    ]
    return [with_key(serve.api, key) for key in keys]


def test_every_route_but_the_probes_and_the_docs_needs_a_key(serve, callers):
    paths = serve.api.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]

    let_in = {path for method, path in routes if serve.api.request(method, path).status_code != 401}

    assert len(routes) > 15
    assert let_in == {"/healthz", "/readyz", "/ping", "/v2/health/live", "/v2/health/ready"}
    assert serve.api.get("/docs").status_code == 200
    assert serve.api.get("/metrics", headers={"Authorization": "Bearer x"}).status_code == 401


def test_a_caller_sees_and_cancels_only_its_own_jobs_and_an_admin_sees_all(callers, gate):
    web, batch, root = callers
    job_id = web.queue("echo", {"gate": gate.name})

    assert batch.post(f"/v1/jobs/{job_id}/cancel").status_code == 404
    assert batch.post("/v1/models/echo/cancel").status_code == 403
    assert batch.delete("/v1/models/echo").status_code == 403
    gate.open()
    assert web.ended(job_id)["status"] == root.job(job_id)["status"] == "succeeded"
    assert batch.job(job_id)["code"] == "unknown_job"
    eventually(lambda: job_id in web.get("/v1/jobs").text)
    assert job_id in root.get("/v1/jobs").text
    assert job_id not in batch.get("/v1/jobs").text


def test_a_step_belongs_to_the_caller_of_its_run(callers):
    web, batch, _ = callers

    (step,) = web.predict("flow", [["call", "echo", 1]]).json()["steps"]

    assert web.job(step["id"])["status"] == "succeeded"
    assert batch.job(step["id"])["code"] == "unknown_job"


def test_idempotency_keys_are_each_callers_own(callers):
    headers = {"Idempotency-Key": "same"}

    assert len({caller.submit("echo", 1, headers).json()["id"] for caller in callers}) == 3


def test_a_quota_refuses_one_caller_and_no_other(callers, gate):
    web, batch, _ = callers
    web.await_running(web.queue("echo", {"gate": gate.name}))
    ids = [web.queue("echo", n) for n in range(3)]

    refused = web.submit("echo", 3)

    assert (refused.status_code, refused.json()["code"]) == (429, "quota_exceeded")
    assert refused.headers["retry-after"]
    assert batch.submit("echo", 1).status_code == 202
    web.post(f"/v1/jobs/{ids[0]}/cancel")
    assert web.submit("echo", 3).status_code == 202


def listed(caller, query):
    """The jobs of every page."""
    jobs, cursor = [], ""
    while cursor is not None:
        page = caller.get(f"/v1/jobs?limit=4&cursor={cursor}&{query}").raise_for_status().json()
        jobs, cursor = jobs + page["jobs"], page["next"]
    return jobs


def test_keys_share_by_weight_and_list_and_cancel_their_own_waiting_jobs(
    callers, shared_stack, gate
):
    _, batch, root = callers
    created = shared_stack.run("keys", "create", "heavy", "--weight", 2)
    heavy = with_key(root, created.stdout.strip())
    eventually(lambda: not shared_stack.leftovers())
    batch.await_running(running := batch.queue("echo", {"gate": gate.name}))
    ids = {caller: [caller.queue("echo", n) for n in range(6)] for caller in (batch, heavy)}

    queued = listed(root, "status=queued")

    assert "".join(job["caller"][0] for job in queued) == "bhhbhhbhhbbb"
    assert [job["position"] for job in queued] == list(range(12))
    for lister, query in ((heavy, ""), (heavy, "caller=heavy"), (root, "caller=heavy&model=echo")):
        assert [job["id"] for job in listed(lister, f"status=queued&{query}")] == ids[heavy]
    assert [job["id"] for job in listed(batch, "status=running")] == [running]
    assert listed(heavy, "status=running") == listed(root, "status=running&model=flow") == []
    assert heavy.get("/v1/jobs?caller=batch").status_code == 403
    assert heavy.post("/v1/models/echo/cancel?caller=batch").status_code == 403

    assert heavy.post("/v1/models/echo/cancel?caller=heavy").json() == {"canceled": 6}
    assert [job["id"] for job in listed(root, "status=queued")] == ids[batch]
    variables = {"CELERIAC_URL": root.url, "CELERIAC_API_KEY": root.headers["Authorization"][7:]}
    printed = shared_stack.run(
        "jobs", "list", "--status", "queued", "--caller", "batch", **variables
    )
    assert [line.split()[0] for line in printed.stdout.splitlines()[1:]] == ids[batch]
    printed = shared_stack.run(
        "jobs", "cancel", "--model", "echo", "--caller", "batch", **variables
    )
    assert printed.stdout == "Canceled 6 of echo's jobs.\n"
    assert eventually(lambda: len(listed(root, "caller=heavy&status=canceled")) == 6)


@pytest.mark.parametrize("query", ["state=queued", "status=waiting", "status=queued&cursor=x"])
def test_an_unknown_filter_is_refused(callers, query):
    assert callers[2].get(f"/v1/jobs?{query}").json()["code"] == "invalid_request"


def test_a_key_may_not_go_above_its_priority_and_gets_that_by_default(callers, shared_stack, gate):
    created = shared_stack.run("keys", "create", "capped", "--max-priority", "low")
    capped, batch = with_key(callers[2], created.stdout.strip()), callers[1]
    batch.await_running(batch.queue("echo", {"gate": gate.name}))

    refused = capped.submit("echo", 1, priority="normal")

    assert (refused.status_code, "up to low" in refused.text) == (403, True)
    job_id = capped.queue("echo", 1)
    batch.queue("echo", 2)
    assert capped.job(job_id)["position"] == 1
    with Client(capped.url, created.stdout.strip()) as client:
        assert client.submit("echo", 3).position == 2


def test_logs_are_json_with_the_jobs_id_and_hold_no_secret_input_or_output(
    serve, callers, shared_stack
):
    web = callers[1]
    web.predict("echo", "confidential").raise_for_status()
    job_id = web.predict("echo", {"do": "raise", "text": "confidential"}).json()["job"]["id"]
    key = web.headers["Authorization"].split()[1]

    (line,) = [json.loads(line) for line in serve.log().splitlines() if job_id in line]
    assert (line["job"], line["level"]) == (job_id, "error")
    assert "puppet.py" in line["traceback"]
    stored = b"".join(f.read_bytes() for f in shared_stack.state.rglob("*") if f.is_file())
    assert key.encode() not in stored
    for secret in ("confidential", key, shared_stack.redis_url.split(":")[2]):
        assert secret not in serve.log() + web.get("/metrics").text


def test_keys_are_listed_and_mistakes_get_a_sentence(callers, shared_stack):
    listed = json.loads(shared_stack.run("keys", "list", "--json").stdout)["keys"]

    assert [(key["name"], key["max_queued"]) for key in listed][:2] == [("web", 3), ("batch", None)]
    assert "already named web" in shared_stack.run("keys", "create", "web").stderr
    assert "No key in use is named nope" in shared_stack.run("keys", "revoke", "nope").stderr


def test_the_gateway_stays_closed_without_its_database_and_after_the_last_key(stack):
    postgres = start_postgres(stack)
    stack.environment["CELERIAC_DATABASE_URL"] = postgres.url
    stack.add_puppet("echo")
    stack.start_redis()
    gateway, database = stack.gateway(), Database(postgres.url)
    caller = with_key(gateway.api, create_key(database, "only", admin=False, max_queued=None))
    eventually(lambda: b"only" in (stack.redis.get("celeriac:api_keys") or b""))

    postgres.stop()
    gateway.kill_tree()
    gateway.start()

    eventually(lambda: caller.submit("echo", 1).status_code == 202)
    assert gateway.api.submit("echo", 1).status_code == 401
    postgres.start()
    revoke_key(database, "only")
    eventually(lambda: caller.submit("echo", 1).status_code == 401)
    assert gateway.api.submit("echo", 1).status_code == 401


@pytest.mark.parametrize(
    ("role", "remedy"),
    [("serve", "keys create"), ("gateway", "keys create"), ("flower", "FLOWER_BASIC_AUTH")],
)
def test_listening_beyond_loopback_is_refused_without_a_key_or_a_login(stack, role, remedy):
    # An address for documentation, which no machine has: nothing listens even if the guard fails.
    result = stack.run(role, "--host", "192.0.2.1")

    assert result.returncode == 1
    assert remedy in result.stderr
    assert "--allow-anonymous" in result.stderr


def test_only_loopback_or_an_explicit_wish_needs_no_login():
    assert not any(Settings(host=host).needs_login for host in ("127.0.0.1", "::1", "localhost"))
    assert all(Settings(host=host).needs_login for host in ("0.0.0.0", "::", "", "gateway"))
    assert not Settings(host="0.0.0.0", allow_anonymous=True).needs_login
