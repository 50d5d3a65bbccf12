"""Files in inputs and outputs, through real processes."""

import asyncio
import hashlib
import json
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from celeriac import (
    AsyncClient,
    Client,
    IdempotencyConflict,
    InvalidInput,
    JobFailed,
    TooLarge,
    Unauthorized,
    UnknownFile,
)
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.files import FileStore, UploadStore
from celeriac._sql.api_keys import create_key
from celeriac._sql.database import Database
from celeriac_workers.keeper.files import delete_expired, delete_unused_files
from tests.client.relay import LOSE_ANSWER, Relay
from tests.files.craftsman import add_craftsman, orders
from tests.harness import eventually
from tests.streams.reading import parse

PREDICT = "/v1/models/craftsman/predict"
CONTENT = bytes(range(256)) * 10_000


@pytest.fixture(scope="module")
def server(shared_stack):
    add_craftsman(shared_stack)
    shared_stack.migrate()
    database = Database(f"sqlite:///{shared_stack.state}/history.db")
    keys = {
        name: create_key(database, name, name == "admin", None)
        for name in ("web", "other", "admin")
    }
    (temporary := shared_stack.folder / "tmp").mkdir()
    server = shared_stack.serve(CELERIAC_MAX_FILE_BYTES="4MiB", TMPDIR=str(temporary))
    server.keys, server.database, server.temporary = keys, database, temporary
    server.api.headers["Authorization"] = f"Bearer {keys['web']}"
    server.api.await_ready("craftsman", "flow")
    return server


@pytest.fixture
def client(server):
    with Client(server.api.url, server.keys["web"]) as client:
        yield client


@pytest.fixture
def talk(tmp_path):
    (tmp_path / "talk.mp3").write_bytes(CONTENT)
    return tmp_path / "talk.mp3"


@pytest.fixture
def sweep(server, shared_stack):
    """Does the keeper's round now, as if every upload's own time were up."""
    folder = str(shared_stack.state / "files")

    def sweep():
        with closing(sqlite3.connect(shared_stack.state / "history.db")) as sql, sql:
            sql.execute("UPDATE files SET expires_at = min(expires_at, 1)")
        with closing(BlockingConnection(shared_stack.redis_access)) as redis:
            redis.run(delete_unused_files(redis, FileStore(folder), server.database))
            redis.run(delete_expired(UploadStore(folder), server.database, retention_s=60))

    return sweep


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def uploads(stack):
    return {path.name for path in stack.state.glob("files/uploads/*/*")}


def test_an_upload_is_a_path_anywhere_in_an_input_until_its_job_ends(server):
    answer = server.api.post("/v1/files", files={"file": ("talk.mp3", CONTENT)}).json()
    file = {"$file": answer["id"]}

    job = server.api.predict("craftsman", {"clips": [file, {"again": file}], "name": "talk.mp3"})

    (first, second), name = job.json()["output"].values()
    assert (first["name"], first["sha256"], name) == ("talk.mp3", sha256(CONTENT), "talk.mp3")
    assert second == {"again": first}
    assert not Path(first["path"]).parent.exists()
    assert server.api.get(f"/v1/files/{answer['id']}/content").content == CONTENT


def test_a_form_is_a_job_with_its_other_members_as_fields(server):
    fields = {"params": '{"n": 1}', "priority": "high", "deadline_s": "60", "metadata": '{"a": 1}'}
    files = {"input": ("talk.mp3", CONTENT)}

    job = server.api.post(PREDICT, files=files, data=fields).json()
    queued = server.api.post("/v1/models/craftsman/jobs", files=files)
    streamed = server.api.post(PREDICT, files=files, data={"stream": "true"})

    assert (job["output"]["sha256"], job["metadata"]) == (sha256(CONTENT), {"a": 1})
    assert queued.status_code == 202
    assert server.api.ended(queued.json()["id"])["output"]["sha256"] == sha256(CONTENT)
    assert [*parse(streamed.iter_lines())][-1].data["output"]["name"] == "talk.mp3"


