"""Embedders and classifiers on real weights that are too large for CI, against their libraries.

pytest tests/large_models/check_encoders.py
"""

import pytest
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from celeriac_workers.replica.list_batcher import ListBatcher
from celeriac_workers.runtimes import embedding, text_classification
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.generation import run
from tests.runtimes.sentence_folders import assert_close
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401

TEXTS = ["The harbour reopened after a week of storms.", " Où est la gare ?\n", "", "ferry " * 150]


@pytest.mark.parametrize(
    "name",
    [
        "google/flan-t5-small",
        "distilbert/distilgpt2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_an_embedder_that_the_library_saved_gives_its_vectors(tmp_path, name):
    library = SentenceTransformer(str(pretrained(name)), device="cpu")
    library.tokenizer.pad_token = library.tokenizer.pad_token or library.tokenizer.eos_token
    library.save(str(tmp_path), create_model_card=False)
    batcher = ListBatcher(embedding.load(Setup(tmp_path)), 32)

    answers = run(batcher, [(TEXTS, {"prefix": it}) for it in ("query: ", "passage: ")])

    for answer, prompt in zip(answers, ("query: ", "passage: "), strict=True):
        assert_close(answer.output, [library.encode(it, prompt=prompt).tolist() for it in TEXTS])
        assert answer.batch_size == 2


def test_an_entailment_model_scores_pairs_as_the_pipeline_does():
    folder = pretrained("facebook/bart-large-mnli")
    stock = pipeline("text-classification", str(folder), device="cpu")
    inputs = [{"text": TEXTS[0], "text_pair": it} for it in ("It is open.", "It is closed.", None)]

    (answer,) = text_classification.load(Setup(folder)).predict([inputs], {})

    assert answer.output == [pytest.approx(stock(it), abs=1e-4) for it in inputs]
    assert [it["label"] for it in answer.output[:2]] == ["entailment", "contradiction"]
