"""How the queue shows through OpenAI's routes: failures, refusals, keys and stored responses."""

import json

import openai
import pytest

from celeriac._sql.api_keys import create_key
from celeriac._sql.database import Database
from celeriac._sql.responses import Responses
from tests.harness import ROOT, eventually
from tests.openai_api.clients import KINDS, connect, said

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
CALLS = {
    "text": "Let me look.",
    "finish_reason": "tool_calls",
    "tool_calls": [{"name": "weather", "arguments": {"city": it}} for it in ("Oslo", "Tromsø")],
}


def order(**members):
    return json.dumps(members)


@pytest.fixture(scope="module")
def serve(shared_stack):
    speaker = {"files": [ROOT / "tests/models/speaker.py"], "runtime": "python", "group": "all"}
    speaker |= {"source": "speaker.py:Speaker", "batch": {"max_size": 1}}
    shared_stack.add_model("speaker", **speaker, queue={"max_jobs": 2})
    shared_stack.add_model("private", **speaker, history=False)
    serve = shared_stack.serve(CELERIAC_RESULT_TTL_S="0.5")
    serve.api.await_ready("speaker", "private")
    yield serve
    assert "Exception in ASGI application" not in serve.log()


@pytest.fixture(scope="module")
def api(serve):
    return serve.api


@pytest.fixture(scope="module", params=KINDS)
def client(request, api):
    with connect(request.param, api) as client:
        yield client


@pytest.fixture
def busy(api, gate):
    """The model is held up until `gate` opens."""
    job_id = api.queue("speaker", {"messages": said(order(gate=gate.name))})
    api.await_running(job_id)
    yield
    gate.open()
    eventually(lambda: not api.model("speaker")["queued"] + api.model("speaker")["running"])


def test_errors_become_the_clients_own_exceptions(client):
    with pytest.raises(openai.NotFoundError) as unknown:
        client.chat.completions.create(model="gpt-5", messages=said("Hi"))
    with pytest.raises(openai.BadRequestError) as bad:
        client.completions.create(model="speaker", prompt="Hi", suffix="!")

    assert (unknown.value.code, unknown.value.param) == ("model_not_found", "model")
    assert (bad.value.code, bad.value.param) == ("unsupported_parameter", "suffix")
    assert bad.value.request_id


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/chat/completions", b"{", 400),
        ("POST", "/v1/embeddings", b"[]", 400),
        ("POST", "/v1/responses", b'{"model": "\\ud800"}', 400),
        ("GET", "/v1/chat/completions", b"", 405),
        ("GET", "/v1/responses/resp_1/input_items", b"", 404),
        ("GET", "/v1/responses/resp_1?starting_after=first", b"", 400),
        ("GET", "/v1/responses/%00", b"", 404),
    ],
)
def test_every_error_has_the_envelope(api, method, path, body, status):
    response = api.request(method, path, content=body)

    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("action", ["predict", "jobs", "cancel", "pause", "resume"])
def test_a_models_own_route_is_not_taken_for_a_hub_id(api, action):
    assert api.get(f"/v1/models/speaker/{action}").status_code == 405


def test_a_failed_job_is_not_tried_again_by_the_client(api):
    with connect("sync", api, max_retries=2) as client:
        with pytest.raises(openai.InternalServerError, match="out of ink") as failed:
            client.chat.completions.create(model="speaker", messages=said(order(fail="out of ink")))
        with pytest.raises(openai.InternalServerError, match="doesn't suit this endpoint"):
            client.chat.completions.create(model="speaker", messages=said(order(output=[1])))

    assert failed.value.response.request.headers["x-stainless-retry-count"] == "0"


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_queue_cant_take_whole_leaves_no_job(api, busy, stream):
    with connect("sync", api) as client, pytest.raises(openai.RateLimitError) as refused:
        client.chat.completions.create(model="speaker", messages=said("Hi"), n=3, stream=stream)

    assert refused.value.code == "queue_full"
    assert 0 < int(refused.value.response.headers["retry-after-ms"]) <= 120_000
    assert api.model("speaker")["queued"] == 0


def test_a_caller_that_gives_up_cancels_its_job(api, busy):
    def canceled():
        return api.get("/v1/jobs?status=canceled").json()["jobs"]

    with connect("sync", api, timeout=0.3) as client, pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(model="private", messages=said("Hi"))

    eventually(lambda: "private" in [job["model"] for job in canceled()])


def test_a_stream_that_waits_in_the_queue_is_kept_alive(api, busy, gate):
    body = {"model": "speaker", "messages": said("Hi"), "stream": True}
    with api.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        first = next(lines)
        gate.open()

        assert first.startswith(":")
        assert [line for line in lines if line][-1] == "data: [DONE]"


def test_parallel_calls_are_the_same_whole_or_streamed(client):
    tools = [{"type": "function", "function": WEATHER}]
    fields = {"model": "speaker", "messages": said(order(output=CALLS)), "tools": tools}

    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()

    for (choice,) in (whole.choices, streamed.choices):
        calls = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert [json.loads(it.function.arguments)["city"] for it in calls] == ["Oslo", "Tromsø"]
        assert calls[0].id != calls[1].id


