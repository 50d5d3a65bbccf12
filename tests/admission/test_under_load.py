"""A whole server. After each test every counter must be back at zero."""

import socket
from contextlib import contextmanager

import pytest

from benchmarks.load import get, post
from tests.harness import eventually

CALL_S = 0.2


@pytest.fixture(scope="module")
def server(shared_stack):
    stack, one_by_one = shared_stack, {"batch": {"max_size": 1}}
    stack.add_puppet("slow", {"call_s": CALL_S}, examples=[0], queue={"max_jobs": 20}, **one_by_one)
    stack.add_puppet("quick", **one_by_one)
    stack.add_puppet("stale", examples=[{"sleep": 0.5}])
    server = stack.serve(CELERIAC_WEBHOOK_SECRET="c2VjcmV0", CELERIAC_WEBHOOK_ALLOW="127.0.0.1/32")
    server.api.await_ready("slow", "quick", "stale")
    eventually(lambda: all(server.api.model(name)["eta_s"] for name in ("slow", "stale")))
    return server


@pytest.fixture
def api(server, shared_stack):
    yield server.api
    eventually(lambda: not shared_stack.leftovers())
    assert "Traceback" not in server.log()


@pytest.fixture
def hold(api, gate):
    """Keeps a model's one replica busy until the gate opens."""

    def hold(model):
        api.await_running(job_id := api.queue(model, {"gate": gate.name}))
        return job_id

    yield hold
    gate.open()


def cancel(api, job_ids):
    for job_id in job_ids:
        api.post(f"/v1/jobs/{job_id}/cancel")


@contextmanager
def connection(api, request):
    with socket.create_connection(("127.0.0.1", api.port)) as caller:
        caller.sendall(request)
        yield


def test_a_job_has_a_position_and_an_eta_at_submit_and_at_each_poll(api, hold):
    running = hold("slow")
    jobs = [api.submit("slow", n).json() for n in range(10)]

    assert [job["position"] for job in jobs] == list(range(10))
    assert all(job["eta_s"] >= (job["position"] + 1) * CALL_S for job in jobs)
    cancel(api, [job["id"] for job in jobs[:8]])
    polled = api.job(jobs[-1]["id"])
    assert polled["position"] == 1
    assert 2 * CALL_S <= polled["eta_s"] < jobs[-1]["eta_s"]
    assert api.job(running)["position"] == 0
    assert api.job(running)["eta_s"] >= 0


def test_a_deadline_out_of_reach_is_refused_at_once_with_the_wait(api, hold):
    hold("slow")
    waiting = [api.queue("slow", n) for n in range(19)]

    response = api.submit("slow", "late", deadline_s=1)

    problem = response.json()
    assert (response.status_code, problem["code"]) == (429, "deadline_unreachable")
    assert (problem["limit"], problem["eta_s"] >= 20 * CALL_S) == ("deadline", True)
    assert problem["retry_after_s"] == pytest.approx(problem["eta_s"] - 1, abs=0.01)
    assert 0 <= int(response.headers["Retry-After"]) - problem["retry_after_s"] <= 1
    cancel(api, [*waiting, api.queue("slow", "in time", deadline_s=600)])


def test_a_full_queue_is_refused_with_the_wait(api, hold):
    hold("slow")
    waiting = [api.queue("slow", n) for n in range(20)]

    problem = api.submit("slow", "one more").json()

    assert (problem["code"], problem["limit"]) == ("queue_full", "max_jobs")
    assert problem["eta_s"] >= 21 * CALL_S
    assert "queue.max_jobs" in problem["detail"]
    cancel(api, waiting)


def test_an_idle_model_accepts_a_deadline_that_its_estimate_rules_out(api, hold, gate):
    assert api.model("stale")["eta_s"] >= 0.5
    running = hold("stale")
    assert api.submit("stale", "busy", deadline_s=0.01).status_code == 429
    gate.open()
    api.ended(running)

    assert api.submit("stale", "idle", deadline_s=0.01).status_code == 202


def test_an_expired_job_never_reaches_the_model(api, hold, gate, shared_stack):
    hold("quick")

    assert api.predict("quick", "too late", deadline_s=0.5).json()["code"] == "expired"
    gate.open()
    assert api.predict("quick", "next").status_code == 200
    assert "too late" not in shared_stack.inputs_seen("quick")


def test_higher_goes_first_and_each_lower_priority_gets_one_job_in_twenty(
    api, hold, gate, shared_stack
):
    hold("quick")
    levels = ("low", "normal", "high")
    job_ids = [api.queue("quick", level, priority=level) for level in levels for _ in range(40)]

    gate.open()
    for job_id in job_ids:
        api.ended(job_id)

    order = [input for input in shared_stack.inputs_seen("quick") if input in levels]
    assert [order[:40].count(level) for level in levels] == [2, 2, 36]
    assert order[60:80].count("normal") == 19


def test_a_caller_who_leaves_with_no_way_back_has_its_job_canceled(api, hold, gate, shared_stack):
    hold("quick")

    with connection(api, post("/v1/models/quick/predict", {"input": "abandoned"})):
        eventually(lambda: api.model("quick")["queued"] == 1)

    eventually(lambda: api.model("quick")["queued"] == 0)
    gate.open()
    assert api.predict("quick", "next").status_code == 200
    assert "abandoned" not in shared_stack.inputs_seen("quick")


def test_a_job_that_can_be_found_again_outlives_its_connection(api, hold, gate, shared_stack):
    hold("quick")
    path, polled = "/v1/models/quick/predict", api.queue("quick", "polled")
    with (
        socket.create_server(("127.0.0.1", 0)) as receiver,
        connection(api, get(f"/v1/jobs/{polled}?wait_s=60")),
        connection(api, post(path, {"input": "keyed"}, idempotency_key="k")),
    ):
        hooked = {"input": "hooked", "webhook": f"http://127.0.0.1:{receiver.getsockname()[1]}/"}
        with connection(api, post(path, hooked)):
            eventually(lambda: api.model("quick")["queued"] == 3)
    # This caller leaves last, so its job's end shows that the others' leaving was noticed too.
    with connection(api, post(path, {"input": "witness"})):
        eventually(lambda: api.model("quick")["queued"] == 4)
    eventually(lambda: api.model("quick")["queued"] <= 3)

    gate.open()
    assert api.predict("quick", "last").status_code == 200
    assert shared_stack.inputs_seen("quick")[-4:] == ["polled", "keyed", "hooked", "last"]
