"""The `openai` clients, sync and async, against the text runtimes on tiny checkpoints."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
import transformers

from tests.harness import ROOT, eventually
from tests.openai_api.clients import KINDS, connect, said
from tests.openai_api.reciter import END, FIRST_WORD, save_reciter
from tests.runtimes.tiny_checkpoints import save_encoder, save_seq2seq, sentence

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
ASK = {"model": "chat", "messages": said(QUESTION)}
PROMPT = "The capital of France is"
QUESTION_TOKENS = 14
ENDLESS = {"logit_bias": {str(END): -100}}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Lyon"]


class Fact(pydantic.BaseModel):
    capital: Capital | None


@pytest.fixture(scope="module")
def api(shared_stack):
    text = {"group": "text"}
    save_reciter(shared_stack.add_model("chat", runtime="text-generation", source=".", **text))
    shared_stack.add_model("smol", runtime="text-generation", source=SMOL, preload=False, **text)
    writer = shared_stack.add_model("writer", runtime="seq2seq", source=".", **text)
    save_seq2seq(writer, "t5", num_beams=4)
    embedder = shared_stack.add_model("embedder", runtime="embedding", source=".", **text)
    save_encoder(embedder, transformers.AutoModel)
    serve = shared_stack.serve(OMP_NUM_THREADS="1")
    serve.api.await_ready("chat", "writer", "embedder", timeout_s=240)
    yield serve.api
    assert "Traceback" not in serve.log()


@pytest.fixture(scope="module", params=KINDS)
def client(request, api):
    with connect(request.param, api) as client:
        yield client


@pytest.fixture(scope="module", params=KINDS)
def lax_client(request, api):
    """The client's own types have no room for base64, or for a completion that is unfinished."""
    with connect(request.param, api, _strict_response_validation=False) as client:
        yield client


@pytest.fixture(scope="module")
def sync_client(api):
    with connect("sync", api) as client:
        yield client


def test_models_are_listed_and_found_by_name_or_hub_id(client, api):
    assert [model.id for model in client.models.list()] == ["chat", "embedder", "smol", "writer"]
    assert client.models.retrieve("writer").id == "writer"
    assert client.models.retrieve(SMOL).id == "smol"
    with pytest.raises(openai.BadRequestError, match="smol has the text-generation runtime"):
        client.embeddings.create(model=SMOL, input="Hello")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("HuggingFaceTB/another")
    assert api.get("/v1/models/chat/predict").status_code == 405


def test_the_readmes_example_prints_an_answer(api, capsys, monkeypatch):
    code = re.search(r"```python\n(from openai .*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert code.count("http://127.0.0.1:8000") == 1
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    code = code.replace("http://127.0.0.1:8000", api.url).replace("SmolLM2-135M-Instruct", "chat")

    exec(code, {})

    assert capsys.readouterr().out == f"{ANSWER}\n"


def test_a_chat_is_answered_by_an_ordinary_job(client, api):
    answer = client.chat.completions.create(**ASK)

    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == (ANSWER, "stop", "chat")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (QUESTION_TOKENS, 8)
    assert answer.id == f"chatcmpl-{answer._request_id}"
    assert api.job(answer._request_id)["output"]["text"] == ANSWER


def test_a_chat_streams_its_role_its_pieces_its_reason_and_its_usage(client):
    stream = client.chat.completions.create(
        **ASK, stream=True, stream_options={"include_usage": True}
    )

    first, *pieces, last, usage = chunks = list(stream)
    assert first.choices[0].delta.role == "assistant"
    assert "".join(it.choices[0].delta.content for it in pieces) == ANSWER
    assert len(pieces) > 1
    assert last.choices[0].finish_reason == "stop"
    assert (usage.choices, usage.usage.completion_tokens) == ([], 8)
    assert len({chunk.id for chunk in chunks}) == 1


def test_limits_and_stop_strings_end_an_answer(sync_client):
    def ask(**fields):
        (choice,) = sync_client.chat.completions.create(**ASK, **fields).choices
        return choice.message.content, choice.finish_reason

    assert ask(max_completion_tokens=2, max_tokens=5) == ("The capital", "length")
    assert ask(stop=["of Fr"]) == ("The capital ", "stop")


def test_seeded_choices_differ_and_are_the_same_when_streamed(sync_client):
    fields = ASK | {"n": 3, "seed": -7, "temperature": 2, "max_tokens": 4}

    whole = sync_client.chat.completions.create(**fields)
    with sync_client.chat.completions.stream(**fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]

    texts = [choice.message.content for choice in whole.choices]
    streamed = ["", "", ""]
    for (choice,) in (chunk.choices for chunk in chunks):
        streamed[choice.index] += choice.delta.content or ""
    assert streamed == texts
    assert len(set(texts)) > 1
    assert whole.usage.prompt_tokens == QUESTION_TOKENS


def test_logprobs_cover_the_text_and_no_end_token(sync_client):
    answer = sync_client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)

    entries = answer.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == ANSWER
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 7
    assert all(it.logprob == it.top_logprobs[0].logprob < 0 for it in entries)


