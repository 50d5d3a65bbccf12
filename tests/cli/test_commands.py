import io
import json
import re
import signal
import subprocess
import sys

import pytest

from celeriac_cli.commands import remote
from celeriac_cli.commands.status import render
from tests.harness import eventually, free_port

HOSTILE = "[bold]\x1b[2J\x9b\u202e"
SHOWN = r"[bold]\u001b[2J\u009b\u202e"


@pytest.fixture(scope="module")
def api(shared_stack):
    shared_stack.add_puppet("echo")
    shared_stack.add_puppet("idle")
    shared_stack.start_redis()
    shared_stack.worker("--models", "echo")
    api = shared_stack.gateway().api
    shared_stack.keeper()
    api.await_ready("echo")
    shared_stack.environment["CELERIAC_URL"] = api.url
    return api


@pytest.fixture(autouse=True)
def _aimed_at_the_gateway(api, monkeypatch):
    monkeypatch.setenv("CELERIAC_URL", api.url)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [("two words", "two words"), ("[1, 2]", [1, 2]), ('"12"', "12"), ("{oops", "{oops")],
)
def test_predict_takes_json_or_else_text(celeriac, typed, sent):
    ran = celeriac("predict", "echo", typed, "--params", '{"top_k": 2}')

    assert (ran.code, json.loads(ran.out)) == (
        0,
        {"echo": sent, "params": {"top_k": 2}, "edition": None},
    )


def test_predict_reads_standard_input_and_can_print_the_whole_job(celeriac, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffé\r\n".encode())))

    job = json.loads(celeriac("predict", "echo", "-", "--json").out)

    assert (job["status"], job["output"]["echo"]) == ("succeeded", "é")


def test_ctrl_c_cancels_the_job_of_predict(shared_stack, api):
    process = shared_stack.role("predict", "idle", "1")
    eventually(lambda: shared_stack.redis.exists("celeriac:listeners"))

    assert (process.stop(signal.SIGINT), api.model("idle")["queued"]) == (130, 0)
    assert "No worker serves idle" in process.log() and "is canceled" in process.log()


def test_users_text_is_shown_and_not_obeyed_by_the_terminal(celeriac):
    failing = json.dumps({"do": "raise", "name": HOSTILE})
    failed, succeeded = (
        celeriac("predict", "echo", failing, "--json"),
        celeriac("predict", "echo", HOSTILE),
    )
    shown = celeriac("jobs", "show", json.loads(failed.out)["id"])

    for text in (failed.out, failed.err, succeeded.out, shown.out):
        assert SHOWN in text and text.isascii() and "\x1b" not in text
    assert json.loads(succeeded.out)["echo"] == HOSTILE


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["predict", "ecko", "1"], 1, "No model is named 'ecko'.\nThe gateway has: echo, idle."),
        (["predict", "echo", '{"do": "invalid"}'], 1, "expected something else"),
        (["predict", "echo", "1", "--params", "top_k=2"], 2, "must be a JSON object"),
        (["predict", "echo", "caf\udce9"], 2, "not UTF-8"),
        (["predict", "echo", "1", "--deadline-s", "-1"], 1, "deadline_s"),
        (["predict", "echo", "1", "--url", "CLOSED"], 1, "connection refused"),
        (["status", "--watch", "--url", "CLOSED"], 1, "connection refused"),
        (["status", "--url", "127.0.0.1:8000"], 1, "must look like http://"),
        (["status", "--api-key", "two\nlines"], 1, "API key"),
        (["jobs", "show", "nothing"], 1, "No job has the id"),
        (["jobs", "cancel"], 2, "either a job's ID or --model"),
        (["jobs", "cancel", "an-id", "--model", "idle"], 2, "either a job's ID or --model"),
    ],
)
def test_a_mistake_gets_a_sentence_and_an_exit_code(celeriac, arguments, code, cause):
    closed = f"http://127.0.0.1:{free_port()}"

    ran = celeriac(*(closed if argument == "CLOSED" else argument for argument in arguments))

    assert (ran.code, ran.out) == (code, "") and cause in ran.err


def test_jobs_are_listed_across_pages_and_a_failed_one_is_retried(celeriac, api, monkeypatch):
    monkeypatch.setattr(remote, "_LARGEST_PAGE", 2)
    ids = [api.predict("echo", {"do": "invalid"}).json()["job"]["id"] for _ in range(3)]
    api.predict("echo", "fine")
    listing = ["jobs", "list", "--model", "echo", "--status", "failed", "--limit", 3]

    eventually(
        lambda: (
            [job["id"] for job in json.loads(celeriac(*listing, "--json").out)["jobs"]] == ids[::-1]
        )
    )
    assert re.search(f"{ids[0]} +echo +- +failed .* invalid_input", celeriac(*listing).out)
    new_id = celeriac("jobs", "retry", ids[0]).out.strip()
    assert new_id not in ids and api.ended(new_id)["error"]["code"] == "invalid_input"


