"""Files and batches through the real `openai` clients."""

import socket
import sqlite3
from contextlib import closing

import openai
import pytest

from celeriac._sql.api_keys import create_key
from celeriac._sql.database import Database
from tests.batches.helpers import (
    CHAT,
    add_shouter,
    answers,
    await_batch,
    chats,
    counts,
    create,
    ended,
    line,
    results,
    texts_seen,
    upload,
)
from tests.harness import eventually
from tests.openai_api.clients import KINDS, connect, said


@pytest.fixture(scope="module")
def server(shared_stack):
    add_shouter(shared_stack, "chat", group="all", batch={"max_size": 1})
    add_shouter(shared_stack, "private", group="all", history=False)
    add_shouter(shared_stack, "strict", group="all", queue={"max_jobs": 3}, deadline_s=0.001)
    shared_stack.migrate()
    database = Database(f"sqlite:///{shared_stack.state}/history.db")
    quotas = {"web": None, "other": None, "small": 4, "admin": None}
    keys = {name: create_key(database, name, name == "admin", it) for name, it in quotas.items()}
    server = shared_stack.serve()
    server.keys = keys
    server.api.headers["Authorization"] = f"Bearer {keys['admin']}"
    server.api.await_ready("chat", "private", "strict")
    yield server
    assert "Traceback" not in server.log().replace("failed in its model.\nTraceback", "")


@pytest.fixture
def kind():
    return "sync"


both_clients = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def client(server, kind):
    with connect(kind, server.api, server.keys["web"]) as client:
        yield client


def stored(stack):
    return {path.name for path in stack.state.glob("files/uploads/*/*")}


@both_clients
def test_a_file_is_uploaded_listed_read_and_deleted(client, shared_stack):
    content, name = bytes(range(256)) * 10_000, "../r\u00e9sum\u00e9; 1.jsonl"
    expiry = {"anchor": "created_at", "seconds": 3600}

    first = client.files.create(file=(name, content), purpose="batch", expires_after=expiry)
    later = [upload(client, ["{}"]).id for _ in range(2)]

    assert (first.filename, first.bytes, first.purpose) == (name, len(content), "batch")
    assert first.expires_at - first.created_at == 3600
    assert client.files.wait_for_processing(first.id) == client.files.retrieve(first.id) == first
    assert client.files.content(first.id).content == content
    assert [it.id for it in client.files.list(limit=2)][:3] == [*later[::-1], first.id]
    assert [it.id for it in client.files.list(after=first.id, order="asc")] == later
    assert first not in list(client.files.list(purpose="batch_output"))

    assert client.files.delete(first.id).deleted
    assert first.id not in stored(shared_stack)
    with pytest.raises(openai.NotFoundError):
        client.files.content(first.id)


def test_a_refused_upload_is_explained_and_leaves_nothing(server, shared_stack):
    before, file, purpose = stored(shared_stack), ("a.jsonl", b"{}"), {"purpose": "batch"}
    multipart = {"content-type": "multipart/form-data; boundary=b"}
    cut_short = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}'
    soon = {"expires_after[anchor]": "created_at", "expires_after[seconds]": "5"}
    refused = {
        "Send multipart/form-data": {"json": {}},
        "'purpose' has up to 32": {"files": {"file": file}, "data": {"purpose": "a\0b"}},
        "'file': This field is required": {"files": {"data": file}, "data": purpose},
        "With curl, write @PATH": {"files": {"file": (None, "a.jsonl")}, "data": purpose},
        "more than one 'file'": {"files": [("file", file)] * 2, "data": purpose},
        "up to 255 characters": {"files": {"file": ("a" * 256, b"{}")}, "data": purpose},
        "expires_after.seconds": {"files": {"file": file}, "data": purpose | soon},
        "over 64 KiB": {"files": {"file": file}, "data": {"purpose": "b" * 2**17}},
        "ends before its last boundary": {"content": cut_short, "headers": multipart},
        "The form can't be read": {"content": b"--b\r\n\0", "headers": multipart},
    }

    for cause, request in refused.items():
        response = server.api.post("/v1/files", **request)
        assert response.status_code in (400, 413)
        assert cause in response.json()["error"]["message"]
    assert stored(shared_stack) == before