def test_an_answer_obeys_its_schema(sync_client):
    chat = sync_client.chat.completions.parse(**ASK, response_format=Fact, max_tokens=60)
    response = sync_client.responses.parse(model="chat", input=QUESTION, text_format=Capital)

    assert isinstance(chat.choices[0].message.parsed, Fact)
    assert isinstance(response.output_parsed, Capital)


def test_a_forced_call_is_made_and_its_result_is_taken_back(sync_client):
    tools = [openai.pydantic_function_tool(Capital)]
    with sync_client.chat.completions.stream(**ASK, tools=tools, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    call = choice.message.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "content": "2 million people"}

    after = sync_client.chat.completions.create(
        model="chat", messages=[*said(QUESTION), choice.message, result], max_tokens=2
    )

    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Capital")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Lyon")
    assert after.usage.completion_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_what_only_the_model_can_refuse_is_a_400_that_names_the_field(sync_client, stream):
    def refusal(create, **fields):
        with pytest.raises(openai.BadRequestError) as refused:
            create(stream=stream, **fields)
        assert not re.search("max_new_tokens|json_schema|-1 for", refused.value.message)
        return refused.value.param, refused.value.code

    chat, complete = sync_client.chat.completions.create, sync_client.completions.create
    long, too_long = "storm " * 9000, "context_length_exceeded"
    bad_format = {"format": {"type": "json_schema", "name": "x", "schema": {"type": "nothing"}}}

    assert refusal(chat, model="chat", messages=said(long)) == ("messages", too_long)
    assert refusal(complete, model="chat", prompt=long) == ("prompt", too_long)
    assert refusal(complete, model="writer", prompt=sentence(600)) == ("prompt", too_long)
    assert refusal(sync_client.responses.create, model="chat", input=long) == ("input", too_long)
    assert refusal(chat, **ASK, max_tokens=10**6) == ("max_tokens", "invalid_input")
    assert refusal(chat, **ASK, tools=[openai.pydantic_function_tool(Capital)])[0] == "tools"
    assert (
        refusal(chat, **ASK, response_format={"type": "json_object"}, stop=".")[0]
        == "response_format"
    )
    assert refusal(chat, model="writer", messages=said("w5"))[0] == "messages"
    assert refusal(chat, **ASK, logit_bias={"99999": 1}) == ("logit_bias", "invalid_input")
    assert refusal(sync_client.responses.create, model="chat", input="Hi", text=bad_format) == (
        "text.format",
        "invalid_input",
    )


def test_a_reader_that_leaves_cancels_its_jobs(client, api):
    with client.chat.completions.create(**ASK, **ENDLESS, stream=True, n=2) as stream:
        job_id = next(iter(stream)).id.removeprefix("chatcmpl-")

    assert api.ended(job_id)["status"] == "canceled"
    eventually(lambda: api.model("chat")["running"] == 0, timeout_s=10)


def test_a_stream_whose_job_is_canceled_ends_in_an_error(sync_client, api):
    chunks = iter(sync_client.chat.completions.create(**ASK, **ENDLESS, stream=True))

    api.post(f"/v1/jobs/{next(chunks).id.removeprefix('chatcmpl-')}/cancel")

    with pytest.raises(openai.APIError) as raised:
        list(chunks)
    assert raised.value.code == "canceled"


def test_completions_come_in_the_order_of_their_prompts_whole_or_streamed(lax_client):
    fields = {"model": "chat", "prompt": [PROMPT, "The"], "max_tokens": 2, "echo": True}

    whole = lax_client.completions.create(**fields)
    chunks = lax_client.completions.create(**fields, stream=True)

    texts = [choice.text for choice in whole.choices]
    streamed = ["", ""]
    for (choice,) in (chunk.choices for chunk in chunks):
        streamed[choice.index] += choice.text
    assert streamed == texts == [f"{PROMPT} Paris.", "The capital of"]


