import csv
import fcntl
import json
import os
import pty
import signal
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from tests.harness import CELERIAC, eventually


@pytest.fixture(scope="module")
def api(shared_stack):
    shared_stack.add_puppet("echo", batch={"max_size": 1})
    shared_stack.add_puppet("idle", queue={"max_jobs": 3})
    shared_stack.start_redis()
    shared_stack.worker("--models", "echo")
    api = shared_stack.gateway().api
    api.await_ready("echo")
    shared_stack.environment["CELERIAC_URL"] = api.url
    return api


@pytest.fixture
def bulk(celeriac, api):
    return lambda *flags, model="echo", file="in.jsonl", output="out.jsonl": celeriac(
        "bulk", model, file, "--output", output, "--url", api.url, *flags
    )


@pytest.fixture
def start_bulk(shared_stack, api, tmp_path):
    return lambda *flags, model="echo": shared_stack.role(
        "bulk", model, tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", *flags
    )


def save(inputs):
    Path("in.jsonl").write_text("".join(json.dumps(input) + "\n" for input in inputs))
    return inputs


def lines():
    return [json.loads(line) for line in Path("out.jsonl").read_text().split("\n")[:-1]]


def echoes():
    return [line["output"]["echo"] for line in lines()]


def test_each_row_gets_a_line_in_order(bulk):
    Path("in.csv").write_bytes(b'\xef\xbb\xbfReviews\r\nid;Text\r\n1;"a\r\nb"\r\n\r\n2;c\r\n')

    ran = bulk("--column", "text", "--params", '{"top_k": 2}', file="in.csv")

    assert ran == (0, "", "out.jsonl: 2 succeeded, 0 failed.\n")
    assert [(line["row"], line["status"]) for line in lines()] == [
        (1, "succeeded"),
        (2, "succeeded"),
    ]
    assert (echoes(), lines()[0]["output"]["params"]) == (["a\nb", "c"], {"top_k": 2})
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.jsonl"]


def test_a_table_of_one_column_gives_a_table_that_grows_with_it(bulk):
    for content in ("text\n=a\n", "text\n=a\nb, c\n"):
        Path("in.csv").write_text(content)
        ran = bulk("--keep", "text", file="in.csv", output="out.csv")

    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    cells = [(row["text"], json.loads(row["output"])["echo"]) for row in rows]
    assert cells == [("'=a", "=a"), ("b, c", "b, c")]
    assert "under 'text' are sent" in ran.err and "1 of 2 rows are already" in ran.err


def test_bad_rows_get_error_lines_and_the_rest_go_on(bulk, api):
    rows = ["1", "{oops", '{"do": "raise"}', json.dumps("x" * 17 * 2**20), '{"$bytes": "!"}', "6"]
    Path("in.jsonl").write_text("\n".join(rows))

    ran = bulk()

    codes = [line.get("error", {}).get("code") for line in lines()]
    assert codes == [None, "bad_row", "model_error", "too_large", "invalid_input", None]
    assert api.job(lines()[2]["job"])["status"] == "failed"
    assert ran.code == 3 and "2 succeeded, 4 failed" in ran.err and "row 2: Line 2" in ran.err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_run_resumes_and_no_row_runs_twice(
    bulk, start_bulk, shared_stack, api, gate, number
):
    inputs = [{"n": n, "signal": number} for n in range(60)]
    inputs[20]["gate"] = gate.name
    save(inputs)
    process = start_bulk("--concurrency", 8)
    eventually(lambda: inputs[20] in shared_stack.inputs_seen("echo") and len(lines()) >= 12)
    eventually(lambda: api.model("echo")["queued"] >= 7)
    code = process.stop(number)
    with Path("out.jsonl").open("a") as output:
        output.write(f'{{"row":{len(lines()) + 1},"status":"succ')
    gate.open()

    ran = bulk()

    assert (ran.code, echoes()) == (0, inputs)
    seen = [item for item in shared_stack.inputs_seen("echo") if item in inputs]
    assert set(Counter(item["n"] for item in seen).values()) == {1}
    if number == signal.SIGINT:
        assert code == 130 and process.log().endswith("The same command resumes.\n")


