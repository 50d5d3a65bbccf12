"""Text runtimes, users' Python and pipelines, through every protocol."""

import base64
import json
import subprocess

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose

from celeriac._manifest import Manifest
from celeriac._repository import ModelEntry
from celeriac_cli.serving.banner import curl_arguments
from tests.harness import eventually
from tests.protocols.clients import infer, tensor, triton_client, triton_input
from tests.runtimes.tiny_checkpoints import save_encoder, save_seq2seq, sentence
from tests.speech.recordings import encoded, tones
from tests.speech.whispers import save_whisper

CODE = """
from celeriac import Model

class Echo(Model):
    def predict(self, inputs, params):
        return [{"got": repr(input), "params": params} if params else input for input in inputs]

async def twice(run, input):
    return [await run.call("echo", input)] * 2
"""
TEXTS = [sentence(5), sentence(9)]
SEARCH = {"query": sentence(3), "documents": [*TEXTS, sentence(2)]}
IMAGE = b"\x89PNG\r\n\x1a\n\0\xff"
CURL = "application/x-www-form-urlencoded"


@pytest.fixture(scope="module")
def api(shared_stack):
    for name, runtime, entry in [("echo", "python", "Echo"), ("twice", "pipeline", "twice")]:
        folder = shared_stack.add_model(name, runtime=runtime, source=f"model.py:{entry}")
        (folder / "model.py").write_text(CODE)
    shared_stack.add_puppet("puppet")
    text = {"source": ".", "group": "text"}
    save_seq2seq(shared_stack.add_model("writer", runtime="seq2seq", **text), "bart")
    embedder = shared_stack.add_model("embedder", runtime="embedding", **text)
    save_encoder(embedder, transformers.AutoModel)
    scorer = transformers.AutoModelForSequenceClassification
    save_encoder(shared_stack.add_model("ranker", runtime="rerank", **text), scorer, num_labels=1)
    save_encoder(shared_stack.add_model("judge", runtime="text-classification", **text), scorer)
    save_whisper(shared_stack.add_model("whisper", runtime="speech-to-text", **text))
    task = {"task": "token-classification"}
    tagger = shared_stack.add_model("tagger", runtime="transformers", options=task, **text)
    save_encoder(tagger, transformers.AutoModelForTokenClassification)
    api = shared_stack.serve(OMP_NUM_THREADS="1").api
    eventually(lambda: api.get("/v2/health/ready").status_code == 200, 180)
    return api


def native(api, model, input, **params):
    return api.predict(model, input, params=params).json()["output"]


def test_each_text_of_a_tensor_gets_what_it_would_get_alone(api):
    texts = triton_input("text", np.array(TEXTS, dtype=object))
    alone = [native(api, "writer", text, max_new_tokens=4) for text in TEXTS]

    with triton_client(api) as client:
        written = client.infer("writer", [texts], parameters={"max_new_tokens": 4})
        embedded = client.infer("embedder", [texts]).as_numpy("embedding")
        declared = client.get_model_metadata("writer")["outputs"]

    assert [text.decode() for text in written.as_numpy("text")] == [each["text"] for each in alone]
    assert written.as_numpy("tokens").tolist() == [each["tokens"] for each in alone]
    assert [each["name"] for each in declared] == list(alone[0])
    assert embedded.dtype == np.float32
    assert_allclose(embedded, [native(api, "embedder", text) for text in TEXTS], atol=1e-4)


def test_a_text_model_says_that_it_takes_no_numbers(api):
    response = api.post("/v2/models/writer/infer", json={"inputs": [tensor("x", [1])]})

    assert (response.status_code, "one BYTES input" in response.json()["error"]) == (400, True)


def test_a_text_model_answers_kserve_and_torchserve(api):
    params = {"max_new_tokens": 3}
    alone = [native(api, "writer", text, **params) for text in TEXTS]

    kserve = api.post("/v1/models/writer:predict", json={"instances": TEXTS, "parameters": params})

    assert kserve.json() == {"predictions": alone}
    for form in (
        {"content": TEXTS[0]},
        {"content": TEXTS[0], "headers": {"Content-Type": CURL}},
        {"files": {"file": TEXTS[0].encode("utf-8-sig")}},
        {"json": {"text": TEXTS[0]}},
    ):
        assert api.post("/predictions/writer", params=params, **form).json() == alone[0]