def test_a_refused_form_is_explained_and_leaves_nothing(server, shared_stack):
    before, file = uploads(shared_stack), ("a.wav", b"RIFF\xff")
    refused = {
        "'input': This field is required": {"files": {"file": ("a.txt", b"text")}},
        "Send a file as 'input'": {"files": {"file": file}},
        "With curl, write @PATH": {"files": {"input": (None, "a.wav")}},
        "'params' must be JSON": {"files": {"input": file}, "data": {"params": "n=1"}},
        "unknown field `language`": {"files": {"input": file}, "data": {"language": "en"}},
        "is not public": {"files": {"input": file}, "data": {"webhook": "http://127.0.0.1/"}},
        "CELERIAC_MAX_FILE_BYTES": {"files": {"input": ("a.wav", bytes(4 * 2**20 + 1))}},
    }

    for cause, request in refused.items():
        assert cause in server.api.post(PREDICT, **request).json()["detail"]
    assert server.api.post("/v1/models/nobody/jobs", files={"input": file}).status_code == 404
    assert uploads(shared_stack) == before


@pytest.mark.parametrize("path", [PREDICT, "/v1/files"])
def test_a_file_past_the_limit_is_refused_before_it_is_sent(server, path):
    with socket.create_connection(("127.0.0.1", server.api.port), timeout=60) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.keys['web']}\r\n"
            f"Content-Type: multipart/form-data; boundary=b\r\n"
            f"Content-Length: {2**30}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("filename", "local"),
    [
        ("../../up.wav", "up.wav"),
        ("..", "file"),
        ("-rf $(x).wav", "rf __x_.wav"),
        ("é" * 250 + ".wav", "é" * 98 + ".wav"),
    ],
    ids=["folders", "dots", "shell", "long"],
)
def test_a_filename_only_names_a_file_in_its_jobs_folder(server, filename, local):
    seen = server.api.post(PREDICT, files={"input": (filename, b"x")}).json()["output"]

    assert (seen["name"], Path(seen["path"]).parents[2]) == (local, server.temporary)


def test_an_id_is_unknown_to_other_keys_and_is_never_a_path(server, client, talk, tmp_path):
    uploaded = client.upload(talk)
    made = client.predict("craftsman", orders(["shout", uploaded]))["loud"]
    paths = [str(talk), f"../web/{uploaded['$file']}", f"file-../web/{made['$file'][5:]}"]

    with Client(server.api.url, server.keys["other"]) as other:
        for file in (uploaded, made, *({"$file": path} for path in paths)):
            with pytest.raises(InvalidInput, match="No file has the id"):
                other.submit("craftsman", file)
        for file in (uploaded, made):
            with pytest.raises(UnknownFile):
                other.download(file, tmp_path / "copy")
    with Client(server.api.url, server.keys["admin"]) as admin:
        assert admin.predict("craftsman", uploaded)["sha256"] == sha256(CONTENT)
    assert [path.name for path in tmp_path.iterdir()] == ["talk.mp3"]


def test_every_call_of_both_clients_takes_a_path(server, client, talk):
    async def asynchronously():
        async with AsyncClient(server.api.url, server.keys["web"]) as client:
            assert [text async for text in client.stream("craftsman", said)] == ["read"]
            return [
                await client.predict("craftsman", talk),
                await client.predict("craftsman", await client.upload(talk)),
                await (await client.submit("craftsman", talk)).result(),
                *[output async for output in client.map("craftsman", [talk])],
            ]

    said = orders(["describe", talk], ["emit", "read"])
    outputs = [
        client.predict("craftsman", {"deep": [talk]})["deep"][0],
        client.submit("craftsman", talk).result(),
        *client.map("craftsman", [talk]),
        *asyncio.run(asynchronously()),
    ]

    assert [output["sha256"] for output in outputs] == [sha256(CONTENT)] * 7
    assert list(client.stream("craftsman", said)) == ["read"]