def test_token_ids_are_a_prompt_and_logprobs_have_offsets(sync_client):
    ids = list(range(FIRST_WORD, FIRST_WORD + 5))
    fields = {"model": "chat", "max_tokens": 2, "logprobs": 1}

    (of_ids,) = sync_client.completions.create(prompt=ids, **fields).choices
    (of_text,) = sync_client.completions.create(prompt=PROMPT, **fields).choices

    assert of_ids.logprobs.tokens == of_text.logprobs.tokens == [" Paris", "."]
    assert of_text.logprobs.text_offset == [24, 30]
    assert of_text.logprobs.top_logprobs[0] == {" Paris": of_text.logprobs.token_logprobs[0]}


def test_a_seq2seq_model_completes_with_its_own_beams_unless_told_otherwise(sync_client, api):
    prompts = [sentence(9, seed) for seed in range(6)]

    def native(**params):
        jobs = (
            api.predict("writer", it, params={"max_new_tokens": 16, **params}) for it in prompts
        )
        return [job.json()["output"]["text"] for job in jobs]

    def complete(**fields):
        answer = sync_client.completions.create(model="writer", prompt=prompts, **fields)
        return [choice.text for choice in answer.choices]

    beams, greedy = native(), native(num_beams=1)
    assert complete() == beams != greedy
    assert complete(temperature=0) == complete(stop="never") == greedy


def test_embeddings_equal_the_native_ones_in_either_encoding(lax_client, api):
    texts = [sentence(1 + index % 9, index) for index in range(300)]
    expected = api.predict("embedder", texts).json()["output"]

    packed = lax_client.embeddings.create(model="embedder", input=texts)
    (one,) = lax_client.embeddings.create(
        model="embedder", input=texts[7], encoding_format="float"
    ).data

    assert [it.index for it in packed.data] == list(range(300))
    assert [it.embedding for it in packed.data] == [pytest.approx(it, abs=1e-4) for it in expected]
    assert one.embedding == pytest.approx(expected[7], abs=1e-4)
    assert packed.usage.prompt_tokens == sum(len(text.split()) + 1 for text in texts)


def test_dimensions_shorten_an_embedding_up_to_the_models_own(lax_client):
    def embed(dimensions):
        return lax_client.embeddings.create(model="embedder", input="w5", dimensions=dimensions)

    assert len(embed(8).data[0].embedding) == 8
    with pytest.raises(openai.BadRequestError, match="from 1 to 32") as refused:
        embed(33)
    assert refused.value.param == "dimensions"


def test_a_response_is_answered_stored_and_deleted(client):
    response = client.responses.create(model="chat", input=QUESTION, metadata={"order": "7"})

    assert (response.output_text, response.status) == (ANSWER, "completed")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (QUESTION_TOKENS, 8)
    assert client.responses.retrieve(response.id).to_dict() == response.to_dict()
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def test_a_response_streams(client):
    with client.responses.stream(model="chat", input=QUESTION) as stream:
        events = list(stream)
        response = stream.get_final_response()

    assert "".join(it.delta for it in events if it.type.endswith(".delta")) == ANSWER
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert response.output_text == ANSWER


def test_a_background_stream_resumes_with_the_same_events_even_without_its_log(
    client, shared_stack
):
    fields = {"model": "chat", "input": QUESTION, "max_output_tokens": 7}
    with client.responses.create(**fields, background=True, stream=True) as stream:
        before = [event for event, _ in zip(stream, range(7), strict=False)]
    response_id = before[0].response.id

    rest = list(client.responses.retrieve(response_id, stream=True, starting_after=6))
    assert shared_stack.redis.delete(f"celeriac:events:{response_id.removeprefix('resp_')}")
    again = list(client.responses.retrieve(response_id, stream=True))
    with client.responses.stream(response_id=response_id, starting_after=6) as stream:
        by_the_helper = [event.sequence_number for event in stream]

    assert before + rest == again
    assert by_the_helper == list(range(7, len(again)))
    response = again[-1].response
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert "".join(it.delta for it in again if it.type.endswith(".delta")) == response.output_text