def test_cancel_says_whether_it_came_in_time(celeriac, api):
    waiting, ended = api.queue("idle", 1), api.predict("echo", 1).json()["id"]

    assert celeriac("jobs", "cancel", waiting) == (0, f"Job {waiting} is canceled.\n", "")
    assert celeriac("jobs", "cancel", ended) == (
        1,
        "",
        f"Job {ended} was not canceled: its status is succeeded.\n",
    )


def test_status_shows_a_queue_of_100_that_no_worker_serves_and_cancel_takes_it_back(celeriac, api):
    for number in range(100):
        api.queue("idle", number)

    text, document = celeriac("status").out, json.loads(celeriac("status", "--json").out)

    assert re.search(r"^idle +100 +0 +[\d.]+ m?s .* no worker", text, re.MULTILINE)
    assert re.search(r"^echo .* 1 ready +cpu$", text, re.MULTILINE)
    assert text.endswith(document["bottleneck"]["message"] + "\n")
    assert document["bottleneck"]["code"] == "no_worker"
    metrics = api.get("/metrics").text
    assert re.search(r'celeriac_backlog_jobs\{model="idle"\} 100\b', metrics)
    assert float(re.search(r'celeriac_oldest_queued_seconds\{model="idle"\} (\S+)', metrics)[1]) > 0
    assert celeriac("jobs", "cancel", "--model", "idle").out == "Canceled 100 of idle's jobs.\n"
    assert api.model("idle")["queued"] == 0


def test_status_puts_each_figure_under_its_heading():
    replica = {"worker": "w1", "device": "cuda:0", "state": "ready", "error": None}
    broken = replica | {"device": "cuda:1", "state": "failed", "error": HOSTILE}
    model = {
        "name": "m",
        "queued": 7,
        "running": 2,
        "oldest_s": 300,
        "rate": 1234.5,
        "error_rate": 0.025,
        "p50_s": 0.012,
    }
    model |= {"p99_s": 1.5, "batch_size": None, "replica_use": 0.97, "replicas": [replica, broken]}

    text = render(
        {
            "models": [model],
            "gateways": [{"name": "g", "cpu": 0.4}],
            "bottleneck": {"message": "Why."},
        }
    )

    headings, figures, _, *notes = (re.split("  +", line) for line in text.splitlines())
    assert dict(zip(headings, figures, strict=True)) == {
        "MODEL": "m",
        "QUEUED": "7",
        "RUNNING": "2",
        "OLDEST": "5 min",
        "JOBS/S": "1234",
        "ERRORS": "2.5%",
        "P50": "12 ms",
        "P99": "1.5 s",
        "BATCH": "-",
        "BUSY": "97%",
        "REPLICAS": "1 ready, 1 failed",
        "DEVICES": "cuda:0,cuda:1",
    }
    assert notes == [[f"m on w1: {SHOWN}"], ["Gateway CPU: g 40%"], ["Why."]]


def test_watch_goes_on_until_ctrl_c(shared_stack):
    process = shared_stack.role("status", "--watch", "--json")
    eventually(lambda: process.log().count("\n") >= 2)

    assert process.stop(signal.SIGINT) == 130
    assert all(json.loads(line)["models"] for line in process.log().splitlines())


def modules_imported_by(commands, stack):
    script = f"""
import sys
before = set(sys.modules)
from celeriac_cli.main import app
for command in {commands!r}:
    assert not app(command, standalone_mode=False)
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}})
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=stack.folder,
        env=stack.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


SERVER_MODULES = {
    "alembic",
    "celery",
    "fastapi",
    "httpx",
    "numpy",
    "psutil",
    "redis",
    "sqlalchemy",
    "torch",
    "uvicorn",
    "uvloop",
}


def test_help_imports_nothing_slow(shared_stack):
    modules = modules_imported_by(
        [["--help"], ["bulk", "--help"], ["jobs", "--help"]], shared_stack
    )

    assert not modules & (
        SERVER_MODULES | {"aiohttp", "asyncio", "pydantic_settings", "rich", "yaml"}
    )


def test_client_commands_import_nothing_from_the_extras(shared_stack):
    (shared_stack.folder / "in.txt").write_text("a\n")
    commands = [
        ["predict", "echo", "1"],
        ["bulk", "echo", "in.txt", "-o", "out"],
        ["jobs", "list"],
        ["status"],
    ]

    assert not modules_imported_by(commands, shared_stack) & (
        SERVER_MODULES | {"celeriac_api", "celeriac_workers"}
    )


def test_the_api_key_comes_from_its_flag_or_its_variable(celeriac, shared_stack, monkeypatch):
    """Last in this file, since a gateway that has seen a key always asks for one."""
    key = celeriac("keys", "create", "someone", "--state-dir", shared_stack.state).out.strip()

    eventually(lambda: celeriac("status").code == 1)
    assert celeriac("predict", "echo", "1", "--api-key", key).code == 0
    monkeypatch.setenv("CELERIAC_API_KEY", key + "\n")
    assert celeriac("status").code == 0
    assert "admin" in celeriac("jobs", "cancel", "--model", "idle").err