def test_rows_wait_at_low_priority_and_a_canceled_backlog_stops_the_run_until_resumed(
    celeriac, start_bulk, api
):
    save([1, 2, 3])
    for _ in ("started", "resumed"):
        process = start_bulk(model="idle")
        eventually(lambda: api.model("idle")["queued"] == 3)

        assert api.submit("idle", "urgent").json()["position"] == 0
        api.post("/v1/models/idle/cancel")
        assert (process.popen.wait(60), lines()) == (1, [])
        assert (
            "No worker serves idle" in process.log() and "Row 1 ended as canceled" in process.log()
        )


def test_a_full_queue_is_explained_and_waited_for(celeriac, start_bulk, api):
    save([1, 2, 3, 4, 5])
    process = start_bulk(model="idle")

    eventually(lambda: "(queue.max_jobs)" in process.log())

    assert process.stop(signal.SIGINT) == 130
    assert (process.log().count("Still trying."), lines()) == (1, [])


def test_a_run_resumes_when_its_unwritten_jobs_are_forgotten(
    bulk, start_bulk, shared_stack, api, gate
):
    inputs = save([{"gate": gate.name}])
    process = start_bulk()
    eventually(lambda: api.model("echo")["running"])
    process.stop(signal.SIGKILL)
    gate.open()
    eventually(lambda: not api.model("echo")["running"])
    shared_stack.redis.delete(*shared_stack.redis.keys("celery-task-meta-*"))

    assert (bulk().code, echoes()) == (0, inputs)
    assert shared_stack.inputs_seen("echo").count(inputs[0]) == 2


def test_rows_added_to_the_input_are_run_alone_and_a_new_output_runs_them_all(bulk, shared_stack):
    save(["old"])
    bulk()
    save(["old", "new"])

    assert "1 of 2 rows are already" in bulk().err
    assert (echoes(), shared_stack.inputs_seen("echo").count("old")) == (["old", "new"], 1)
    Path("out.jsonl").unlink()
    assert (bulk().code, shared_stack.inputs_seen("echo").count("old")) == (0, 2)


@pytest.mark.parametrize(
    ("inputs", "flags", "model"),
    [
        ([1, 9], [], "echo"),
        ([1], [], "echo"),
        ([1, 2], ["--params", '{"a": 1}'], "echo"),
        ([1, 2], [], "idle"),
    ],
)
def test_the_output_of_another_input_model_or_params_is_left_alone(bulk, inputs, flags, model):
    save([1, 2])
    bulk()
    before = Path("out.jsonl").read_bytes()
    save(inputs)

    ran = bulk(*flags, model=model)

    assert ran.code == 1 and "from another input, model or params" in ran.err
    assert Path("out.jsonl").read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", '{"row": 1}\n', "1\n"])
def test_a_file_that_bulk_did_not_write_is_left_alone(bulk, content):
    save([1])
    Path("out.jsonl").write_text(content)

    ran = bulk()

    assert ran.code == 1 and "line 1 is not one that bulk wrote" in ran.err
    assert Path("out.jsonl").read_text() == content


def test_two_runs_do_not_write_one_output(bulk):
    save([1])
    with Path("out.jsonl").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)

        assert "Another bulk run" in bulk().err


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"file": "nothing.txt"}, "no such file"),
        ({"file": "."}, "must be a regular file"),
        ({"output": "."}, "must be a regular file"),
        ({"output": "missing/out.jsonl"}, "missing/out.jsonl: No such file"),
        ({"model": "ecko"}, "The gateway has: echo, idle"),
    ],
)
def test_a_mistake_gets_a_sentence_and_leaves_no_file(bulk, mistake, cause):
    save([1])

    ran = bulk(**mistake)

    assert ran.code == 1 and cause in ran.err
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


def test_a_terminal_gets_a_progress_bar(bulk, shared_stack):
    save([1, 2, 3])
    screen, terminal = pty.openpty()
    command = [*CELERIAC, "bulk", "echo", "in.jsonl", "-o", "out.jsonl"]

    with subprocess.Popen(
        command, stderr=terminal, env=shared_stack.environment | {"TERM": "xterm"}
    ):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)

    assert b"3/3" in shown
