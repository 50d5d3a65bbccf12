"""Changing the repository of a running `serve`."""

import shutil
import signal

import pytest

from tests.harness import eventually, is_running


@pytest.fixture(scope="module")
def serve(shared_stack):
    for name in ("edited", "spoiled", "removed", "steady"):
        shared_stack.add_puppet(name, {"edition": 1})
    serve = shared_stack.serve()
    serve.api.await_ready("edited", "spoiled", "removed", "steady")
    return serve


def edition(serve, model):
    return serve.api.predict(model, 1).raise_for_status().json()["output"]["edition"]


def test_the_old_replica_serves_until_the_new_one_is_warm(serve, shared_stack, gate):
    (old,), steady = serve.api.replicas("edited"), serve.api.replicas("steady")
    shared_stack.add_puppet("edited", {"edition": 2, "load_gate": gate.name})

    serve.send(signal.SIGHUP)

    eventually(lambda: len(shared_stack.journal("edited", "load")) == 2)
    assert edition(serve, "edited") == 1
    gate.open()
    eventually(lambda: edition(serve, "edited") == 2 and not is_running(old["pid"]))
    assert serve.api.replicas("edited")[0]["model_version"] != old["model_version"]
    assert serve.api.replicas("steady") == steady


def test_a_version_that_fails_to_load_or_to_parse_leaves_the_old_one(serve, shared_stack):
    folder = shared_stack.add_puppet("spoiled", {"edition": 2, "load_needs": "absent"})
    serve.send(signal.SIGHUP)
    eventually(lambda: serve.api.replicas("spoiled", "failed"))
    assert [edition(serve, "spoiled") for _ in range(20)] == [1] * 20

    (folder / "model.yaml").write_text("runtime: [")
    serve.send(signal.SIGHUP)
    eventually(lambda: "spoiled/model.yaml" in serve.log())
    assert edition(serve, "spoiled") == 1


def test_removing_a_model_fails_its_waiting_jobs_with_the_reason(serve, shared_stack, gate):
    running = serve.api.queue("removed", {"gate": gate.name})
    serve.api.await_running(running)
    waiting = serve.api.queue("removed", 1)
    shutil.rmtree(shared_stack.repository / "removed")

    serve.send(signal.SIGHUP)

    assert serve.api.ended(waiting)["error"]["message"] == "The model removed was removed."
    assert serve.api.submit("removed", 1).status_code == 404
    gate.open()
    assert serve.api.ended(running)["status"] == "succeeded"


def test_with_reload_a_new_folder_and_edited_code_need_no_signal(stack):
    folder = stack.add_puppet("first")
    api = stack.serve("--reload").api
    api.await_ready("first")

    stack.add_puppet("second")
    code = folder / "puppet.py"
    code.write_text(code.read_text().replace('"echo":', '"reply":'))

    eventually(lambda: api.predict("second", 1).status_code == 200)
    eventually(lambda: "reply" in api.predict("first", 1).raise_for_status().json()["output"])
