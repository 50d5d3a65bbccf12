"""One bad input fails alone, whatever it does to its batch or its process."""

import pytest

from tests.harness import eventually, is_running


@pytest.fixture(scope="module")
def serve(shared_stack):
    shared_stack.add_puppet("echo", examples=["warm"])
    shared_stack.add_puppet("hasty", timeout_s=2)
    shared_stack.add_puppet("paired", timeout_s=2, batch={"max_size": 2, "max_wait_s": 2})
    shared_stack.add_puppet("small", {"fits": 4})
    shared_stack.add_puppet("short", {"one_short": True})
    shared_stack.add_puppet("leaky", max_memory="200MB", batch={"max_size": 1})
    serve = shared_stack.serve()
    serve.api.await_ready("echo", "hasty", "small", "short", "leaky")
    return serve


@pytest.fixture
def api(serve):
    return serve.api


def in_one_batch(api, gate, model, inputs):
    api.await_running(api.queue(model, {"gate": gate.name}))
    ids = [api.queue(model, item) for item in inputs]
    gate.open()
    return [api.ended(job_id) for job_id in ids]


def with_culprit(api, gate, model, size, deed):
    """Gives the culprit's job, once all the others are known to have their own answers."""
    inputs = [{"do": deed, "name": "culprit"} if n == size // 3 else n for n in range(size)]
    jobs = in_one_batch(api, gate, model, inputs)
    culprit = jobs.pop(size // 3)
    assert [job["output"] and job["output"]["echo"] for job in jobs] == [
        n for n in range(size) if n != size // 3
    ]
    return culprit


def test_an_input_that_raises_fails_alone_and_its_traceback_goes_to_the_log(serve, api, gate):
    culprit = with_culprit(api, gate, "echo", 32, "raise")

    assert culprit["error"] == {"code": "model_error", "message": "ValueError: secret of culprit"}
    assert f"Job {culprit['id']} failed in its model.\nTraceback" in serve.log()


def test_an_input_that_ends_its_process_fails_alone_after_a_few_attempts(api, gate):
    culprit = with_culprit(api, gate, "echo", 16, "exit")

    assert (culprit["error"]["code"], culprit["attempts"]) == ("model_crashed", 4)


def test_an_input_that_breaks_its_process_fails_alone(api, gate):
    (old,) = eventually(lambda: api.replicas("echo"))

    culprit = with_culprit(api, gate, "echo", 8, "break")

    assert culprit["error"]["code"] == "model_crashed"
    assert "device-side assert" in culprit["error"]["message"]
    assert not is_running(old["pid"])


def test_an_input_that_hangs_in_native_code_times_out_alone(api, serve):
    hung = api.queue("hasty", {"do": "hang"})
    others = [api.queue("hasty", n) for n in range(3)]

    assert api.ended(hung)["error"]["code"] == "model_timeout"
    assert [api.ended(job_id)["output"]["echo"] for job_id in others] == [0, 1, 2]
    eventually(
        lambda: f"Job {hung} failed. The model call ran past timeout_s (2 s)." in serve.log()
    )


def test_a_job_is_not_blamed_for_a_hung_neighbour_that_has_been_canceled(api, shared_stack):
    innocent = api.queue("paired", 1)
    api.await_running(innocent)
    hung = api.queue("paired", {"do": "hang"})
    eventually(lambda: {"do": "hang"} in shared_stack.inputs_seen("paired"))

    api.post(f"/v1/jobs/{hung}/cancel")

    assert api.ended(innocent)["status"] == "succeeded"


def test_a_batch_that_runs_out_of_memory_is_split_and_the_size_remembered(api, gate, shared_stack):
    jobs = in_one_batch(api, gate, "small", range(64))

    assert [job["output"]["echo"] for job in jobs] == list(range(64))
    later = [
        call["inputs"] for call in shared_stack.journal("small")[1:] if call["inputs"][0] >= 32
    ]
    assert {len(inputs) for inputs in later} == {4}


def test_one_output_too_few_is_a_clear_error_and_no_misdelivery(api, gate):
    for job in in_one_batch(api, gate, "short", range(4)):
        assert job["output"] is None
        assert job["error"]["message"] == "predict returned 0 outputs for 1 inputs."


def test_a_leaking_replica_is_recycled_and_no_job_fails(api, shared_stack):
    ids = [api.queue("leaky", {"leak_mb": 20}) for _ in range(15)]

    assert {(job["status"], job["attempts"]) for job in map(api.ended, ids)} == {("succeeded", 1)}
    assert len(shared_stack.journal("leaky", "load")) > 1


def test_what_a_dead_replica_started_dies_with_it(api):
    grandchild = api.predict("echo", {"do": "spawn"}).json()["output"]
    assert is_running(grandchild)

    api.predict("echo", {"do": "exit"})

    eventually(lambda: not is_running(grandchild))


def test_nothing_is_left_in_redis_afterwards(api, shared_stack):
    eventually(lambda: not shared_stack.leftovers())
