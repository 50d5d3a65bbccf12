"""`current_jobs()`: progress, text and cancels while a model's call is running."""

import asyncio
import json
import os
import pty
import subprocess
from contextlib import closing, suppress

import pytest

from celeriac import AsyncClient, CeleriacError, Client, JobFailed, JobWarning, current_jobs
from tests.files.craftsman import add_craftsman, orders
from tests.harness import CELERIAC, eventually
from tests.streams.reading import events, names, text_of


@pytest.fixture(scope="module")
def server(shared_stack):
    examples = [orders(["progress", [1]], ["emit", "for nobody"])]
    add_craftsman(shared_stack, examples=examples, batch={"max_size": 4})
    server = shared_stack.serve()
    server.api.await_ready("craftsman")
    yield server
    eventually(lambda: not shared_stack.leftovers())
    redis = shared_stack.redis
    assert redis.keys("celeriac:progress:*") == []
    assert all(redis.ttl(log) > 0 for log in redis.keys("celeriac:events:*"))


@pytest.fixture
def api(server):
    return server.api


def until(stream, name):
    """The next event of this kind."""
    return next(event for event in stream if event.name == name)


def in_one_call(api, gate, *inputs):
    blocker = api.queue("craftsman", orders(["await", gate.name]))
    api.await_running(blocker)
    ids = [api.queue("craftsman", input) for input in inputs]
    gate.open()
    return ids


def test_progress_and_text_arrive_while_the_call_is_running(api, gate, tmp_path):
    half, more = {"fraction": 0.5, "message": "rendering"}, tmp_path / "more"
    job_id = api.queue(
        "craftsman",
        orders(
            *(["emit", "one "], ["await", str(more)]),
            *(["progress_in_a_thread", [0.5, "rendering"]], ["await", gate.name]),
            *(["emit", "two"], ["progress", [None, "saving"]], ["return", "done"]),
        ),
    )

    with closing(events(api, job_id)) as stream:
        assert until(stream, "text").data == {"text": "one "}
        assert api.job(job_id)["progress"] is None
        more.touch()
        assert until(stream, "progress").data == half
        running = Client(api.url).job(job_id)
        assert (running.status, running.progress.fraction) == ("running", 0.5)
        assert running.eta_s > 0
        gate.open()
        rest = list(stream)

    assert (sorted(names(rest)), text_of(rest)) == (["done", "progress", "text"], "two")
    assert rest[-1].data["output"] == "done"
    assert rest[-1].data["progress"] == {"fraction": None, "message": "saving"}
    assert text_of(events(api, job_id)) == "one two"


def test_each_job_of_a_call_has_its_own_text_and_progress(api, gate):
    ids = in_one_call(
        api, gate, *(orders(["emit", str(n)], ["progress", [n / 4]]) for n in range(3))
    )

    for n, job_id in enumerate(ids):
        seen = list(events(api, job_id))
        job = seen[-1].data
        assert (text_of(seen), job["progress"]["fraction"], job["batch_size"]) == (str(n), n / 4, 3)


def test_a_model_hears_of_a_cancel_and_its_neighbour_goes_on(api, gate, tmp_path):
    heard = tmp_path / "heard"
    listens = orders(["emit", "so far"], ["progress", [0.25]], ["await_cancel", str(heard)])
    canceled, neighbour = in_one_call(api, gate, listens, orders(["return", 7]))
    eventually(lambda: api.job(canceled)["progress"])

    job = api.post(f"/v1/jobs/{canceled}/cancel").json()

    assert (job["status"], job["progress"]["fraction"]) == ("canceled", 0.25)
    assert (api.ended(neighbour)["output"], heard.exists()) == (7, True)


@pytest.mark.parametrize("ending", ["return", "exit_once"])
def test_a_canceled_call_counts_as_running_until_it_ends(api, gate, tmp_path, ending):
    heard = tmp_path / "heard"
    stubborn = orders(
        ["await_cancel", str(heard)], ["await", gate.name], [ending, str(tmp_path / "x")]
    )
    api.await_running(job_id := api.queue("craftsman", stubborn))

    api.post(f"/v1/jobs/{job_id}/cancel")
    eventually(heard.exists)
    waiting = api.queue("craftsman", 1)

    status = api.model("craftsman")
    assert (status["running"], status["queued"]) == (1, 1)
    gate.open()
    assert api.ended(waiting)["status"] == "succeeded"
    assert api.model("craftsman")["running"] == 0


