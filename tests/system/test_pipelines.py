"""The pipeline runtime."""

import os
import signal
import socket
import uuid

import httpx
import pytest

from tests.harness import ROOT, eventually


@pytest.fixture(scope="module")
def serve(shared_stack):
    def add(name, function, **manifest):
        files = [ROOT / "tests" / "models" / "flows.py"]
        shared_stack.add_model(
            name, files, runtime="pipeline", source=f"flows.py:{function}", **manifest
        )

    shared_stack.add_puppet("echo", group="g")
    shared_stack.add_puppet("narrow", queue={"max_jobs": 1}, group="g")
    add("flow", "script", params={"a": 1}, options={"b": 2, "http_timeout_s": 0.5})
    add("hasty", "script", timeout_s=1, max_concurrency=2)
    add("ping", "tree", max_concurrency=2, options={"next": "pong"})
    add("pong", "tree", max_concurrency=1, options={"next": "ping"})
    add("chain", "tree", params={"width": 1}, options={"next": "chain"}, preload=False)
    add("plain", "not_async")
    serve = shared_stack.serve(flower=True, FLOWER_UNAUTHENTICATED_API="true")
    serve.api.await_ready("echo", "flow", "hasty", "ping", "pong")
    return serve


@pytest.fixture
def api(serve):
    return serve.api


def output(api, orders, model="flow", **fields):
    return api.predict(model, orders, **fields).raise_for_status().json()["output"]


def steps(api, job_id, count):
    """Waits until the job has that many."""
    return eventually(lambda: len(found := api.job(job_id).get("steps", [])) == count and found)


def test_a_run_shows_its_steps_and_flower_shows_them_as_its_children(api, shared_stack):
    orders = [["call", "echo", "first"], ["call", "narrow", "second", {"k": 3}]]

    job = api.predict("flow", orders).json()

    assert [(each["echo"], each["params"]) for each in job["output"]] == [
        ("first", {}),
        ("second", {"k": 3}),
    ]
    assert [step["model"] for step in job["steps"]] == ["echo", "narrow"]
    for step in job["steps"]:
        assert uuid.UUID(step["id"]).version == 7
        assert step["timings"] == api.job(step["id"])["timings"]

    def has_children_in_flower():
        job = api.predict("flow", orders).json()
        url = f"http://127.0.0.1:{shared_stack.flower_port}/api/task/info/{job['id']}"
        wanted = {step["id"] for step in job["steps"]}
        return eventually(
            lambda: (r := api.get(url)).is_success and {*r.json()["children"]} == wanted
        )

    eventually(
        lambda: httpx.get(
            f"http://127.0.0.1:{shared_stack.flower_port}/workers?json=1", trust_env=False
        ).json()["data"]
    )
    assert has_children_in_flower()


def test_a_run_has_its_params_and_options(api):
    (seen,) = output(api, [["describe"]], params={"c": 3})

    assert seen == {"params": {"a": 1, "c": 3}, "options": {"b": 2, "http_timeout_s": 0.5}}


def test_steps_of_different_runs_meet_in_a_batch_and_are_never_refused(api, gate):
    api.await_running(api.queue("narrow", {"gate": gate.name}))
    fan_out = ["gather", *[["call", "narrow", "same"]] * 4]
    ids = [api.queue("flow", [fan_out]) for _ in range(5)]
    eventually(lambda: api.model("narrow")["queued"] == 20)
    assert api.submit("narrow", 1).status_code == 429

    gate.open()

    for job in map(api.ended, ids):
        assert [each["echo"] for each in job["output"][0]] == ["same"] * 4
        assert {api.job(step["id"])["batch_size"] for step in job["steps"]} == {20}


def test_a_large_input_passes_through_a_step(api):
    assert output(api, [["call", "echo", "x" * 100_000]])[0]["echo"] == "x" * 100_000


def test_an_error_names_its_step_and_can_be_caught(api):
    problem = api.predict("flow", [["call", "echo", {"do": "invalid"}]]).json()

    assert problem["code"] == "invalid_input"
    assert f"The step echo (job {problem['job']['steps'][0]['id']})" in problem["detail"]
    assert output(api, [["try", "echo", {"do": "raise"}]]) == ["model_error"]
    assert "No model is named 'nope'" in api.predict("flow", [["call", "nope", 1]]).json()["detail"]
    assert api.predict("flow", [["reject"]]).json()["detail"] == "not this one"
    assert api.predict("flow", [["fail", 404, None]]).json()["code"] == "404"


def test_a_function_that_is_not_async_fails_to_load_with_the_reason(api):
    assert "must be an `async def" in api.predict("plain", 1).json()["detail"]


def test_pipelines_that_call_each_other_at_their_limits_do_not_deadlock(api):
    ids = [api.queue(model, 3) for _ in range(5) for model in ("ping", "pong")]

    assert [api.ended(job_id)["output"] for job_id in ids] == [8] * 10


