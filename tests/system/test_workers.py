"""Workers and replicas that load slowly, die, freeze or are told to stop."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import celery
import pytest

from celeriac._queue import registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.leases import LEASE_S
from tests.harness import eventually, is_running


@pytest.fixture(scope="module")
def api(shared_stack):
    """Each test has a model of its own, and starts the workers that it needs."""
    for name in ["killed", "frozen", "busy", "drained", "cut", "unserved", "waited"]:
        shared_stack.add_puppet(name)
    shared_stack.add_puppet("slow", {"load_gate": str(shared_stack.folder / "loaded")}, timeout_s=1)
    shared_stack.add_puppet("missing", {"load_needs": str(shared_stack.folder / "weights")})
    shared_stack.add_puppet("fatal", {"load_exits": True})
    shared_stack.add_puppet("pinned")
    shared_stack.start_redis()
    return shared_stack.gateway().api


@pytest.fixture
def worker(api, shared_stack):
    started = []

    def start(models, **variables):
        started.append(shared_stack.worker("--models", models, **variables))
        return started[-1]

    yield start
    for process in started:
        process.kill_tree()


def test_a_killed_worker_takes_its_replicas_with_it_and_another_gets_its_jobs(api, worker, gate):
    ids = [api.queue("killed", {"gate": gate.name}) for _ in range(32)]
    first = worker("killed")
    api.await_running(ids[0])
    (replica,) = eventually(lambda: api.replicas("killed"))

    first.stop(signal.SIGKILL)
    eventually(lambda: not is_running(replica["pid"]))
    gate.open()
    worker("killed")

    for job in map(api.ended, ids):
        assert (job["status"], job["attempts"], job["batch_size"]) == ("succeeded", 2, 32)


def test_a_frozen_workers_late_result_is_discarded(api, worker, gate, shared_stack):
    first = worker("frozen")
    job_id = api.queue("frozen", {"gate": gate.name, "do": "environment"})
    eventually(lambda: shared_stack.journal("frozen"))
    frozen = [first.pid, shared_stack.journal("frozen")[0]["pid"]]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    gate.open()
    second = worker("frozen")
    outcome = api.ended(job_id)
    second.stop()

    for pid in frozen:
        os.kill(pid, signal.SIGCONT)

    assert api.predict("frozen", {"do": "environment"}).json()["output"]["pid"] == frozen[1]
    assert outcome["output"]["pid"] != frozen[1]
    assert api.job(job_id) == outcome


def test_a_call_that_holds_the_gil_for_three_leases_runs_once(api, worker, shared_stack):
    worker("busy")
    job_id = api.queue("busy", {"hold_gil": int(3 * LEASE_S)})
    api.await_running(job_id)

    with celery.Celery(broker=shared_stack.redis_url) as app:
        eventually(lambda: app.control.ping(limit=1))
    assert api.job(job_id)["status"] == "running"
    job = api.ended(job_id)
    assert (job["status"], job["attempts"]) == ("succeeded", 1)


def test_leases_hold_while_nvidia_smi_hangs(api, worker, shared_stack, gate, tmp_path):
    # It lists a GPU at first. Each later call runs into the worker's timeout of 4 s.
    script = 'echo >> "$0.calls"; [ $(wc -l < "$0.calls") = 1 ] || exec sleep 60; echo "GPU-1, 1"'
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    shared_stack.add_puppet("steady", device="cpu")
    shared_stack.add_puppet("late", device="cpu")
    keeper = shared_stack.keeper()
    process = worker(
        "steady,late", CUDA_VISIBLE_DEVICES="0", PATH=f"{tmp_path}:{os.environ['PATH']}"
    )
    api.await_ready("steady")
    api.await_running(job_id := api.queue("steady", {"gate": gate.name}))

    shared_stack.add_puppet("late", device="cuda", replicas=2)
    process.send(signal.SIGHUP)

    eventually(lambda: [replica["device"] for replica in api.replicas("late")] == ["cuda:0"] * 2)
    assert (api.job(job_id)["status"], api.job(job_id)["attempts"]) == ("running", 1)
    keeper.kill_tree()


def test_on_sigterm_a_worker_finishes_what_it_holds_and_takes_no_more(api, worker, gate):
    process = worker("drained")
    held = api.queue("drained", {"gate": gate.name})
    api.await_running(held)
    waiting = api.queue("drained", 1)

    process.send(signal.SIGTERM)
    eventually(lambda: not api.replicas("drained"))
    gate.open()

    assert process.popen.wait(60) == 0
    assert [api.job(job_id)["status"] for job_id in (held, waiting)] == ["succeeded", "queued"]


def test_on_sigterm_a_worker_hands_back_what_it_cannot_finish(api, worker, gate):
    process = worker("cut", CELERIAC_DRAIN_S="0.2")
    job_id = api.queue("cut", {"gate": gate.name})
    api.await_running(job_id)

    process.stop()

    assert api.job(job_id)["status"] == "queued"


def test_on_sigterm_a_gateway_answers_its_waiters_with_their_jobs(api, shared_stack):
    gateway = shared_stack.gateway()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(gateway.api.predict, "waited", 1)
        eventually(lambda: api.model("waited")["queued"])
        gateway.stop()

    assert waiter.result().status_code == 202
    assert api.job(waiter.result().json()["id"])["status"] == "queued"


def test_a_job_canceled_with_no_worker_never_reaches_the_model(api, worker, shared_stack):
    job_id = api.queue("unserved", "canceled")

    assert api.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "canceled"
    assert api.model("unserved")["queued"] == 0
    worker("unserved")
    api.predict("unserved", "wanted").raise_for_status()
    assert shared_stack.inputs_seen("unserved") == ["wanted"]


def test_a_slow_load_shows_as_loading_and_survives_a_kill(api, worker, shared_stack):
    worker("slow")
    job_id = api.queue("slow", 1)
    (load,) = eventually(lambda: shared_stack.journal("slow", "load"))
    assert eventually(lambda: api.replicas("slow", "loading"))[0]["pid"] == load["pid"]

    os.kill(load["pid"], signal.SIGKILL)
    eventually(lambda: len(shared_stack.journal("slow", "load")) == 2)
    assert api.job(job_id, wait_s=1.5)["status"] == "queued", "timeout_s doesn't bound a load"
    (shared_stack.folder / "loaded").touch()

    job = api.ended(job_id)
    assert (job["status"], job["attempts"]) == ("succeeded", 1)


def test_a_model_that_cannot_load_fails_its_own_jobs_and_is_tried_again(api, worker, shared_stack):
    worker("missing,fatal")

    for model, cause in (("missing", "the weights are missing"), ("fatal", "exited with code 3")):
        problem = api.predict(model, 1).json()
        assert problem["code"] == "load_failed"
        assert cause in problem["detail"]
    (shared_stack.folder / "weights").touch()
    eventually(lambda: api.predict("missing", 1).status_code == 200)


def test_replicas_spread_over_the_inherited_gpu_mask(api, worker, shared_stack, gate):
    worker("pinned", CUDA_VISIBLE_DEVICES="6,GPU-7f3a")
    api.await_ready("pinned", replicas=2)
    ids = []
    for _ in range(2):
        ids.append(api.queue("pinned", {"gate": gate.name, "do": "environment"}))
        api.await_running(ids[-1])
    gate.open()

    seen = [api.ended(job_id)["output"] for job_id in ids]
    assert {each["CUDA_VISIBLE_DEVICES"] for each in seen} == {"6", "GPU-7f3a"}
    assert {each["device"] for each in seen} == {"cuda"}
    assert {each["imported_by"] for each in seen} == {each["pid"] for each in seen}


def test_a_model_that_one_worker_drops_stays_while_another_serves_it(
    api, worker, shared_stack, gate
):
    shared_stack.add_puppet("moved")
    worker("moved")
    api.await_ready("moved")
    api.await_running(api.queue("moved", {"gate": gate.name}))
    waiting = api.queue("moved", 1)

    redis = BlockingConnection(shared_stack.redis_access)
    redis.run(registry.register(redis, removed=["moved"]))

    eventually(lambda: api.replicas("moved"))
    gate.open()
    assert api.ended(waiting)["status"] == "succeeded"


def test_a_worker_names_a_model_that_its_repository_lacks(api, shared_stack):
    result = shared_stack.run("worker", "--models", "nope")

    assert result.returncode == 1
    assert "has no model nope" in result.stderr
    assert "Traceback" not in result.stderr