def test_the_client_explains_a_path_that_it_cannot_send(server, client, tmp_path):
    (tmp_path / "large").write_bytes(bytes(40 * 2**20))
    causes = {"missing": "No such file", ".": "is not a file", "a\0b": "not a valid path"}

    for name, cause in causes.items():
        with pytest.raises(InvalidInput, match=cause):
            client.predict("craftsman", tmp_path / name)
    with pytest.raises(TooLarge, match=r"larger than 4\.0 MiB"):
        client.predict("craftsman", tmp_path / "large")
    with pytest.raises(Unauthorized):
        Client(server.api.url, "wrong").upload(tmp_path / "large")


def test_lost_answers_make_one_job_and_send_the_file_again_only_if_they_must(server, talk):
    with Relay(server.api) as relay, Client(relay.url, server.keys["web"]) as client:
        relay.faults = [LOSE_ANSWER, None, LOSE_ANSWER]
        job = client.submit("craftsman", talk, metadata={"once": True})

        assert len(relay.arrivals) == 4
        assert job.result()["sha256"] == sha256(CONTENT)
    eventually(lambda: job.id in server.api.get("/v1/jobs").text)
    assert server.api.get("/v1/jobs").text.count('"once"') == 1


def test_an_idempotency_key_compares_files_by_their_content(server, client, talk, shared_stack):
    first = client.submit("craftsman", talk, idempotency_key="talk")
    before, form = uploads(shared_stack), {"input": ("talk.mp3", CONTENT)}

    again = server.api.post(PREDICT, files=form, headers={"Idempotency-Key": "talk"})

    assert (again.json()["id"], uploads(shared_stack)) == (first.id, before)
    assert client.submit("craftsman", talk, idempotency_key="talk").id == first.id
    talk.write_bytes(b"another talk")
    with pytest.raises(IdempotencyConflict):
        client.submit("craftsman", talk, idempotency_key="talk")


def test_a_path_in_an_output_is_a_file_to_download_or_pass_on(
    server, client, talk, tmp_path, sweep
):
    loud = client.predict("craftsman", orders(["shout", talk]))["loud"]
    sweep()

    assert client.download(loud, tmp_path / "loud").read_bytes() == CONTENT.upper()
    assert client.predict("craftsman", loud)["sha256"] == sha256(CONTENT.upper())
    described = server.api.get(f"/v1/files/{loud['$file']}").json()
    assert (described["filename"], described["bytes"]) == ("LOUD.txt", len(CONTENT))
    assert list(server.temporary.glob("celeriac-*")) == []
    with pytest.raises(JobFailed, match=r"missing\.png' is not a file"):
        client.predict("craftsman", orders(["return_path", str(tmp_path / "missing.png")]))


def test_a_file_stays_for_as_long_as_a_job_needs_it(
    server, client, talk, gate, sweep, shared_stack, tmp_path
):
    expired, deleted, retried, unused = files = [client.upload(talk) for _ in range(4)]
    ids = [file["$file"] for file in files]
    failed = client.submit(
        "craftsman", orders(["raise_once", str(tmp_path / "raised")], ["describe", retried])
    )
    server.api.ended(failed.id)
    server.api.await_running(server.api.queue("craftsman", orders(["await", gate.name])))
    waiting = client.submit("craftsman", [expired, deleted])

    server.api.delete(f"/v1/files/{deleted['$file']}")
    sweep()

    assert [server.api.get(f"/v1/files/{id}").status_code for id in ids] == [200, 404, 200, 404]
    with pytest.raises(InvalidInput):
        client.submit("craftsman", unused)
    gate.open()
    assert [seen["sha256"] for seen in waiting.result()] == [sha256(CONTENT)] * 2
    sweep()
    assert uploads(shared_stack) & set(ids) == {retried["$file"]}
    retry = server.api.post(f"/v1/jobs/{failed.id}/retry").json()
    assert server.api.ended(retry["id"])["output"]["sha256"] == sha256(CONTENT)