def begin_upload(server, length):
    connection = socket.create_connection(("127.0.0.1", server.api.port), timeout=60)
    connection.sendall(
        f"POST /v1/files HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.keys['web']}\r\n"
        f"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: {length}\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'.encode()
    )
    return connection


def test_a_file_past_the_limit_is_refused_before_it_is_sent(server):
    with begin_upload(server, 2049 * 2**20) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_upload_is_stored_as_it_comes_and_goes_if_it_is_abandoned(server, shared_stack):
    before = stored(shared_stack)

    with begin_upload(server, 100 * 2**20) as connection:
        connection.sendall(b"x" * 3 * 2**20)
        (name,) = eventually(lambda: stored(shared_stack) - before)
        eventually(lambda: (shared_stack.state / "files/uploads/web" / name).stat().st_size)

    assert eventually(lambda: stored(shared_stack) == before)


@both_clients
def test_a_batch_answers_its_good_lines_and_fails_each_bad_one_alone(client, server):
    first, failing, last = chats("chat", ["one", "fail", "three"])
    bad = [
        "{not JSON",
        line("hot", {"model": "chat", "messages": said("x"), "temperature": 9}),
        line("typo", {"model": "chta", "messages": said("x")}),
        line("stream", {"model": "chat", "messages": said("x"), "stream": True}),
    ]

    created = create(client, [first, failing, *bad, last], metadata={"night": "1"})
    batch = ended(client, created)

    assert (created.status, batch.status, counts(batch)) == ("validating", "completed", (7, 2, 5))
    assert (batch.model, batch.metadata, batch.usage.total_tokens) == ("chat", {"night": "1"}, 10)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert answers(client, batch) == [("0", "ONE"), ("2", "THREE")]
    model_error, unread, *refused = results(client, batch.error_file_id)
    assert (model_error["custom_id"], model_error["response"]["status_code"]) == ("1", 500)
    assert (unread["response"], unread["error"]["code"]) == (None, "invalid_json_line")
    assert unread["error"]["message"].startswith("Line 3 ")
    assert [
        (it["custom_id"], it["response"]["status_code"], it["response"]["body"]["error"]["param"])
        for it in refused
    ] == [("hot", 400, "temperature"), ("typo", 404, "model"), ("stream", 400, "stream")]
    assert next(iter(client.batches.list(limit=1))) == client.batches.cancel(batch.id) == batch
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"

    job = server.api.job(results(client, batch.output_file_id)[1]["response"]["request_id"])
    assert (job["caller"], job["metadata"]) == ("web", {"batch_id": batch.id, "line": 7})


def test_each_endpoint_takes_a_batch_and_a_line_may_be_several_jobs(client):
    bodies = {
        "/v1/completions": {"prompt": ["a", "b"], "n": 2},
        "/v1/embeddings": {"input": ["x" * n for n in range(1, 301)]},
        "/v1/responses": {"input": "hello"},
    }
    batches = [
        create(client, [line("only", {"model": "chat"} | body, url)], url)
        for url, body in bodies.items()
    ]

    completion, embeddings, response = (
        results(client, ended(client, batch).output_file_id)[0]["response"]["body"]
        for batch in batches
    )

    assert [choice["text"] for choice in completion["choices"]] == ["A", "A", "B", "B"]
    assert [it["embedding"] for it in embeddings["data"]] == [[n] for n in range(1, 301)]
    assert response["output"][0]["content"][0]["text"] == "HELLO"


def test_an_output_that_cannot_be_put_in_its_answer_fails_alone(client):
    url, body = "/v1/embeddings", {"model": "chat", "encoding_format": "base64"}
    lines = [line(text, body | {"input": [text]}, url) for text in ("huge", "fine")]

    batch = ended(client, create(client, lines, url))

    assert counts(batch) == (2, 1, 1)
    assert results(client, batch.error_file_id)[0]["response"]["status_code"] == 500


def test_a_file_with_a_repeated_id_fails_before_any_line_runs(client):
    batch = ended(client, create(client, chats("chat", ["never"]) * 2))

    assert (batch.status, batch.output_file_id, counts(batch)) == ("failed", None, (0, 0, 0))
    assert [(it.code, it.line) for it in batch.errors.data] == [("duplicate_custom_id", 2)]


