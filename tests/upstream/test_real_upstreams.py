"""The openai runtime in front of llama.cpp's server, and of a second Celeriac."""

import json
import threading
from contextlib import closing

import pytest
from transformers import AutoModel, AutoTokenizer

from celeriac import Client
from tests.harness import Stack, eventually
from tests.openai_api.clients import connect, said
from tests.runtimes.tiny_checkpoints import save_decoder, save_encoder, sentence
from tests.upstream import llama
from tests.upstream.scripted import scripted_upstream, stream, text

HELLO = {"messages": said("hello")}
GREEDY = {"do_sample": False, "max_new_tokens": 12}
ENDLESS = {"max_new_tokens": llama.CONTEXT - 100, "do_sample": False}

needs_llama = pytest.mark.skipif(not llama.PROGRAM, reason="No llama-server: make llama-server")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("second")) as stack:
        keys = {"source": ".", "group": "both"}
        folder = save_decoder(stack.add_model("tiny", runtime="text-generation", **keys), "llama")
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        tokenizer.save_pretrained(folder)
        save_encoder(stack.add_model("vectors", runtime="embedding", **keys), AutoModel)
        yield stack.serve(OMP_NUM_THREADS="1")


@pytest.fixture(scope="module")
def servers(shared_stack):
    """llama-server for generation, and for embeddings."""
    if not llama.PROGRAM:
        return {}
    model = llama.save_gguf(shared_stack.folder / "tiny.gguf")
    slots = ["--parallel", 3, "--ctx-size", 3 * llama.CONTEXT]
    pooling = ["--embeddings", "--pooling", "mean", "--ctx-size", 512]
    return {
        "text-generation": llama.start_llama(shared_stack, model, *slots),
        "embedding": llama.start_llama(shared_stack, model, *pooling),
    }


@pytest.fixture(scope="module")
def scripted():
    with scripted_upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def api(shared_stack, second, servers, scripted):
    def add(name, url, **options):
        keys = {"source": url, "options": options, "batch": {"max_size": 2}, "group": "all"}
        shared_stack.add_model(name, runtime="openai", **keys)

    add("scripted", scripted.url, model="any")
    add("tiny", f"{second.api.url}/v1", model="tiny")
    add("vectors", f"{second.api.url}/v1/", model="vectors", task="embedding")
    for name, (task, server) in zip(("llama", "llama-vectors"), servers.items(), strict=False):
        add(name, f"{server.url}/v1", task=task, api_key_env="LLAMA_KEY")
    return shared_stack.serve(LLAMA_KEY=llama.KEY).api


def events(api, job_id):
    with api.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        for line in response.iter_lines():
            field, _, value = line.partition(": ")
            if field == "event":
                name = value
            elif field == "data" and name != "queued":
                yield name, json.loads(value)


def output_and_usage(response):
    assert response.status_code == 200, response.text
    return response.json()["output"], response.json()["usage"]


@pytest.mark.parametrize(
    "input", [sentence(5), {"token_ids": [0, 7, 9]}, {"messages": said(sentence(5))}]
)
@pytest.mark.parametrize(
    "params", [{}, {"stop": "w1"}, {"do_sample": True, "temperature": 0.7, "seed": 3}]
)
def test_a_second_celeriac_gives_what_its_own_model_does(api, second, input, params):
    there, here = (it.predict("tiny", input, params=GREEDY | params) for it in (second.api, api))

    assert output_and_usage(here) == output_and_usage(there)


def test_logprobs_and_embeddings_come_through_a_second_celeriac(api, second):
    params = GREEDY | {"logprobs": 2, "logit_bias": {"2": -100}}
    for input in (sentence(5), {"messages": said(sentence(5))}):
        there, here = (
            [
                (it["token"], it["logprob"], [top["token"] for top in it["top"]])
                for it in each.predict("tiny", input, params=params).json()["output"]["logprobs"]
            ]
            for each in (second.api, api)
        )
        assert len(here) == 12
        assert here == [(token, pytest.approx(it, abs=1e-4), top) for token, it, top in there]
    for input in (sentence(3), [sentence(3), {"text": sentence(9)}]):
        there, here = (output_and_usage(it.predict("vectors", input)) for it in (second.api, api))
        assert here == there


def test_the_other_routes_know_what_kind_of_model_it_is(api, second):
    expected = second.api.predict("tiny", {"messages": said("w5")}, params=GREEDY).json()["output"]
    asked = {"model": "tiny", "temperature": 0, "max_tokens": 12}

    with connect("sync", api) as client:
        chunks = client.chat.completions.create(messages=said("w5"), stream=True, **asked)
        assert "".join(it.choices[0].delta.content or "" for it in chunks) == expected["text"]
    too_long = api.post("/v1/chat/completions", json={"messages": said(sentence(200))} | asked)
    wrong_kind = api.post("/v1/embeddings", json={"model": "tiny", "input": "w5"})

    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    assert wrong_kind.json()["error"]["param"] == "model"
    assert api.get("/v2/models/vectors").json()["outputs"][0]["name"] == "embedding"


