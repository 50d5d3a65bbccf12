"""Bodies into jobs, and jobs into events, with no server."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended, JobError, Record
from celeriac._json_limits import MAX_JSON_CONTAINERS
from celeriac._manifest import Manifest
from celeriac._openai import BadField, envelope, find_model, read_call, status_of
from celeriac._openai.response_events import ResponseEvents
from celeriac._repository import ModelEntry
from celeriac.errors import QueueFull, TooLarge, UnknownModel
from celeriac_api.openai.errors import error_response
from tests.openai_api.clients import said

CHAT, COMPLETE, EMBED, RESPOND = (
    f"/v1/{it}" for it in ("chat/completions", "completions", "embeddings", "responses")
)
LEAST = {
    CHAT: {"messages": said("Hi")},
    COMPLETE: {"prompt": "Hi"},
    EMBED: {"input": "Hi"},
    RESPOND: {"input": "Hi"},
}
SPEC = ModelSpec("m", "python", max_jobs=10, max_bytes=2**20)
TOOL = {"type": "function", "function": {"name": "f"}}
RECORD = Record("id", "m", level=2, size=1)


def submissions(endpoint, spec=SPEC, **fields):
    return read_call(endpoint, {"model": "m"} | LEAST[endpoint] | fields).submissions(spec)


def assistant_calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("endpoint", "fields", "param"),
    [
        (CHAT, {"model": None}, "model"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "function", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "tool", "content": "1"}]}, "messages[0].tool_call_id"),
        (CHAT, {"messages": said([{"type": "image_url"}])}, "messages[0].content[0].type"),
        (CHAT, {"messages": said([{"type": "text"}])}, "messages[0].content[0].text"),
        (
            CHAT,
            {"messages": [assistant_calling("[")]},
            "messages[0].tool_calls[0].function.arguments",
        ),
        (
            CHAT,
            {"messages": [assistant_calling('{"a":' * 200 + "1" + "}" * 200)]},
            "messages[0].tool_calls[0].function.arguments",
        ),
        (CHAT, {"temperature": 2.5}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"stop": ["a", ""]}, "stop[1]"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools[1]"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        (CHAT, {"response_format": {"type": "grammar"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"stream": True}, "stream"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": ["a", 1]}, "prompt[1]"),
        (COMPLETE, {"prompt": [1, "a"]}, "prompt[1]"),
        (COMPLETE, {"prompt": ["a"] * 513, "n": 2}, "prompt"),
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"echo": True, "logprobs": 0}, "echo"),
        (COMPLETE, {"echo": True, "prompt": [1]}, "echo"),
        (EMBED, {"input": ""}, "input"),
        (EMBED, {"input": ["a", ""]}, "input[1]"),
        (EMBED, {"input": ["a"] * 2049}, "input"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format"),
        (RESPOND, {"input": None}, "input"),
        (RESPOND, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPOND, {"input": said([{"type": "input_image"}])}, "input[0].content[0].type"),
        (RESPOND, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPOND, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPOND, {"truncation": "auto"}, "truncation"),
        (RESPOND, {"conversation": "conv_1"}, "conversation"),
        (RESPOND, {"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_a_mistake_is_a_400_that_names_its_field(endpoint, fields, param):
    with pytest.raises(BadField) as refused:
        submissions(endpoint, **fields)

    assert (status_of(refused.value), envelope(refused.value)["error"]["param"]) == (400, param)
    assert param.partition("[")[0].partition(".")[0] in str(refused.value)


def test_a_tool_calls_arguments_may_have_no_more_arrays_than_a_body():
    arguments = '{"a": [' + "[]," * MAX_JSON_CONTAINERS + "[]]}"

    with pytest.raises(TooLarge):
        submissions(CHAT, messages=[assistant_calling(arguments)])


@pytest.mark.parametrize("input", [[1, 2], [[1, 2], [3]]])
def test_token_ids_to_embed_are_refused_with_langchains_remedy(input):
    with pytest.raises(BadField, match="check_embedding_ctx_length=False"):
        submissions(EMBED, input=input)


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(BadField, match="needs text-generation or seq2seq"):
        submissions(CHAT, msgspec.structs.replace(SPEC, runtime="embedding"))


def test_choices_cant_multiply_a_large_request_without_bound():
    with pytest.raises(TooLarge):
        submissions(CHAT, messages=said("a" * 2**20), n=100)


def test_nulls_unknown_fields_and_values_that_ask_for_nothing_change_no_job():
    idle = {"stop": None, "user": "u", "store": True, "modalities": ["text"], "tools": []}

    assert submissions(CHAT, **idle, frequency_penalty=0) == submissions(CHAT)


def test_a_conversation_reaches_the_model_in_the_form_of_chat_templates():
    parts = [{"type": "text", "text": it} for it in "ab"]
    messages = [
        {"role": "developer", "content": parts, "name": None},
        assistant_calling('{"x": null}'),
        {"role": "tool", "content": "1", "tool_call_id": "c"},
    ]

    (job,) = submissions(CHAT, messages=messages, tools=[TOOL], tool_choice=TOOL)

    assert json.loads(bytes(job.input))["messages"] == [
        {"role": "system", "content": "a\nb"},
        assistant_calling({"x": None}) | {"content": ""},
        messages[2],
    ]
    assert job.params["tool_choice"] == {"name": "f"}


def test_an_answer_may_fill_the_context_unless_the_manifest_has_a_limit():
    limited = msgspec.structs.replace(SPEC, step_limit=50)

    assert submissions(CHAT)[0].params["max_new_tokens"] == -1
    assert submissions(CHAT, limited)[0].params["max_new_tokens"] == 50
    assert submissions(CHAT, limited, max_tokens=70)[0].params["max_new_tokens"] == 70


def test_a_service_tier_is_a_priority():
    tiers = ("flex", "auto", "priority")

    assert [submissions(EMBED, service_tier=it)[0].priority for it in tiers] == [
        "low",
        None,
        "high",
    ]


def test_a_hub_id_names_the_one_model_that_is_that_checkpoint(tmp_path):
    (tmp_path / "local/weights").mkdir(parents=True)
    sources = {"a": "org/a@v2", "b": "org/b", "c": "org/b", "d": "local/weights", "e": "org/a"}
    specs = {}
    for name, source in sources.items():
        options = {"adapter": "org/lora"} if name == "e" else {}
        manifest = Manifest(runtime="seq2seq", source=source, options=options)
        specs[name] = ModelEntry(name, tmp_path, manifest).spec()

    assert find_model("org/a", specs).name == "a"
    with pytest.raises(BadField, match="Name one of b, c"):
        find_model("org/b", specs)
    with pytest.raises(UnknownModel):
        find_model("local/weights", specs)


def test_a_client_is_never_told_to_wait_for_longer_than_it_will():
    headers = error_response(QueueFull("Full.", 300, "max_jobs", None)).headers

    assert (headers["Retry-After"], headers["retry-after-ms"]) == ("120", "120000")


def events_of(pieces, job, after=-1):
    events = ResponseEvents(read_call(RESPOND, {"model": "m", "input": "Hi"}), RECORD, after)
    opening = events.opening()
    return [
        *opening,
        *(it for piece in pieces for it in events.on_text(piece)),
        *events.on_end(job),
    ]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["a", "b" * 9, " ", "\n" * 9, ".", "語", "🌱"]), min_size=1).map(
        "".join
    ),
    st.sets(st.integers(1, 60)),
    st.integers(-1, 20),
)
def test_a_responses_events_dont_depend_on_how_its_text_arrived(text, cuts, after):
    record = msgspec.structs.replace(RECORD, status="succeeded")
    job = Ended(record, msgspec.Raw(msgspec.json.encode({"text": text})))
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]

    whole = events_of([text], job)

    assert events_of(pieces, job, after) == whole[after + 1 :]
    assert "".join(event.get("delta", "") for event in whole) == text


def test_a_reader_that_had_some_text_of_a_failed_response_still_hears_of_the_failure():
    record = msgspec.structs.replace(RECORD, status="failed", error=JobError("model_error", "No."))

    (event,) = events_of([], Ended(record), after=40)

    assert (event["type"], event["sequence_number"]) == ("response.failed", 41)