@pytest.mark.parametrize(
    "mistake",
    [{"endpoint": "/v1/moderations"}, {"completion_window": "1h"}, {"metadata": {"a": 1}}],
)
def test_a_mistake_in_the_request_is_named(client, mistake):
    asked = {"input_file_id": upload(client, ["{}"]).id, "endpoint": CHAT}

    with pytest.raises(openai.BadRequestError) as raised:
        client.batches.create(**asked | {"completion_window": "24h"} | mistake)

    assert [raised.value.param] == list(mistake)


def test_files_and_batches_are_known_only_to_their_key_and_to_an_admin(client, server):
    batch = ended(client, create(client, chats("chat", ["mine"])))
    again = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}

    with connect("sync", server.api, server.keys["other"]) as other:
        assert list(other.files.list()) == list(other.batches.list()) == []
        for call in (other.files.retrieve, other.files.content, other.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(batch.output_file_id)
        for call in (other.batches.retrieve, other.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                call(batch.id)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(**again)
    with connect("sync", server.api, server.keys["admin"]) as admin:
        assert answers(admin, batch) == [("0", "MINE")]
        assert answers(admin, ended(admin, admin.batches.create(**again))) == [("0", "MINE")]


def held_up(client, gate, waiting=5):
    """A batch whose first two lines are done, and whose third runs until the gate opens."""
    batch = create(client, chats("chat", ["a", "b", gate.name, *["later"] * waiting]))
    return await_batch(client, batch, lambda batch: batch.request_counts.completed == 2)


def queued(server):
    return server.api.get("/v1/jobs?status=queued&model=chat&limit=100").json()["jobs"]


@both_clients
def test_a_canceled_batch_keeps_what_it_finished_and_takes_its_jobs_back(client, server, gate):
    batch = held_up(client, gate)

    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = ended(client, batch)

    assert (batch.status, counts(batch), queued(server)) == ("cancelled", (8, 2, 6), [])
    assert answers(client, batch) == [("0", "A"), ("1", "B")]
    assert [
        (it["custom_id"], it["error"]["code"]) for it in results(client, batch.error_file_id)
    ] == [(str(n), "batch_cancelled") for n in range(2, 8)]


def test_an_expired_batch_keeps_what_it_finished(client, shared_stack, gate):
    batch = held_up(client, gate, waiting=1200)

    with closing(sqlite3.connect(shared_stack.state / "history.db")) as database, database:
        database.execute("UPDATE batches SET expires_at = created_at WHERE id = ?", [batch.id])
    batch = ended(client, batch)

    assert (batch.status, counts(batch)) == ("expired", (1203, 2, 1201))
    assert batch.expired_at and answers(client, batch) == [("0", "A"), ("1", "B")]
    assert {it["error"]["code"] for it in results(client, batch.error_file_id)} == {"batch_expired"}


def test_a_batch_lets_its_keys_other_jobs_in_and_ahead(server, shared_stack, gate):
    with connect("sync", server.api, server.keys["small"]) as client:
        batch = held_up(client, gate, waiting=20)
        client.files.delete(batch.input_file_id)
        eventually(lambda: queued(server))
        as_small = {"Authorization": f"Bearer {server.keys['small']}"}

        urgent = server.api.submit("chat", "urgent", headers=as_small).json()
        gate.open()

        assert (urgent["status"], urgent["position"]) == ("queued", 0)
        assert counts(ended(client, batch)) == (23, 23, 0)


def test_a_batch_outwaits_a_full_queue_and_has_no_part_in_its_models_deadline(client, shared_stack):
    texts = [[f"{name} {n}" for n in range(12)] for name in "ab"]

    batches = [create(client, chats("strict", some)) for some in texts]

    assert [counts(ended(client, batch)) for batch in batches] == [(12, 12, 0)] * 2
    assert sorted(texts_seen(shared_stack, "strict")) == sorted(texts[0] + texts[1])


@pytest.mark.parametrize(("model", "status"), [("chat", 200), ("private", 404)])
def test_results_leave_redis_and_history_is_as_the_model_says(
    client, server, shared_stack, model, status
):
    batch = ended(client, create(client, chats(model, ["a", "b"])))
    ids = [it["response"]["request_id"] for it in results(client, batch.output_file_id)]

    eventually(lambda: not shared_stack.redis.exists(*(f"celery-task-meta-{it}" for it in ids)))

    assert ids[0].encode() not in b"".join(shared_stack.redis.zrange("celeriac:archived", 0, -1))
    assert server.api.get(f"/v1/jobs/{ids[0]}").status_code == status
