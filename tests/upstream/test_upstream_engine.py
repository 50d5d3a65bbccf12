"""The openai runtime's engine, against an upstream that follows a script."""

import threading

import pytest

from celeriac._manifest import Manifest, parse_manifest
from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.replica.metered import Metered, run_to_end
from celeriac_workers.runtimes import openai
from celeriac_workers.runtimes.base import Interrupted, Request, Usage
from tests.harness import eventually
from tests.upstream.scripted import document, scripted_upstream, stream, text

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "negate")]
ANSWER = stream(text("Hi"), text("", "stop"), "data: [DONE]\n\n")


@pytest.fixture
def upstream():
    with scripted_upstream() as upstream:
        yield upstream


def load(upstream, **options):
    keys = {"source": upstream.url, "batch": {"max_size": 2}, "options": {"model": "m"} | options}
    return openai.load(Manifest(runtime="openai", **keys))


def run(upstream, replies, input="Hello", params=None, **options):
    for reply in replies:
        upstream.replies.put(reply)
    (result,) = run_to_end(load(upstream, **options), [Request("job", input, params or {})], 60)
    return result


def delta(finish_reason=None, **members):
    return {"choices": [{"delta": members, "finish_reason": finish_reason}]}


def call(index, **function):
    return delta(tool_calls=[{"index": index, "function": function}])


def test_a_member_that_is_not_sent_gets_a_warning(upstream):
    answer = run(upstream, [ANSWER], {"text": "Hello", "title": "Greeting"})

    assert answer.warnings == ["input_members_ignored"]


def test_params_go_under_the_upstreams_names_with_the_key(upstream, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", "sesame\n")
    params = {"do_sample": False, "top_k": 0, "repetition_penalty": 1.5, "stop": "!", "seed": 7}

    run(upstream, [ANSWER], {"text": "Hello"}, params, api_key_env="UPSTREAM_KEY")

    ((path, headers, body),) = upstream.requests
    assert (path, headers["authorization"]) == ("/v1/completions", "Bearer sesame")
    assert body == {
        "model": "m",
        "prompt": "Hello",
        "max_tokens": 256,
        "temperature": 0,
        "top_k": -1,
        "repetition_penalty": 1.5,
        "repeat_penalty": 1.5,
        "stop": ["!"],
        "seed": 7,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_tool_calls_go_as_strings_and_come_back_whole_as_objects(upstream):
    earlier = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [earlier]},
        {"role": "tool", "content": [{"type": "text", "text": "1"}], "tool_call_id": "1"},
    ]
    reply = stream(
        delta(content="Well."),
        call(0, name="negate", arguments='{"a"'),
        ": a comment\n\n",
        call(0, arguments=": 1}"),
        delta("tool_calls"),
        {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 9}},
    )
    params = {"tool_choice": {"name": "negate"}, "max_new_tokens": -1}

    answer = run(upstream, [reply], {"messages": messages, "tools": TOOLS}, params)

    body = upstream.requests[0][2]
    assert body["messages"][0]["tool_calls"][0]["function"]["arguments"] == '{"a":1}'
    assert body["messages"][1] == {"role": "tool", "content": "1", "tool_call_id": "1"}
    assert (body["tools"], body["tool_choice"]) == (TOOLS[1:], "required")
    assert "max_tokens" not in body
    assert answer.usage == Usage(20, 9)
    assert answer.output == {
        "text": "Well.",
        "tokens": 9,
        "finish_reason": "tool_calls",
        "tool_calls": [{"name": "negate", "arguments": {"a": 1}}],
    }


IMAGE = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}


@pytest.mark.parametrize(
    ("input", "params", "cause"),
    [
        (7, {}, "must be a string"),
        ("", {}, "empty"),
        ({"token_ids": ["two", "prompts"]}, {}, "list of integers"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, {}, "image_url"),
        (HELLO | {"model": "other"}, {}, "unknown member"),
        (HELLO, {"model": "other"}, "Unknown param 'model'"),
        (HELLO, {"num_beams": 4}, "no beam search"),
        (HELLO | {"tools": TOOLS}, {"tool_choice": {"name": "divide"}}, "tool that the input"),
        ("Hello", {"json_schema": {"type": "object"}}, 'needs "messages"'),
    ],
)
def test_what_an_upstream_would_ignore_or_misread_is_refused(upstream, input, params, cause):
    error = run(upstream, [], input, params).error

    assert isinstance(error, InvalidInput)
    assert cause in str(error)