def test_text_from_a_lost_attempt_is_taken_back(api, gate, tmp_path):
    crash = ["exit_once", str(tmp_path / "exited")]
    job_id = api.queue(
        "craftsman", orders(["emit", "one "], ["await", gate.name], crash, ["emit", "two"])
    )

    with closing(events(api, job_id)) as stream:
        until(stream, "text")
        gate.open()
        restart, *rest = (event for event in stream if event.name != "queued")

    assert (restart.name, restart.data) == ("restart", {"attempt": 2})
    assert text_of(rest) == "one two"


def test_a_reader_that_comes_back_with_more_text_than_the_last_attempt_has_is_told(api):
    long, short = (
        api.predict("craftsman", orders(["emit", text])).json()["id"] for text in ("abc", "a")
    )
    last_id = until(events(api, long), "text").id

    seen = list(events(api, short, after=last_id))

    assert (names(seen), text_of(seen)) == (["restart", "text", "done"], "a")


def test_a_call_that_is_run_again_in_halves_does_not_double_its_text(api, gate, tmp_path):
    fails = orders(["raise_once", str(tmp_path / "raised")])
    job_id, _ = in_one_call(api, gate, orders(["emit", "once"]), fails)

    assert api.ended(job_id)["batch_size"] == 1
    assert text_of(events(api, job_id)) == "once"


def test_mistakes_with_current_jobs_are_explained(api):
    client = Client(api.url)

    with pytest.raises(JobFailed, match="a fraction from 0 to 1, not 50"):
        client.predict("craftsman", orders(["progress", [50]]))
    with pytest.raises(JobFailed, match="emit takes a str, not int"):
        client.predict("craftsman", orders(["emit", 5]))
    with pytest.raises(CeleriacError, match=r"only while Celeriac is calling Model\.predict"):
        current_jobs()


def test_predict_shows_a_progress_bar_on_a_terminal(api, gate, shared_stack):
    input = orders(["progress", [0.4, "[bold]frame\x1b[2J"]], ["await", gate.name], ["return", 1])
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*CELERIAC, "predict", "craftsman", json.dumps(input), "--url", api.url],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=shared_stack.environment | {"TERM": "xterm", "COLUMNS": "120"},
    ) as command:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # The command has closed its end.
            while chunk := os.read(ours, 4096):
                if b"40%" in (shown := shown + chunk):
                    gate.open()
        assert command.stdout.read() == b"1\n"
    os.close(ours)

    assert rb"[bold]frame\u001b[2J" in shown


def test_a_models_own_logger_reaches_the_log(server):
    server.api.predict("craftsman", orders(["log", "a line of my own"]))

    eventually(lambda: "a line of my own" in server.log())


def test_a_job_keeps_one_created_at_and_a_run_has_steps_from_its_start(api):
    run = Client(api.url).submit("flow", {"file": "no file"})
    created_at, steps = run.created_at, run.steps

    with pytest.raises(JobFailed):
        run.result()

    assert (steps, [step.status for step in run.steps]) == ([], ["failed"])
    assert run.created_at == created_at


def test_every_call_that_gives_only_the_output_warns_its_callers_line_of_a_cut_input(api):
    cut, client = orders(["warn", "input_truncated"]), Client(api.url)

    async def asynchronously():
        async with AsyncClient(api.url) as client:
            await client.predict("craftsman", cut)
            await (await client.submit("craftsman", cut)).result()
            [_ async for _ in client.map("craftsman", [cut])]
            [_ async for _ in client.stream("craftsman", cut)]

    with pytest.warns(JobWarning, match="input_truncated. The input was too long") as caught:
        assert client.predict("craftsman", cut) == client.predict("flow", cut) == "cut"
        client.submit("craftsman", cut).result()
        list(client.map("craftsman", [cut, "whole"]))
        list(client.stream("craftsman", cut))
        asyncio.run(asynchronously())

    assert [it.filename for it in caught if it.category is JobWarning] == [__file__] * 9
