import asyncio
import itertools
import multiprocessing
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import celeriac
from celeriac import AsyncClient, Client
from celeriac._client import calls
from celeriac._client.window import READ_AHEAD
from celeriac.errors import CeleriacError
from tests.client.relay import LOSE_ANSWER, Relay
from tests.harness import eventually, free_port


@pytest.fixture(scope="module")
def gateway(shared_stack):
    """`echo` has a worker. `idle` and `tiny` have none."""
    shared_stack.add_puppet("echo")
    shared_stack.add_puppet("idle")
    shared_stack.add_puppet("tiny", queue={"max_jobs": 1})
    shared_stack.start_redis()
    shared_stack.worker("--models", "echo")
    gateway = shared_stack.gateway()
    gateway.api.await_ready("echo")
    gateway.api.queue("tiny", "fills it")
    return gateway


@pytest.fixture
def client(gateway):
    with Client(gateway.api.url) as client:
        yield client


@pytest.fixture
def relay(gateway):
    with Relay(gateway.api) as relay:
        yield relay


def echoes(outputs):
    return [output["echo"] for output in outputs]


def test_predict_gives_the_output_for_its_params(client):
    output = client.predict("echo", {"text": "é", "row": np.arange(2)}, params={"top_k": 3})

    assert (output["echo"], output["params"]) == ({"text": "é", "row": [0, 1]}, {"top_k": 3})


def test_bytes_arrive_and_return_as_bytes(client):
    assert client.predict("echo", {"do": "bytes", "data": b"\x00\xffab"}) == b"ba\xff\x00"


def test_predict_follows_a_202(client, monkeypatch):
    monkeypatch.setattr(calls, "_LONG_POLL_S", 0.01)

    assert client.predict("echo", {"sleep": 0.3})["echo"] == {"sleep": 0.3}


def test_a_job_outlives_a_wait_that_ran_out(client, gate):
    with pytest.raises(TimeoutError) as caught:
        client.predict("echo", {"gate": gate.name}, timeout_s=0.1)
    job = client.job(caught.value.job_id)
    with pytest.raises(celeriac.WaitTimeout):
        job.result(timeout_s=0)
    gate.open()

    assert job.result(timeout_s=60) == job.output
    assert (job.status, job.output["echo"]) == ("succeeded", {"gate": gate.name})
    assert not job.cancel()


def test_a_canceled_job_has_no_result(client):
    job = client.submit("idle", 1)
    twin = client.job(job.id)

    assert (job.status, job.cancel()) == ("queued", True)
    twin.refresh()
    with pytest.raises(celeriac.JobFailed) as caught:
        twin.result()
    assert (twin.status, caught.value.code) == ("canceled", "canceled")


@pytest.mark.parametrize(
    ("call", "kind", "code"),
    [
        (lambda c: c.predict("echo", {"do": "invalid"}), "JobFailed", "invalid_input"),
        (lambda c: c.predict("echo", {"do": "raise"}), "JobFailed", "model_error"),
        (lambda c: c.predict("idle", 1, deadline_s=0.05), "JobFailed", "expired"),
        (lambda c: c.predict("nobody", 1), "UnknownModel", "unknown_model"),
        (lambda c: c.predict("echo/jobs?", 1), "UnknownModel", "unknown_model"),
        (lambda c: c.predict("echo?x=#", 1), "UnknownModel", "unknown_model"),
        (lambda c: c.job(str(uuid.uuid4())), "UnknownJob", "unknown_job"),
        (lambda c: c.job(".."), "UnknownJob", "unknown_job"),
        (lambda c: c.predict("echo", 1, priority="now"), "InvalidRequest", "invalid_request"),
        (lambda c: c.predict("echo", object()), "InvalidRequest", "invalid_request"),
        (
            lambda c: c.submit("echo", 1, idempotency_key="a\nb"),
            "InvalidRequest",
            "invalid_request",
        ),
        (lambda c: c.predict("echo", "x" * 17 * 2**20), "TooLarge", "too_large"),
    ],
)
def test_errors_are_exported_classes_with_the_gateways_code(client, call, kind, code):
    with pytest.raises(getattr(celeriac, kind)) as caught:
        call(client)

    assert caught.value.code == code


def test_an_idempotency_key_names_one_job(client):
    ids = {client.submit("echo", 1, idempotency_key="order 7").id for _ in range(2)}

    assert len(ids) == 1
    with pytest.raises(celeriac.IdempotencyConflict):
        client.submit("echo", 2, idempotency_key="order 7")


def test_a_job_whose_answer_was_lost_runs_once(relay, shared_stack):
    relay.faults = [LOSE_ANSWER, (502, {}, b"<html>Bad Gateway</html>"), LOSE_ANSWER]

    assert Client(relay.url).predict("echo", "only once")["echo"] == "only once"
    assert (len(relay.arrivals), shared_stack.inputs_seen("echo").count("only once")) == (4, 1)


def test_no_retry_comes_before_retry_after(relay):
    relay.faults = [(429, {"Retry-After": "1"}, b'{"code": "queue_full", "detail": "Full."}')]

    assert Client(relay.url).predict("echo", 1)["echo"] == 1
    assert relay.arrivals[1] - relay.arrivals[0] >= 1


@pytest.mark.parametrize(("retry_s", "deadline_s"), [(1, None), (600, 600)])
def test_a_refusal_is_raised_at_once_with_a_deadline_or_too_little_time(relay, retry_s, deadline_s):
    with pytest.raises(celeriac.QueueFull, match="limit of 1 jobs") as caught:
        Client(relay.url, retry_s=retry_s).submit("tiny", 1, deadline_s=deadline_s)

    assert (len(relay.arrivals), caught.value.limit) == (1, "max_jobs")
    assert caught.value.retry_after_s >= 1