@pytest.mark.parametrize(
    ("reply", "is_input_fault", "message"),
    [
        (document(400, {"error": {"message": "bad stop"}}), True, "The upstream refused: bad stop"),
        (document(400, {"message": "maximum context length"}), True, "The input is too long"),
        (stream({"error": {"code": 400, "message": "late"}}), True, "The upstream refused: late"),
        (document(401, {"error": {"message": "sesame"}}), False, "401. Check options.api_key_env."),
        (document(404, "no such route"), False, '404: "no such route"'),
        (document(307, "", location="/elsewhere"), False, "answered 307"),
        (
            document(504, {"error": {"message": "expired"}}, x_should_retry="false"),
            False,
            "expired",
        ),
        (document(200, {}), False, "not a stream"),
        (stream({"choices": 1}), False, "not in OpenAI's form"),
        (stream(call(0, name="add", arguments="{"), delta("stop")), False, "bad JSON"),
    ],
)
def test_a_lasting_failure_is_named_at_once(upstream, reply, is_input_fault, message):
    error = run(upstream, [reply]).error

    assert (isinstance(error, InvalidInput), len(upstream.requests)) == (is_input_fault, 1)
    assert message in str(error)
    assert "sesame" not in str(error)


def test_a_param_that_the_upstream_ignored_is_no_silent_success(upstream):
    vectors = document(200, {"data": [{"index": 0, "embedding": [1, 2, 3]}]})

    generated = run(upstream, [ANSWER], params={"logprobs": True})
    embedded = run(upstream, [vectors], params={"dimensions": 2}, task="embedding")

    assert "'logprobs' is ignored" in str(generated.error)
    assert "'dimensions' is ignored" in str(embedded.error)


def test_a_busy_upstream_is_asked_again_and_no_more_jobs_are_taken_meanwhile(upstream):
    engine = load(upstream)
    engine.join([Request("job", "Hello", {})])
    room_before = engine.room()
    for status in (429, 503):
        upstream.replies.put(document(status, {}, retry_after_ms="1"))

    eventually(lambda: not engine.step() and len(upstream.requests) == 3)
    room_meanwhile = engine.room()
    upstream.replies.put(ANSWER)

    assert eventually(engine.step)[0].output["text"] == "Hi"
    assert (room_before, room_meanwhile, engine.room()) == (1, 0, 2)


def test_a_job_keeps_its_finished_sequences_while_it_waits(upstream):
    replies = [ANSWER, document(429, {}), stream(text("Ho", "stop"))]

    answer = run(upstream, replies, params={"num_return_sequences": 2, "seed": 1})

    assert answer.output["texts"] == ["Hi", "Ho"]
    assert [body["seed"] for _, _, body in upstream.requests] == [1, 2, 2]


def test_a_request_that_keeps_breaking_the_upstream_fails_in_the_end(upstream, monkeypatch):
    monkeypatch.setattr(openai.engine, "_FIRST_PAUSE_S", 0)
    engine, cut_off = load(upstream), stream(text("Hi"), 'data: {"cho')
    late = stream(text("Hi"), {"error": {"code": 503}})
    for reply in (cut_off, document(500, {}), stream(text("Hi", "abort")), late, cut_off):
        upstream.replies.put(reply)

    *earlier, last = (run_to_end(engine, [Request("job", "Hi", {})], 60)[0].error for _ in range(5))

    assert all(isinstance(error, Interrupted) for error in earlier)
    assert str(last) == "The upstream's answer was cut off."
    assert len({body["seed"] for _, _, body in upstream.requests}) == 1


def test_without_a_name_the_upstream_must_have_one_model(upstream):
    one, two = ({"data": [{"id": name} for name in names]} for names in ("a", "ab"))

    run(upstream, [document(200, one), ANSWER], model=None)
    error = run(upstream, [document(200, two)], model=None).error

    assert upstream.requests[1][2]["model"] == "a"
    assert str(error) == "Set options.model to one of the upstream's models: a, b."


def test_time_spent_waiting_for_a_chunk_counts_as_one_step(upstream):
    engine, gate = Metered(load(upstream), 2), threading.Event()
    upstream.replies.put(stream(text("Hi", "stop")))
    run_to_end(engine, [Request("warm-up", "Hello", {})], 60)
    upstream.replies.put(stream(gate, text("Hi", "stop")))

    engine.join([Request("job", "Hello", {})])
    assert not any(engine.step() for _ in range(20))
    gate.set()
    eventually(engine.step)

    assert engine.cost().steps == 1
    assert engine.cost().step_s(1) > 0.15


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"source": "localhost:8080"}, "source: should be a base URL"),
        ({"source": "http://me:sesame@host/v1"}, "source: should be a base URL"),
        ({"options": {"modle": "m"}}, "options.modle: unknown key; did you mean 'options.model'?"),
        ({"options": {"api_key": "sesame"}}, "did you mean 'options.api_key_env'?"),
        ({"options": {"task": "chat"}}, "options.task: should be 'text-generation' or 'embedding'"),
    ],
)
def test_a_mistake_in_the_manifest_is_named_without_its_secret(keys, problem):
    with pytest.raises(ConfigError) as raised:
        parse_manifest({"runtime": "openai", "source": "http://host/v1"} | keys, "model.yaml")

    assert problem in str(raised.value)
    assert "sesame" not in str(raised.value)


def test_a_missing_key_fails_the_load(upstream):
    with pytest.raises(ConfigError, match="api_key_env names has no key"):
        load(upstream, api_key_env="NO_SUCH_VARIABLE")
