"""A real chat model through the queue."""

import json

import pytest

from celeriac_workers.kernels.library import available
from tests.harness import eventually

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module")
def serve(shared_stack):
    shared_stack.add_model(
        "chat",
        runtime="text-generation",
        source="HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype="int16",
        batch={"max_size": 2},
        params={"max_new_tokens": 8},
    )
    serve = shared_stack.serve(OMP_NUM_THREADS="1")
    serve.api.await_ready("chat", timeout_s=240)
    return serve


def test_a_conversation_is_answered_on_the_kernels_with_its_usage(serve):
    job = serve.api.predict("chat", QUESTION).json()

    assert job["output"] == {
        "text": "The capital of France is Paris.",
        "tokens": 8,
        "finish_reason": "stop",
    }
    assert (job["usage"], job["warnings"]) == ({"input_tokens": 37, "output_tokens": 8}, [])
    assert ("kernels, in int16" in serve.log()) == bool(available())


def test_a_short_job_passes_a_long_one_and_those_that_wait_get_an_eta(serve):
    api, long = serve.api, {"min_new_tokens": 8000, "max_new_tokens": 8000}
    first = api.queue("chat", QUESTION, params=long)
    api.await_running(first)

    short = api.predict("chat", QUESTION, params={"stop": " is"}).json()
    second = api.queue("chat", QUESTION, params=long)
    api.await_running(second)
    waiting = api.job(api.queue("chat", QUESTION))
    hopeless = api.submit("chat", QUESTION, params=long, deadline_s=0.5)
    for job_id in (first, second):
        api.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()

    assert (short["output"]["text"], short["batch_size"]) == ("The capital of France", 2)
    assert (waiting["status"], waiting["position"]) == ("queued", 0)
    assert waiting["eta_s"] > 0
    assert hopeless.json()["code"] == "deadline_unreachable"
    assert eventually(lambda: api.job(waiting["id"])["status"] == "succeeded")


def test_plan_covers_it(serve, shared_stack):
    run = shared_stack.run(
        "plan", "chat", "--rate", 0.1, "--p99", 60, "--json", OMP_NUM_THREADS="1"
    )

    found = json.loads(run.stdout)
    assert found["replicas"] == 1
    assert 0 < found["p50_s"] <= found["p99_s"] < 60