def test_nesting_stops_at_the_stated_depth(api):
    assert output(api, 8, "chain") == 1
    assert "at most 8 deep" in api.predict("chain", 9).json()["detail"]


def test_a_replica_runs_no_more_than_max_concurrency(api, gate):
    ids = [api.queue("hasty", [["call", "echo", {"gate": gate.name}]]) for _ in range(3)]
    steps(api, ids[1], 1)

    assert api.job(ids[2], wait_s=1.5)["status"] == "queued"
    gate.open()
    assert {api.ended(job_id)["status"] for job_id in ids} == {"succeeded"}, "waits are not timed"


def test_an_urgent_run_goes_first_at_its_step_too(api, shared_stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    for _ in range(40):
        api.queue("echo", "bulk")
    job_id = api.queue("flow", [["call", "echo", "urgent"]], priority="high")

    (step,) = steps(api, job_id, 1)

    assert api.job(step["id"])["position"] == 0


def test_canceling_a_run_cancels_its_steps_at_every_depth(api, shared_stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    job_id = api.queue("flow", [["call", "hasty", [["call", "echo", "unwanted"]]]])
    (inner,) = steps(api, job_id, 1)
    (leaf,) = steps(api, inner["id"], 1)

    canceled = api.post(f"/v1/jobs/{job_id}/cancel").json()

    assert canceled["steps"][0]["status"] == api.job(leaf["id"])["status"] == "canceled"
    gate.open()
    api.predict("echo", 1)
    assert "unwanted" not in shared_stack.inputs_seen("echo")


def test_a_step_that_its_run_stops_waiting_for_is_canceled(api, gate, tmp_path):
    api.await_running(api.queue("echo", {"gate": gate.name}))

    job_id = api.queue("flow", [["give up", "echo", 1], ["gate", gate.name]])

    assert api.ended(steps(api, job_id, 1)[0]["id"])["status"] == "canceled"
    assert api.job(job_id)["status"] == "running"


def test_a_step_expires_with_its_run(api, gate, shared_stack):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    eventually(lambda: not api.model("flow")["running"])

    job = api.predict("flow", [["call", "echo", 1]], deadline_s=2).json()["job"]

    assert (job["status"], job["steps"][0]["status"]) == ("expired", "expired")


def test_a_run_past_its_timeout_fails_alone(api, gate):
    (replica,) = api.replicas("hasty")

    assert api.predict("hasty", [["gate", gate.name]]).json()["code"] == "model_timeout"
    assert output(api, [], "hasty") == []
    assert api.replicas("hasty")[0]["pid"] == replica["pid"]


def test_after_a_crash_finished_steps_are_not_run_again(api, shared_stack, gate):
    orders = [["call", "echo", "only once"], ["gate", gate.name], ["call", "echo", "later"]]
    job_id = api.queue("flow", orders)
    (step,) = steps(api, job_id, 1)
    api.ended(step["id"])
    shared_stack.redis.delete(f"celery-task-meta-{step['id']}")

    os.kill(api.replicas("flow")[0]["pid"], signal.SIGKILL)
    gate.open()

    job = api.ended(job_id)
    assert (job["attempts"], job["output"][0]["echo"], len(job["steps"])) == (2, "only once", 2)
    assert shared_stack.inputs_seen("echo").count("only once") == 1


def test_a_run_that_ends_its_process_fails_alone(api, gate):
    others = [api.queue("flow", [["gate", gate.name]]) for _ in range(5)]
    api.await_running(others[-1])

    assert api.predict("flow", [["gather", ["exit"]]]).json()["code"] == "model_crashed"
    gate.open()
    assert {api.ended(job_id)["status"] for job_id in others} == {"succeeded"}


def test_a_run_that_blocks_the_loop_is_named_and_one_that_never_stops_fails(serve, api):
    job_id = api.predict("flow", [["block", 0.2]]).json()["id"]

    assert "The pipeline flow blocked its event loop" in serve.log()
    assert job_id in serve.log()
    assert api.predict("hasty", [["block", 600]]).json()["code"] == "model_timeout"


def test_compute_leaves_the_loop_free(api, gate):
    job_id = api.queue("flow", [["compute", gate.name]])
    api.await_running(job_id)

    assert output(api, []) == []
    gate.open()
    assert api.ended(job_id)["output"] == [True]


def test_computations_that_never_end_leave_room_for_later_ones(api, gate):
    stuck = [["gather", *[["compute", gate.name]] * 40]]

    assert api.predict("hasty", stuck).json()["code"] == "model_timeout"
    assert output(api, [["compute", "/"]], "hasty") == [True]


def test_a_fetch_that_stalls_times_out(api):
    assert output(api, [["fetch", api.url + "/healthz"]]) == ['{"status":"ok"}']
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"

        assert "TimeoutError" in api.predict("flow", [["fetch", url]]).json()["detail"]


def test_nothing_is_left_in_redis_afterwards(api, shared_stack):
    eventually(lambda: not shared_stack.leftovers())