def test_a_file_that_was_sent_for_one_job_expires_soon_after_it(server, client, talk):
    kept = client.upload(talk)["$file"]

    client.predict("craftsman", [talk, {"$file": kept}])

    sent, uploaded = server.api.get("/v1/files?limit=2").json()["data"]
    assert sent["expires_at"] - sent["created_at"] < 600
    assert (uploaded["id"], uploaded["expires_at"] - uploaded["created_at"]) == (kept, 7 * 86400)


def test_a_crashed_replicas_folders_are_removed_and_its_job_gets_the_file_again(
    server, client, talk, tmp_path
):
    job = client.submit(
        "craftsman", orders(["exit_once", str(tmp_path / "exited")], ["describe", talk])
    )

    assert (job.result()["sha256"], job.attempts) == (sha256(CONTENT), 2)
    assert list(server.temporary.glob("celeriac-*")) == []


@pytest.fixture
def blocked(shared_stack):
    """A file in the place of the admin's folder, which makes each write there fail."""
    folder = shared_stack.state / "files" / "jobs" / "admin"
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.touch()
    return folder


def test_an_outputs_file_waits_for_the_store_and_no_call_changes_it(server, blocked, tmp_path):
    shared = str(tmp_path / "shared.txt")
    with Client(server.api.url, server.keys["admin"]) as admin:
        first = admin.submit("craftsman", orders(["append", [shared, "one"]]))
        eventually(lambda: "The file store is unavailable" in server.log())
        second = admin.submit("craftsman", orders(["append", [shared, " two"]]))
        blocked.unlink()

        assert admin.download(first.result(), tmp_path / "1").read_text() == "one"
        assert admin.download(second.result(), tmp_path / "2").read_text() == "one two"


def test_canceling_a_job_that_waits_for_the_store_frees_its_model(server, blocked, talk):
    with Client(server.api.url, server.keys["admin"]) as admin:
        job = admin.submit("craftsman", orders(["shout", talk]))
        eventually(lambda: list(server.temporary.glob("celeriac-*/output/LOUD.txt")))
        job.cancel()

        assert admin.predict("craftsman", "no file") == "no file"
    assert list(server.temporary.glob("celeriac-*")) == []


def test_a_pipeline_passes_files_on_and_repeats_no_step_after_a_crash(
    server, client, talk, tmp_path, sweep
):
    run = client.submit("flow", {"file": talk, "exit_once": str(tmp_path / "exited")})

    output = run.result()
    sweep()

    assert [(seen["name"], seen["sha256"]) for seen in output["seen"]] == [
        ("made.txt", sha256(b"made here")),
        ("LOUD.txt", sha256(CONTENT.upper())),
    ]
    assert (run.attempts, [step.model for step in run.steps]) == (2, ["craftsman"] * 2)
    assert client.download(output["loud"], tmp_path / "loud").read_bytes() == CONTENT.upper()
    assert list(server.temporary.glob("celeriac-*")) == []


def test_the_command_line_sends_a_file(server, shared_stack, talk):
    flags = ["--url", server.api.url, "--api-key", server.keys["web"]]

    done = shared_stack.run("predict", "craftsman", "--file", talk, *flags)

    assert json.loads(done.stdout)["sha256"] == sha256(CONTENT)


def test_a_file_sent_as_the_body_or_as_many_bytes_gets_a_pointer_to_files(server, client):
    wav = server.api.post(PREDICT, content=b"RIFF\x24\x08\0\0WAVEfmt \x10\0\xff\xfe" + CONTENT)

    assert (wav.status_code, "curl -F input=@PATH" in wav.json()["detail"]) == (422, True)
    with pytest.raises(TooLarge, match=r"bytes grow by a third.*as a Path in the Python client"):
        client.predict("craftsman", bytes(13_000_000))


def test_a_failure_after_a_job_with_a_file_does_not_pass_for_a_broken_process(server, client, talk):
    (replica,) = server.api.replicas("craftsman")

    for _ in range(2):
        client.predict("craftsman", talk)
        with pytest.raises(JobFailed, match="emit takes a str"):
            client.predict("craftsman", orders(["emit", 1]))

    assert server.api.replicas("craftsman") == [replica]