def test_a_response_goes_on_from_the_previous_ones_but_not_their_instructions(client):
    ask = {"model": "speaker", "tools": [WEATHER]}
    hello = client.responses.create(**ask, input=order(output={"text": "Hi"}), instructions="Old")
    with client.responses.stream(
        **ask, input=order(output=CALLS), previous_response_id=hello.id
    ) as stream:
        called = stream.get_final_response()
    client.responses.delete(hello.id)
    ids = [item.call_id for item in called.output[1:]]
    results = [{"type": "function_call_output", "call_id": id, "output": "Snow"} for id in ids]

    last = client.responses.create(
        **ask, input=results, previous_response_id=called.id, instructions="New"
    )

    calls = [
        {"id": id, "type": "function", "function": function}
        for id, function in zip(ids, CALLS["tool_calls"], strict=True)
    ]
    assert json.loads(last.output_text)["messages"] == [
        {"role": "system", "content": "New"},
        *said(order(output={"text": "Hi"})),
        {"role": "assistant", "content": "Hi"},
        *said(order(output=CALLS)),
        {"role": "assistant", "content": "Let me look.", "tool_calls": calls},
        *({"role": "tool", "content": "Snow", "tool_call_id": id} for id in ids),
    ]


def test_a_background_response_is_polled_or_canceled(client, api, gate):
    def start(input):
        return client.responses.create(model="speaker", input=input, background=True)

    first = start(order(gate=gate.name, output={"text": "Done"}))
    eventually(lambda: client.responses.retrieve(first.id).status == "in_progress")
    second, third = start("Hi"), start(order(fail="out of ink"))
    with pytest.raises(openai.BadRequestError, match="its status is queued"):
        client.responses.create(model="speaker", input="Hi", previous_response_id=second.id)
    canceled = client.responses.cancel(second.id)
    gate.open()

    *_, failure = client.responses.retrieve(third.id, stream=True)
    assert (first.status, canceled.status) == ("queued", "cancelled")
    assert client.responses.cancel(first.id).output_text == "Done"
    assert failure.type == "response.failed"
    assert "out of ink" in client.responses.retrieve(third.id).error.message


def test_a_response_that_is_not_stored_cant_be_read_or_continued(client):
    response = client.responses.create(model="speaker", input="Hi", store=False)

    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(model="speaker", input="Hi", previous_response_id=response.id)
    assert refused.value.code == "previous_response_not_found"


def test_a_stored_request_lasts_as_long_as_its_job(api, shared_stack, gate):
    stored = Responses(Database(f"sqlite:///{shared_stack.state / 'history.db'}"))
    with connect("sync", api) as client:
        archived, forgotten, live = (
            client.responses.create(model=model, input=input, background=True)._request_id
            for model, input in [
                ("speaker", "Hi"),
                ("private", "Hi"),
                ("private", order(gate=gate.name)),
            ]
        )
        eventually(
            lambda: (
                not shared_stack.redis.exists(f"celery-task-meta-{archived}")
                and api.job(forgotten)["status"] == 404
            )
        )

        # A keeper looks for them as it starts, and then once a minute.
        keeper = shared_stack.keeper()
        eventually(lambda: stored.get(forgotten) is None)
        keeper.kill_tree()

        assert client.responses.retrieve(f"resp_{archived}").status == "completed"
        assert client.responses.retrieve(f"resp_{live}").status == "in_progress"


def test_a_call_is_its_keys_job_and_no_other_key_sees_it(api, shared_stack):
    """The last of this file, since from the first key on every request needs one."""
    database = Database(f"sqlite:///{shared_stack.state / 'history.db'}")
    ours = create_key(database, "web", admin=False, max_queued=None, max_priority="normal")
    theirs = create_key(database, "batch", admin=False, max_queued=None)
    as_theirs = {"Authorization": f"Bearer {theirs}"}
    eventually(lambda: api.get("/v1/models").status_code == 401)
    eventually(lambda: api.get("/v1/models", headers=as_theirs).is_success)
    ask = {"model": "speaker", "input": "Hi"}

    with connect("sync", api, ours) as web, connect("sync", api, theirs) as batch:
        response = web.responses.create(**ask)
        for attempt in (batch.responses.retrieve, batch.responses.cancel, batch.responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(response.id)
        with pytest.raises(openai.BadRequestError, match="No stored response"):
            batch.responses.create(**ask, previous_response_id=response.id)
        with pytest.raises(openai.PermissionDeniedError, match="priorities up to normal"):
            web.responses.create(**ask, service_tier="priority")
        with pytest.raises(openai.AuthenticationError) as refused:
            web.with_options(api_key="wrong").responses.create(**ask)

    job = api.get(f"/v1/jobs/{response._request_id}", headers={"Authorization": f"Bearer {ours}"})
    assert job.json()["caller"] == "web"
    assert refused.value.code == "invalid_api_key"