def test_a_reranker_answers_every_protocol(api):
    ranking = native(api, "ranker", SEARCH)
    query, documents = [SEARCH["query"]], SEARCH["documents"]
    inputs = tensor("query", query, "BYTES"), tensor("documents", documents, "BYTES")

    outputs = infer(api, "ranker", *inputs)
    unnamed = api.post("/v2/models/ranker/infer", json={"inputs": inputs[1:]})
    kserve = api.post("/v1/models/ranker:predict", json={"instances": [SEARCH]})

    assert outputs["index"]["data"] == [it["index"] for it in ranking]
    assert outputs["score"]["data"] == [it["score"] for it in ranking]
    assert (unnamed.status_code, "query" in unnamed.json()["error"]) == (400, True)
    assert kserve.json() == {"predictions": [ranking]}
    assert api.post("/predictions/ranker", files={"data": json.dumps(SEARCH)}).json() == ranking


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_a_rerank_route_is_an_ordinary_job(api, path):
    documents = [{"text": SEARCH["documents"][0]}, *SEARCH["documents"][1:]]
    body = SEARCH | {"model": "ranker", "documents": documents, "top_n": 2}

    answer = api.post(path, json=body).json()
    bare = api.post(path, json=body | {"return_documents": False}).json()

    job = api.job(answer["id"])
    assert job["output"] == native(api, "ranker", SEARCH, top_n=2)
    assert bare["results"] == [
        {"index": it["index"], "relevance_score": it["score"]} for it in job["output"]
    ]
    assert answer["results"] == [
        it | {"document": {"text": SEARCH["documents"][it["index"]]}} for it in bare["results"]
    ]
    assert answer["usage"]["total_tokens"] == job["usage"]["input_tokens"] == 3 * 5 + 16


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "missing"}, 404, "model"),
        ({"model": "embedder"}, 400, "model"),
        ({"documents": []}, 400, "documents"),
        ({"documents": [{"text": "w4", "title": "w5"}]}, 400, "documents[0]"),
        ({"max_tokens_per_doc": 5}, 400, "max_tokens_per_doc"),
    ],
)
def test_a_rerank_error_has_openais_form_even_under_v2(api, fields, status, param):
    response = api.post("/v2/rerank", json=SEARCH | {"model": "ranker"} | fields)

    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_a_classifier_takes_pairs_as_two_tensors_and_a_list_from_curl(api):
    pairs = [{"text": text, "text_pair": text_pair} for text, text_pair in (TEXTS, TEXTS[::-1])]
    verdicts = native(api, "judge", pairs)
    inputs = tensor("text_pair", TEXTS[::-1], "BYTES"), tensor("text", TEXTS, "BYTES")

    scores = infer(api, "judge", *inputs)["score"]["data"]

    assert_allclose(scores, [it["score"] for it in verdicts], atol=1e-5)
    assert api.post("/predictions/judge", content=json.dumps(pairs)).json() == verdicts


def test_a_short_job_passes_a_long_list(api):
    long = api.queue("judge", [sentence(120, seed) for seed in range(2048)])

    short = api.predict("judge", TEXTS[0]).json()

    assert short["batch_size"] == 2
    assert len((ended := api.ended(long))["output"]) == 2048
    assert short["finished_at"] < ended["finished_at"]


def test_a_recording_goes_through_every_protocol_as_bytes(api):
    recording = encoded(tones(1), "flac")
    as_text = base64.b64encode(recording).decode()
    transcript = native(api, "whisper", {"$bytes": as_text})

    with triton_client(api) as client:
        result = client.infer("whisper", [triton_input("audio", np.array([recording], object))])
        declared = client.get_model_metadata("whisper")["outputs"]
    kserve = api.post("/v1/models/whisper:predict", json={"instances": [{"b64": as_text}]})

    assert [each["name"] for each in declared] == list(transcript)
    assert list(map(json.loads, result.as_numpy("segments"))) == [transcript["segments"]]
    assert kserve.json() == {"predictions": [transcript]}
    for form in ({"content": recording}, {"files": {"data": recording}}):
        assert api.post("/predictions/whisper", **form).json() == transcript


def test_a_pipeline_of_transformers_gives_one_element_for_each_job(api):
    entities = native(api, "tagger", TEXTS[0])

    outputs = infer(api, "tagger", tensor("input", TEXTS[:1], "BYTES"))

    assert list(map(json.loads, outputs["output-0"]["data"])) == [entities]
    assert api.post("/predictions/tagger", content=TEXTS[0]).json() == entities


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("ranker", {"runtime": "rerank"}),
        ("whisper", {"runtime": "speech-to-text"}),
        ("tagger", {"runtime": "transformers", "options": {"task": "token-classification"}}),
    ],
)
def test_the_banners_request_works(api, tmp_path, name, manifest):
    (tmp_path / "talk.mp3").write_bytes(encoded(tones(1), "mp3"))
    arguments = curl_arguments(ModelEntry(name, None, Manifest(source=".", **manifest)))

    command = ["curl", "--noproxy", "*", f"{api.url}/v1/models/{name}/predict", *arguments]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    assert json.loads(printed)["status"] == "succeeded"


