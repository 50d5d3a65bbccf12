"""Answers that are held to a JSON schema, and calls of tools."""

import json

import jsonschema_rs
import pytest

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Request
from tests.runtimes.generation import codec_of, drain, load, outputs, rebuilt, run
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import SCHEMA, TEMPLATE, save_generator, save_speller

TOOLS = [
    {"type": "function", "function": {"name": "travel", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "travel.home"}},
]
ASKING = {"messages": [{"role": "user", "content": "Where to?"}]}
WITH_TOOLS = ASKING | {"tools": TOOLS}
CALL = '<tool_call>\n{"name": "travel", "arguments": {"days": %d}}\n</tool_call>'


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return load(save_speller(tmp_path_factory.mktemp("qwen"), "qwen3"))


def sampled(seed, **params):
    return {"do_sample": True, "seed": seed, "temperature": 2, "max_new_tokens": 200, **params}


def pieces_and_result(engine, request):
    (*results,), pieces = engine.join([request]), []
    while len(engine):
        results += engine.step()
        pieces += engine.pieces()
    return pieces, results[0]


def writing(engine, text, **params):
    """What comes of it if the model writes this. With logprobs, tokens are replayed one by one."""
    tokens = codec_of(engine)._tokenizer.encode(text, add_special_tokens=False)
    params = {"logprobs": True, "max_new_tokens": len(tokens), **params}
    streamed = codec_of(engine).prose_stream(codec_of(engine).read(WITH_TOOLS, params, 1000))
    pieces = [streamed.extend([token]) or streamed.take() for token in tokens]
    _, result = pieces_and_result(engine, Request("0", WITH_TOOLS, params, tokens=tokens))
    return "".join(pieces), result


def test_every_answer_obeys_its_schema_and_its_neighbours_are_left_alone(engine):
    hostile = {"min_new_tokens": 200, "no_repeat_ngram_size": 1, "top_p": 0.5, "top_k": 0}
    held = [{"max_new_tokens": 200}, sampled(0, **hostile), sampled(1, num_return_sequences=3)]
    held += map(sampled, range(2, 10))
    free = (ASKING, sampled(0, max_new_tokens=30))

    *answers, beside = outputs(
        engine, [*((ASKING, it | {"json_schema": SCHEMA}) for it in held), free]
    )

    texts = [text for answer in answers for text in answer.get("texts", [answer["text"]])]
    for text in texts:
        jsonschema_rs.validate(SCHEMA, json.loads(text))
    assert len(set(texts)) > 10
    assert {answer["finish_reason"] for answer in answers} == {"stop"}
    assert [beside] == outputs(engine, [free])


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_job_that_continues_from_its_tokens_still_obeys_its_schema(engine, logprobs):
    params = sampled(3, json_schema=SCHEMA, logprobs=logprobs)
    pieces, whole = pieces_and_result(engine, Request("0", ASKING, params))

    for count in range(1, len(pieces), 9):
        tokens = [token for piece in pieces[:count] for token in piece.tokens]
        later, answer = pieces_and_result(engine, Request("0", ASKING, params, tokens=tokens))

        assert "".join(it.text for it in pieces[:count] + later) == whole.output["text"]
        assert answer.output["text"] == whole.output["text"]


def test_a_model_that_runs_through_generate_obeys_schemas_too(tmp_path):
    generator = load(save_speller(tmp_path, "bloom"))
    params = sampled(None, json_schema=SCHEMA, num_return_sequences=2)

    for answer in generator.predict(["Go", "Go a long way"], params):
        for text in answer.output["texts"]:
            jsonschema_rs.validate(SCHEMA, json.loads(text))


def test_a_forced_call_parses_and_shows_no_text(engine):
    named = sampled(0, tool_choice={"name": "travel"})
    jobs = [(WITH_TOOLS, sampled(seed, tool_choice="required")) for seed in range(12)]

    calls = [call for output in outputs(engine, jobs) for call in output["tool_calls"]]
    pieces, answer = pieces_and_result(engine, Request("0", WITH_TOOLS, named))
    (cut,) = outputs(engine, [(WITH_TOOLS, named | {"max_new_tokens": 9})])

    assert {call["name"] for call in calls} == {"travel", "travel.home"}
    for call in calls + answer.output["tool_calls"]:
        schema = SCHEMA if call["name"] == "travel" else {"const": {}}
        jsonschema_rs.validate(schema, call["arguments"])
    assert (answer.output["text"], answer.output["finish_reason"]) == ("", "tool_calls")
    assert "".join(piece.text for piece in pieces) == ""
    assert cut == {"text": "", "tokens": 9, "finish_reason": "length"}


def test_the_models_own_calls_are_parted_from_its_prose(engine):
    text = f"<think>Hm.</think>Off we go <t.\n{CALL % 1}\n{CALL % 2}<|im_end|>"

    streamed, answer = writing(engine, text)
    _, single = writing(engine, text, parallel_tool_calls=False)

    assert streamed == answer.output["text"] == "Off we go <t."
    assert answer.output["tool_calls"] == [
        {"name": "travel", "arguments": {"days": days}} for days in (1, 2)
    ]
    assert (answer.output["reasoning"], answer.output["finish_reason"]) == ("Hm.", "tool_calls")
    assert single.output["tool_calls"] == answer.output["tool_calls"][:1]


