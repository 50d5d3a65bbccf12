"""`dtype: int16` is near-exact, and a model on the kernels keeps no other copy of its weights."""

import gc
import weakref

import pytest
import torch
import transformers

from celeriac_workers.kernels import library
from celeriac_workers.runtimes import (
    embedding,
    rerank,
    seq2seq,
    text_classification,
    text_generation,
)
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_encoder, save_generator

pytestmark = pytest.mark.skipif(not library.available(), reason="needs the CPU kernels")

TEXTS = [
    "A slow start, a muddled middle, and an ending that I had stopped waiting for. " * 3,
    "Wonderful.",
    "It is a film, and it has actors in it.",
]


def in_both(runtime, name):
    folder = pretrained(name)
    models = (runtime.load(Setup(folder, dtype=it)) for it in ("float32", "int16"))
    return [[it.output for it in model.predict(TEXTS, {})] for model in models]


def test_a_classifier_keeps_its_labels_and_nearly_its_scores():
    sst2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    exact, rounded = in_both(text_classification, sst2)

    assert rounded == [it | {"score": pytest.approx(it["score"], abs=2e-3)} for it in exact]
    assert rounded != exact


def test_an_embedder_keeps_its_vectors():
    both = in_both(embedding, "sentence-transformers/all-MiniLM-L6-v2")
    exact, rounded = map(torch.tensor, both)

    assert torch.cosine_similarity(exact, rounded).min() > 0.99999
    assert not torch.equal(exact, rounded)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize(
    ("runtime", "model_type", "model_class"),
    [
        (seq2seq, "t5", None),
        (seq2seq, "pegasus", None),
        (text_generation, "gpt2", None),
        (text_generation, "qwen3", None),
        (embedding, "bert", transformers.AutoModel),
        (rerank, "bert", transformers.AutoModelForSequenceClassification),
        (text_classification, "roberta", transformers.AutoModelForSequenceClassification),
    ],
)
def test_the_stock_weights_are_let_go(
    tmp_path, monkeypatch, runtime, model_type, model_class, dtype
):
    if model_class:
        save_encoder(tmp_path, model_class, model_type, num_labels=1)
    else:
        save_generator(tmp_path, model_type)
    storages, switch_to_inference = [], transformers.PreTrainedModel.eval

    def watching(model):
        storages.extend(weakref.ref(it.untyped_storage()) for it in model.parameters())
        return switch_to_inference(model)

    monkeypatch.setattr(transformers.PreTrainedModel, "eval", watching)

    loaded = runtime.load(Setup(tmp_path, dtype=dtype))
    gc.collect()

    assert loaded is not None
    assert storages
    assert [it().nbytes() for it in storages if it() is not None] == []