def test_python_gets_tensors_by_name_and_its_object_becomes_tensors(api):
    inputs = tensor("a", [[1, 2]], "INT8"), tensor("b", ["x"], "BYTES"), tensor("c", [True], "BOOL")

    assert list(infer(api, "echo", *inputs).values()) == [
        {"name": "a", "shape": [1, 2], "datatype": "INT64", "data": [1, 2]},
        {"name": "b", "shape": [1], "datatype": "BYTES", "data": ["x"]},
        {"name": "c", "shape": [1], "datatype": "BOOL", "data": [True]},
    ]


@pytest.mark.parametrize(
    ("content_type", "got"),
    [(None, ["'a'", "'b'"]), ("np", ["['a', 'b']"]), ("pd", ["{'x': ['a', 'b']}"])],
)
def test_the_content_type_decides_how_python_gets_strings(api, content_type, got):
    parameters = {"content_type": content_type, "priority": 3, "mine": 1}

    outputs = infer(api, "echo", tensor("x", ["a", "b"], "BYTES"), parameters=parameters)

    assert outputs["got"]["data"] == got
    assert json.loads(outputs["params"]["data"][0]) == {"mine": 1}


def test_bytes_come_back_whole_in_binary_or_as_base64(api):
    encoded = base64.b64encode(IMAGE).decode()
    as_base64 = {"content_type": "base64"}

    output = infer(api, "echo", tensor("x", [encoded], "BYTES", parameters=as_base64))["output-0"]
    with triton_client(api) as client:
        result = client.infer("twice", [triton_input("x", np.array([IMAGE], dtype=object))])

    assert (output["data"], output["parameters"]) == ([encoded], as_base64)
    assert result.as_numpy("output-0").tolist() == [[IMAGE, IMAGE]]


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"rev_id": 12345, "lang": "en"}, {"rev_id": 12345, "lang": "en"}),
        ({"instances": [1], "lang": "en"}, {"instances": [1], "lang": "en"}),
        ({"instances": [1, {"a": 2}]}, {"predictions": [1, {"a": 2}]}),
        ({"instances": []}, {"predictions": []}),
    ],
)
def test_kserve_leaves_a_format_of_the_models_own_as_it_is(api, body, answer):
    assert api.post("/v1/models/echo:predict", content=json.dumps(body)).json() == answer


@pytest.mark.parametrize(
    ("form", "got"),
    [
        ({"json": {"a": [1]}}, {"a": [1]}),
        ({"content": '{"a": 1}'}, {"a": 1}),
        ({"content": '{"a": "b=c"}', "type": CURL}, {"a": "b=c"}),
        ({"content": "[1]", "type": "text/plain"}, "[1]"),
        ({"content": "é".encode("latin-1"), "type": "text/plain; charset=ISO-8859-1"}, "é"),
        ({"content": b"[1]", "type": "application/octet-stream"}, b"[1]"),
        ({"content": IMAGE}, IMAGE),
        ({"content": IMAGE, "type": CURL}, IMAGE),
        ({"data": {"data": "é &"}}, "é &"),
        ({"files": {"data": IMAGE}}, IMAGE),
        ({"files": {"image": IMAGE}, "data": {"size": "2"}}, {"size": "2", "image": IMAGE}),
    ],
)
def test_torchserve_hands_python_what_the_body_holds(api, form, got):
    form = dict(form)
    headers = {"Content-Type": form.pop("type")} if "type" in form else {}

    response = api.put("/predictions/echo?k=3&lang=en&wait_s=60", headers=headers, **form)

    assert response.json() == {"got": repr(got), "params": {"k": 3, "lang": "en"}}


def test_torchserve_answers_text_as_text_and_bytes_as_bytes(api):
    text = api.post("/predictions/echo/1.0", json="<b>é</b>")
    data = api.post("/predictions/echo", content=IMAGE)

    assert (text.text, text.headers["content-type"]) == ("<b>é</b>", "text/plain; charset=utf-8")
    assert (data.content, data.headers["content-type"]) == (IMAGE, "application/octet-stream")


def test_wfpredict_reaches_a_pipeline(api):
    assert api.get("/ping").json() == {"status": "Healthy"}
    assert api.post("/wfpredict/twice", json={"a": 1}).json() == [{"a": 1}, {"a": 1}]


def test_a_models_failure_has_each_protocols_status(api):
    kserve = api.post("/v1/models/puppet:predict", json={"instances": [1, {"do": "raise"}]})
    torchserve = api.post("/predictions/puppet", json={"do": "raise"})

    assert (kserve.status_code, kserve.json()["error"][:10]) == (500, "ValueError")
    assert (torchserve.status_code, torchserve.json()["code"]) == (503, 503)


def test_a_wait_that_runs_out_cancels_a_running_job(api, gate):
    response = api.post("/v1/models/puppet:predict?wait_s=0.3", json={"gate": gate.name})
    gate.open()

    assert response.status_code == 504
    eventually(lambda: api.get("/v1/jobs?model=puppet&status=canceled").json()["jobs"])