def test_torchserve_reads_a_list_from_curl_as_the_upstreams_own_runtime_would(api, second):
    here, there = (
        it.post("/predictions/vectors", content='["w5", "w6"]') for it in (api, second.api)
    )

    assert len(here.json()) == len(there.json()) == 2


@pytest.mark.parametrize(("again", "restarts"), [("one two", 0), ("uno two", 1)])
def test_a_broken_stream_restarts_only_if_its_text_changes(api, scripted, again, restarts):
    scripted.replies.put(stream(text("one"), seen := threading.Event()))
    scripted.replies.put(stream(text(again[:2]), text(again[2:], "stop")))
    names, shown = [], ""

    for name, data in events(api, api.queue("scripted", "count")):
        seen.set()
        names.append(name)
        shown = "" if name == "restart" else shown + data.get("text", "")

    assert (shown, data["output"]["text"], names.count("restart")) == (again, again, restarts)


@needs_llama
def test_llama_server_streams_what_it_answers_directly(api, servers):
    asked = {"messages": said("hello"), "temperature": 0, "max_tokens": 200}
    direct = servers["text-generation"].api.post("/v1/chat/completions", json=asked).json()
    params = GREEDY | {"max_new_tokens": 200}

    job = api.predict("llama", HELLO, params=params).json()
    with Client(api.url) as client:
        pieces = list(client.stream("llama", HELLO, params))

    assert job["output"] == {
        "text": direct["choices"][0]["message"]["content"],
        "tokens": 200,
        "finish_reason": "length",
    }
    assert job["usage"] == {"input_tokens": direct["usage"]["prompt_tokens"], "output_tokens": 200}
    assert "".join(pieces) == job["output"]["text"]


@needs_llama
def test_llama_server_obeys_the_params(api):
    def output(input="hello", **params):
        return output_and_usage(api.predict("llama", input, params=GREEDY | params))[0]

    plain, sampling = output(logprobs=2), {"do_sample": True, "temperature": 5, "seed": 1}
    several = output(**sampling, num_return_sequences=2)
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    constrained = output(
        HELLO, json_schema=schema | {"additionalProperties": False}, max_new_tokens=99
    )

    assert "".join(it["token"] for it in plain["logprobs"]) == plain["text"]
    assert {len(it["top"]) for it in plain["logprobs"]} == {2}
    assert output(stop=plain["text"][5])["text"] == plain["text"].partition(plain["text"][5])[0]
    assert output(**sampling, top_k=1)["text"] == plain["text"] != several["text"]
    assert output(repetition_penalty=50)["text"] != plain["text"]
    assert several["texts"] == [output(**sampling | {"seed": seed})["text"] for seed in (1, 2)]
    assert json.loads(constrained["text"]) == {"a": 1}
    too_long = api.predict("llama", "x" * llama.CONTEXT).json()
    assert (too_long["code"], too_long["detail"][:21]) == ("invalid_input", "The input is too long")


@needs_llama
def test_llama_server_embeds(api, servers):
    texts = ["one", "another"]
    direct = servers["embedding"].api.post("/v1/embeddings", json={"input": texts}).json()

    vectors, usage = output_and_usage(api.predict("llama-vectors", texts))

    assert vectors == [pytest.approx(it["embedding"], abs=1e-3) for it in direct["data"]]
    assert usage["input_tokens"] == direct["usage"]["prompt_tokens"]


@needs_llama
def test_llama_server_has_max_size_jobs_and_drops_those_that_are_canceled(api, servers):
    def tasks():
        slots = servers["text-generation"].api.get("/slots").json()
        return {slot["id_task"] for slot in slots if slot["is_processing"]}

    first, second, third = (api.queue("llama", "hello", params=ENDLESS) for _ in range(3))
    before = eventually(lambda: len(running := tasks()) == 2 and running)
    assert api.job(third)["status"] == "queued"

    api.post(f"/v1/jobs/{first}/cancel")
    eventually(lambda: len(running := tasks()) == 2 and len(running & before) == 1)
    assert api.job(second)["status"] == api.job(third)["status"] == "running"
    for job_id in (second, third):
        api.post(f"/v1/jobs/{job_id}/cancel")
    assert eventually(lambda: not tasks())


@needs_llama
def test_jobs_wait_while_llama_server_is_away_and_a_stream_goes_on(api, servers, shared_stack):
    server, log = servers["text-generation"], shared_stack.processes[-1].log
    streamed = api.queue("llama", "hello", params=ENDLESS)
    with closing(events(api, streamed)) as stream:
        assert next(stream)[0] == "text"

        server.kill_tree()
        eventually(lambda: "The upstream is unavailable" in log())
        waiting = [api.queue("llama", "hello", params=GREEDY) for _ in range(3)]
        events_before = shared_stack.redis.lrange(f"celeriac:events:{streamed}", 0, -1)
        length_before = sum(len(json.loads(it).get("text", "")) for it in events_before)
        assert [api.job(job_id)["status"] for job_id in waiting] == ["queued"] * 3
        server.start()

        length = 0
        while length <= length_before:
            name, data = next(stream)
            assert name == "text"
            length += len(data["text"])
    api.post(f"/v1/jobs/{streamed}/cancel")
    assert [api.ended(job_id)["status"] for job_id in waiting] == ["succeeded"] * 3
