"""The rerank runtime against sentence-transformers' `CrossEncoder`."""

import logging

import pytest
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from torch import nn
from transformers import AutoModelForSequenceClassification

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.replica.list_batcher import ListBatcher
from celeriac_workers.runtimes import rerank
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.generation import run
from tests.runtimes.sentence_folders import WIDTH, assert_close, transformer, update_json
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_encoder, sentence

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = [
    "Bananas are rich in potassium.",
    "Paris is the capital of France, and its largest city.",
    "",
    "The ferry to Calais sails twice a day. " * 70,
    "Lyon lies where the Saône meets the Rhône.",
]
TINY = {"query": sentence(6), "documents": ["", *map(sentence, (9, 2, 70, 300))]}


@pytest.fixture(scope="module")
def marco():
    return rerank.load(Setup(pretrained(MARCO)))


def assert_ranks_as(library, input, ranking):
    scores = [float(library.predict((input["query"], it))) for it in input["documents"]]
    by_index = sorted(ranking, key=lambda it: it["index"])
    assert_close([it["score"] for it in by_index], scores)
    assert ranking == sorted(by_index, key=lambda it: -it["score"])


def test_jobs_that_share_calls_get_the_librarys_scores_on_real_weights(marco):
    library = CrossEncoder(str(pretrained(MARCO)), device="cpu")
    queries = ["What is the capital of France?", "Which fruit has potassium?"]
    inputs = [{"query": query, "documents": PASSAGES} for query in queries]

    answers = run(ListBatcher(marco, 32), [(inputs[0], {}), (inputs[1], {"top_n": 9})])

    for input, answer in zip(inputs, answers, strict=True):
        assert_ranks_as(library, input, answer.output)
        pairs = [(input["query"], it) for it in PASSAGES]
        assert answer.usage == (library.preprocess(pairs)["attention_mask"].sum(), 0)
        assert (answer.batch_size, answer.warnings) == (2, ["input_truncated"])
    assert [answer.output[0]["index"] for answer in answers] == [1, 0]


def classifier(model_type="bert", config=None, **settings):
    def build(folder):
        save_encoder(
            folder, AutoModelForSequenceClassification, model_type, num_labels=1, **config or {}
        )
        return CrossEncoder(str(folder), device="cpu", **settings)

    return build


def pooled(folder):
    head = Dense(WIDTH, 1, module_output_name="scores")
    return CrossEncoder(modules=[transformer(folder), Pooling(WIDTH), head], device="cpu")


def decoder(folder):
    model = transformer(folder, "qwen3", transformer_task="text-generation")
    return CrossEncoder(modules=[model, LogitScore(5, 6)], device="cpu")


FUSED = {
    "sigmoid": classifier(),
    "own activation": classifier(activation_fn=nn.Tanh()),
    "prompt": classifier(prompts={"ask": "w9 w8 "}, default_prompt_name="ask", max_length=40),
    "xlm-roberta": classifier("xlm-roberta", {"type_vocab_size": 1}, max_length=100),
    "pooled": pooled,
}
LIBRARYS_OWN = {"electra": classifier("electra"), "decoder": decoder}


@pytest.mark.parametrize("name", FUSED | LIBRARYS_OWN)
def test_a_folder_that_the_library_saved_scores_as_it_does(tmp_path, caplog, name):
    saved = tmp_path / "saved"
    (FUSED | LIBRARYS_OWN)[name](tmp_path).save(str(saved), create_model_card=False)

    with caplog.at_level(logging.INFO, "celeriac_workers"):
        (answer,) = rerank.load(Setup(saved)).predict([TINY], {})

    assert ("The model runs on" in caplog.text) == (name in FUSED)
    assert_ranks_as(CrossEncoder(str(saved), device="cpu"), TINY, answer.output)


def test_top_n_keeps_the_best(marco):
    input = {"query": "What is the capital of France?", "documents": PASSAGES[:3]}

    (best,), (whole,) = (marco.predict([input], it) for it in ({"top_n": 2}, {}))

    assert best.output == whole.output[:2]


@pytest.mark.parametrize(
    ("input", "cause"),
    [
        ("a", '"query"'),
        ({"query": "a", "documents": "b"}, "list of strings"),
        ({"query": "a", "documents": []}, "1 to 2048"),
        ({"query": "a", "documents": ["b", None]}, "index 1"),
        ({"query": "a", "documents": ["b"], "top_n": 1}, "'top_n'. It is a param"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(marco, input, cause):
    with pytest.raises(InvalidInput, match=cause):
        marco.predict([input], {})


def test_a_model_with_several_labels_is_sent_to_the_classifier(tmp_path):
    save_encoder(tmp_path, AutoModelForSequenceClassification, num_labels=3)

    with pytest.raises(ConfigError, match="text-classification"):
        rerank.load(Setup(tmp_path))


@pytest.mark.parametrize("name", ["own.Swish", "torch.get_num_threads"])
def test_an_activation_that_is_not_torchs_own_is_refused(tmp_path, name):
    save_encoder(tmp_path, AutoModelForSequenceClassification, num_labels=1)
    update_json(tmp_path / "config.json", sbert_ce_default_activation_function=name)

    with pytest.raises(ConfigError, match=name):
        rerank.load(Setup(tmp_path))