def test_an_answer_with_tools_on_offer_may_be_plain_stopped_cut_or_broken(engine):
    plain = writing(engine, "No need.<|im_end|>")
    stopped = writing(engine, "No need. END", stop=". END")
    cut = writing(engine, "Wait." + (CALL % 1)[:30])
    _, broken = writing(engine, "<tool_call>{oops</tool_call><|im_end|>")

    assert [
        (shown, it.output["text"], it.output["finish_reason"])
        for shown, it in (plain, stopped, cut)
    ] == [
        ("No need.", "No need.", "stop"),
        ("No need", "No need", "stop"),
        ("Wait.", "Wait.", "length"),
    ]
    assert "tool_calls" not in plain[1].output | cut[1].output
    assert "tool call can't be parsed" in str(broken.error)


def test_pieces_join_to_the_text_with_tools_on_offer(engine):
    for seed in range(4):
        request = Request("0", WITH_TOOLS, sampled(seed, max_new_tokens=40))
        pieces, answer = pieces_and_result(engine, request)

        assert len([piece for piece in pieces if piece.text]) > 5
        assert "".join(piece.text for piece in pieces) == answer.output["text"]


def test_tools_are_in_the_prompt_unless_none_may_be_called(engine):
    brief = {"max_new_tokens": 1}
    jobs = [(ASKING, brief), (WITH_TOOLS, brief | {"tool_choice": "none"}), (WITH_TOOLS, brief)]

    bare, unwanted, offered = (it.usage.input_tokens for it in run(engine, jobs))

    assert bare == unwanted == offered - len("travel travel.home ")


@pytest.mark.parametrize(
    ("template", "cause", "warnings"),
    [
        (TEMPLATE, "no response template", ()),
        (TEMPLATE.partition("{% endfor %}")[2], 'leaves "tools" out', ("tools_not_in_prompt",)),
    ],
)
def test_a_model_that_cannot_choose_tools_can_still_be_made_to_call_one(
    tmp_path, template, cause, warnings
):
    llama = load(save_speller(tmp_path, "llama", template))

    chosen, forced = run(llama, [(WITH_TOOLS, {}), (WITH_TOOLS, {"tool_choice": "required"})])

    assert cause in str(chosen.error)
    assert (forced.output["finish_reason"], forced.warnings) == ("tool_calls", warnings)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("input", "params", "cause"),
    [
        (ASKING, {"json_schema": "{}"}, "as an object"),
        (ASKING, {"json_schema": {"description": "x" * 70_000}}, "64 KiB"),
        (ASKING, {"json_schema": {"type": "wish"}}, "wish"),
        (ASKING, {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (ASKING, {"json_schema": {"$ref": "#/$defs/Missing"}}, "Missing"),
        (ASKING, {"json_schema": {"$ref": "other.json"}}, "can't be enforced"),
        (ASKING, {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        (ASKING, {"json_schema": nested(300)}, "can't be enforced"),
        (ASKING, {"json_schema": {}, "num_beams": 2}, "num_beams"),
        (ASKING, {"json_schema": {}, "stop": "}"}, "stop"),
        (ASKING, {"tool_choice": "required"}, 'needs "tools"'),
        (WITH_TOOLS, {"json_schema": {}}, "no tool could be called"),
        (WITH_TOOLS, {"tool_choice": "always"}, "tool_choice"),
        (WITH_TOOLS, {"tool_choice": {"name": "fly"}}, "fly"),
        (WITH_TOOLS, sampled(0, num_return_sequences=2), "num_return_sequences"),
        (ASKING | {"tools": TOOLS * 2}, {}, "same name"),
        (ASKING | {"tools": "travel"}, {}, "must be a list"),
        (ASKING | {"tools": [TOOLS[0], {"name": "fly"}]}, {}, "tools[1]"),
        (ASKING | {"tools": [{"type": "function", "function": {"name": 'a"'}}]}, {}, "The name"),
        ({"text": "Go", "tools": TOOLS}, {"tool_choice": "required"}, "beside the messages"),
        ({"token_ids": [1, 272]}, {}, "0 to 271"),
        ({"token_ids": []}, {}, "token_ids"),
        ({"token_ids": [1] * 512}, {}, "The input is too long"),
        ("x" * 600, {"truncate": False}, "The input is too long"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(engine, input, params, cause):
    (refused,) = run(engine, [(input, params)])

    assert isinstance(refused.error, InvalidInput)
    assert cause in str(refused.error)


def test_a_tokenizer_that_cannot_spell_json_is_refused(tmp_path):
    words = load(save_generator(tmp_path, "gpt2"))

    (refused,) = run(words, [("w5", {"json_schema": SCHEMA})])

    assert isinstance(refused.error, InvalidInput)
    assert "schema" in str(refused.error)


def test_token_ids_are_read_as_they_are(engine):
    ids = codec_of(engine)._tokenizer.encode("Go on")

    as_text, as_ids = outputs(engine, [(it, sampled(1)) for it in ("Go on", {"token_ids": ids})])

    assert as_text == as_ids


@pytest.mark.parametrize(("slots", "expected"), [(1000, 12), (505, 5)])
def test_an_answer_may_fill_the_rest_of_the_context_or_of_the_cache(engine, slots, expected):
    small = rebuilt(engine, slots)
    params = {"max_new_tokens": -1, "min_new_tokens": 100}

    assert small.join([Request("0", "x" * 500, params)]) == []
    answer = drain(small)["0"]

    assert (answer.usage, answer.warnings) == ((500, expected), ("chat_template_not_applied",))