def test_a_code_from_a_newer_gateway_is_kept(relay):
    relay.faults = [(418, {}, b'{"code": "new_thing", "detail": "News."}')]

    with pytest.raises(CeleriacError, match="News") as caught:
        Client(relay.url).predict("echo", 1)
    assert caught.value.code == "new_thing"


def test_another_server_is_named_as_such(relay):
    relay.faults = [(200, {}, b"<html>Welcome</html>")]

    with pytest.raises(celeriac.UnexpectedAnswer, match=relay.url):
        Client(relay.url).predict("echo", 1)


def test_a_url_with_a_wrong_path_is_named_as_such(gateway):
    with pytest.raises(celeriac.UnexpectedAnswer, match=r"/v1\. Check the URL's path"):
        Client(gateway.api.url + "/v1").predict("echo", 1)


def test_a_gateway_that_stays_away_is_an_error():
    with pytest.raises(celeriac.GatewayUnreachable, match="connection refused"):
        Client(f"http://127.0.0.1:{free_port()}", retry_s=0.1).predict("echo", 1)


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "http://", "http://[", "http://me:secret@127.0.0.1"]
)
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(celeriac.ConfigError, match="must look like") as caught:
        Client(url)

    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_wait_survives_a_restart_of_the_gateway(client, gateway, shared_stack, gate, number):
    order = {"gate": gate.name}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.predict, "echo", order)
        eventually(lambda: order in shared_stack.inputs_seen("echo"))
        gateway.stop(number)
        gate.open()
        gateway.start()

        assert waiting.result()["echo"] == order
    assert shared_stack.inputs_seen("echo").count(order) == 1


def test_map_keeps_order_and_reads_an_endless_input_only_so_far_ahead(client):
    numbers = itertools.count()

    outputs = list(itertools.islice(client.map("echo", numbers, concurrency=8), 100))

    assert echoes(outputs) == list(range(100))
    assert next(numbers) <= 100 + 8 * READ_AHEAD


def test_map_has_no_more_jobs_under_way_than_its_concurrency(client, shared_stack):
    inputs = [{"n": n, "sleep": 0.005} for n in range(40)]

    assert echoes(client.map("echo", inputs, {"tag": "three"}, concurrency=3)) == inputs
    batches = [call for call in shared_stack.journal("echo") if call["params"] == {"tag": "three"}]
    assert max(len(call["inputs"]) for call in batches) <= 3


def test_map_waits_for_room_past_retry_s(relay):
    relay.faults = [(429, {}, b'{"code": "quota_exceeded", "detail": "Full."}')] * 5

    assert echoes(Client(relay.url, retry_s=0).map("echo", range(3))) == [0, 1, 2]


def test_map_raises_or_yields_an_error_in_its_place(client):
    inputs = [1, {"do": "invalid"}, object(), 4]
    outputs = client.map("echo", inputs)

    assert next(outputs)["echo"] == 1
    with pytest.raises(celeriac.JobFailed):
        next(outputs)
    first, refused, unsent, last = client.map("echo", inputs, return_exceptions=True)
    assert (echoes([first, last]), refused.code, unsent.code) == (
        [1, 4],
        "invalid_input",
        "invalid_request",
    )


def test_one_map_can_feed_another(client):
    assert echoes(echoes(client.map("echo", client.map("echo", range(20))))) == list(range(20))


def test_map_does_not_take_a_string_letter_by_letter(client):
    with pytest.raises(TypeError, match="one str"):
        list(client.map("echo", "text"))


def test_the_async_client_does_the_same(gateway):
    async def numbers():
        for number in range(50):
            yield number

    async def use():
        async with AsyncClient(gateway.api.url) as client:
            job = await client.job((await client.submit("echo", "later")).id)
            outputs = [await client.predict("echo", "now"), await job.result(timeout_s=60)]
            outputs += [output async for output in client.map("echo", numbers(), concurrency=4)]
            return outputs, await (await client.submit("idle", 1)).cancel()

    outputs, is_canceled = asyncio.run(use())

    assert (echoes(outputs), is_canceled) == (["now", "later", *range(50)], True)


def test_the_blocking_client_works_under_a_running_loop_as_in_a_notebook(client):
    async def cell():
        return client.predict("echo", 1)

    assert asyncio.run(cell())["echo"] == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_client_works_on_both_sides_of_a_fork(client):
    def in_child():
        with client:
            assert client.predict("echo", "child")["echo"] == "child"

    client.predict("echo", "before")
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)

    assert (child.exitcode, client.predict("echo", "after", timeout_s=30)["echo"]) == (0, "after")


def test_a_script_pays_for_the_client_only_on_use_and_need_not_close_it(gateway, shared_stack):
    script = """
import sys, celeriac
assert not {"aiohttp", "asyncio", "msgspec"} & set(sys.modules)
kept = celeriac.Client()
print(kept.predict("echo", 1)["echo"], celeriac.Client().submit("echo", 2).result()["echo"])
assert not {"celery", "fastapi", "numpy", "pydantic", "redis", "rich"} & set(sys.modules)
"""
    variables = shared_stack.environment | {"CELERIAC_URL": gateway.api.url + "/"}

    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )

    assert (done.stdout, done.stderr) == ("1 2\n", "")
