"""Inputs and outputs that are too large for one call to Redis, with a file store and without."""

import json

import celery
import pytest
from standardwebhooks import Webhook

from celeriac._sql.api_keys import create_key
from celeriac._sql.database import Database
from tests.harness import ROOT, eventually
from tests.slow_link import start_slow_link
from tests.streams.reading import events, parse, text_of
from tests.system.test_access import with_key
from tests.system.test_webhooks import LOOPBACK, SECRET, Receiver
from tests.test_limits import peak_memory_mib

MIB = 2**20


def add_printer(stack, name="printer", **manifest):
    files = [ROOT / "tests" / "models" / "printer.py"]
    stack.add_model(name, files, runtime="python", source="printer.py:Printer", **manifest)


def is_whole(job, letter, size):
    return job["attempts"] == 1 and job["output"] == letter * size


def test_without_a_store_large_outputs_arrive_in_parts_even_over_a_slow_link(stack):
    add_printer(stack)
    stack.add_puppet("echo")
    flows = [ROOT / "tests" / "models" / "flows.py"]
    stack.add_model("flow", flows, runtime="pipeline", source="flows.py:script")
    add_printer(stack, "far")
    # Redis closes a connection that sends it a longer command.
    stack.start_redis("--client-query-buffer-limit", "4mb", "--appendonly", "no")
    api = stack.gateway().api
    near = [api.queue("printer", [letter, 18_000_000]) for letter in "abcdefgh"]
    far = [api.queue("far", [letter, 1_500_000]) for letter in "abcd" * 6]

    stack.worker("--models", "printer,echo,flow")
    stack.worker("--models", "far", CELERIAC_REDIS_URL=start_slow_link(stack, bytes_per_s=5e6))

    for letter, job in zip("abcdefgh", map(api.ended, near), strict=True):
        assert is_whole(job, letter, 18_000_000) and job["batch_size"] == 8
    assert all(is_whole(api.ended(i), c, 1_500_000) for c, i in zip("abcd" * 6, far, strict=True))
    text = "é" * 2_500_000
    assert api.predict("flow", [["call", "echo", text]]).json()["output"][0]["echo"] == text
    with celery.Celery(broker=stack.redis_url, backend=stack.redis_url) as app:
        result = app.send_task("model.printer", args=[["z", 5 * MIB]], queue="model.printer")
        assert result.get(60) == "z" * 5 * MIB
    eventually(lambda: not stack.leftovers())


def test_outputs_wait_for_room_and_do_not_outgrow_redis(stack):
    add_printer(stack)
    stack.start_redis("--maxmemory", 16 * MIB, "--appendonly", "no")
    api = stack.gateway().api
    ids = [api.queue("printer", ["x", MIB - 1000 + 20 * n]) for n in range(100)]

    worker = stack.worker()
    eventually(lambda: "too full for large outputs" in worker.log())
    stack.keeper()

    assert all(is_whole(api.ended(i), "x", MIB - 1000 + 20 * n) for n, i in enumerate(ids))
    assert stack.redis.info("memory")["used_memory_peak"] < 2 * 16 * MIB


@pytest.fixture(scope="module")
def serve(shared_stack):
    add_printer(shared_stack)
    shared_stack.add_puppet("echo")
    variables = LOOPBACK | {"CELERIAC_WEBHOOK_SECRET": SECRET}
    serve = shared_stack.serve(CELERIAC_RESULT_TTL_S="1", **variables)
    serve.api.await_ready("printer", "echo")
    database = Database(f"sqlite:///{shared_stack.state / 'history.db'}")
    serve.web, serve.other = (
        with_key(serve.api, create_key(database, name, admin=False, max_queued=None))
        for name in ("web", "other")
    )
    return serve


def files_of(stack, job_id):
    return list((stack.state / "files" / "jobs" / "web").glob(f"{job_id}.*"))


def test_a_large_output_is_its_callers_file_and_no_gateway_holds_it_whole(serve, shared_stack):
    (gateway,) = [p for p in serve.descendants() if "gateway" in p.cmdline()]
    before = peak_memory_mib(gateway.pid)

    job = serve.web.predict("printer", ["f", 100 * MIB], metadata={"a": 1}).json()

    assert is_whole(job, "f", 100 * MIB) and job["metadata"] == {"a": 1}
    assert eventually(lambda: serve.web.get("/v1/jobs").json()["jobs"]) == [job]
    done = serve.web.get(f"/v1/jobs/{job['id']}/events").text.split("\n")
    assert [event.data for event in parse(done[:-1])] == [job]
    assert peak_memory_mib(gateway.pid) - before < 30
    assert shared_stack.redis.info("memory")["used_memory_peak"] < 20 * MIB
    assert len(files_of(shared_stack, job["id"])) == 1
    assert serve.other.job(job["id"])["code"] == "unknown_job"


def test_a_stream_gives_the_text_of_an_output_that_is_in_a_file(serve):
    job_id = serve.web.queue("printer", ["t", 17 * MIB], params={"as_text": True})

    assert len(text_of(events(serve.web, job_id))) == 17 * MIB


def test_a_webhook_gets_an_output_that_is_in_a_file(serve):
    with Receiver() as receiver:
        serve.web.queue("printer", ["w", 17 * MIB], webhook=receiver.url + "/hook")

        ((body, headers),) = eventually(lambda: receiver.received["/hook"])

    assert is_whole(Webhook(SECRET).verify(body, headers), "w", 17 * MIB)


def test_a_large_input_waits_in_a_file_which_a_failed_job_keeps_for_a_retry(serve, shared_stack):
    text = "i" * 3 * MIB
    failed = serve.web.predict("echo", {"do": "raise", "name": "retried", "text": text}).json()[
        "job"
    ]

    retried = serve.web.post(f"/v1/jobs/{failed['id']}/retry").json()["id"]

    assert serve.web.ended(retried)["error"]["message"] == "ValueError: secret of retried"
    (file,) = files_of(shared_stack, failed["id"])
    assert json.loads(file.read_bytes())[0]["text"] == text
