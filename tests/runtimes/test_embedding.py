import json

import peft
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes import embedding
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_encoder, save_seq2seq, sentence

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [sentence(length) for length in (9, 2, 70, 5)]


@pytest.fixture(scope="module")
def minilm():
    return embedding.load(Setup(pretrained(MINILM)))


@pytest.fixture
def folder(tmp_path):
    return save_encoder(tmp_path, AutoModel)


def describe(folder, pooling, modules=("Transformer", "Pooling"), **files):
    """Write the files that sentence-transformers keeps beside a model."""
    (folder / "Pooling").mkdir()
    files["Pooling/config"] = pooling
    files["modules"] = [
        {"type": f"sentence_transformers.models.{it}", "path": it.removeprefix("Transformer")}
        for it in modules
    ]
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Setup(folder)


@torch.no_grad()
def token_vectors(folder, texts):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return [encoder(tokenizer.encode(it, return_tensors="pt"))[0][0] for it in texts]


def assert_close(outputs, expected):
    vectors = torch.tensor([it.output for it in outputs])
    torch.testing.assert_close(vectors, torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_a_mixed_batch_gets_each_inputs_own_normalised_mean(minilm):
    texts = ["The harbour reopened after a week of storms.", "", "Hello", "Ferries run again."]
    means = [vectors.mean(0) for vectors in token_vectors(pretrained(MINILM), texts)]

    assert_close(minilm.predict(texts, {}), [mean / mean.norm() for mean in means])


def test_input_is_cut_at_the_checkpoints_own_length(minilm):
    fits, too_long = minilm.predict(["storm " * 254, "storm " * 255], {})

    assert list(too_long.warnings) == ["input_truncated"]
    assert too_long.output == pytest.approx(fits.output, abs=1e-5)


def test_an_adapters_own_pooling_overrules_its_bases(folder, tmp_path_factory):
    describe(folder, {"pooling_mode_mean_tokens": True})
    adapter = tmp_path_factory.mktemp("adapter")
    # An untrained adapter changes no vector.
    lora = peft.LoraConfig(target_modules=["query"])
    peft.get_peft_model(AutoModel.from_pretrained(folder), lora).save_pretrained(adapter)
    describe(adapter, {"pooling_mode_cls_token": True})

    outputs = embedding.load(Setup(folder, adapter=adapter)).predict(TEXTS, {})

    assert_close(outputs, [vectors[0] for vectors in token_vectors(folder, TEXTS)])


def weighted_mean(vectors):
    weights = torch.arange(1.0, len(vectors) + 1)
    return weights @ vectors / weights.sum()


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True}, lambda it: it[0]),
        ({"pooling_mode_lasttoken": True}, lambda it: it[-1]),
        ({"pooling_mode_weightedmean_tokens": True}, weighted_mean),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda it: it.sum(0) / len(it) ** 0.5),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda it: torch.cat([it.amax(0), it.mean(0)]),
        ),
    ],
    ids=["first", "last", "weighted", "root", "two modes"],
)
def test_pooling_follows_the_checkpoint_and_ignores_padding(folder, pooling, expected):
    outputs = embedding.load(describe(folder, pooling)).predict(TEXTS, {})

    assert_close(outputs, [expected(vectors) for vectors in token_vectors(folder, TEXTS)])


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_a_plain_checkpoint_gets_the_mean_of_its_encoders_vectors(folder, model_type):
    folder = save_seq2seq(folder / "t5", "t5") if model_type == "t5" else folder

    outputs = embedding.load(Setup(folder)).predict(TEXTS, {})

    assert_close(outputs, [vectors.mean(0) for vectors in token_vectors(folder, TEXTS)])


def test_the_default_prompt_and_lower_casing_are_applied(folder):
    setup = describe(
        folder,
        {"pooling_mode": "mean"},
        sentence_bert_config={"do_lower_case": True},
        config_sentence_transformers={"prompts": {"ask": "w9 "}, "default_prompt_name": "ask"},
    )

    outputs = embedding.load(setup).predict(["W5 W6"], {})

    assert_close(outputs, [token_vectors(folder, ["w9 w5 w6"])[0].mean(0)])


def test_an_unsupported_module_is_named_at_load(folder):
    with pytest.raises(ConfigError, match="Dense"):
        embedding.load(describe(folder, {}, modules=("Transformer", "Pooling", "Dense")))


def test_an_unknown_pooling_mode_is_refused_at_load(folder):
    with pytest.raises(ConfigError, match="pooling mode"):
        embedding.load(describe(folder, {"pooling_mode": "median"}))


def test_a_list_is_one_input_that_gives_a_list_and_counts_its_tokens(folder):
    embedder = embedding.load(Setup(folder, max_batch_size=3))
    inputs = [TEXTS[0], [*TEXTS, {"text": sentence(200)}], TEXTS[1:2]]

    one, five, list_of_one = embedder.predict(inputs, {})

    means = torch.stack([vectors.mean(0) for vectors in token_vectors(folder, TEXTS)])
    vectors = torch.tensor([one.output, *five.output[:4], *list_of_one.output])
    torch.testing.assert_close(vectors, means[[0, 0, 1, 2, 3, 1]], atol=1e-4, rtol=1e-4)
    assert [embedder.rows(input) for input in inputs] == [1, 5, 1]
    assert (one.usage, five.usage) == ((10, 0), (90 + 128, 0))
    assert (one.warnings, five.warnings) == ([], ["input_truncated"])


@pytest.mark.parametrize(
    ("input", "cause"), [([], "1 to 2048"), (["a"] * 2049, "1 to 2048"), (["a", ["b"]], "index 1")]
)
def test_a_bad_list_is_refused(minilm, input, cause):
    with pytest.raises(InvalidInput, match=cause):
        minilm.predict([input], {})


def test_dimensions_keep_the_first_numbers_at_unit_length(minilm):
    start = torch.tensor(minilm.predict(["Hello"], {})[0].output[:64])

    assert_close(minilm.predict(["Hello"], {"dimensions": 64}), [start / start.norm()])
    with pytest.raises(InvalidInput, match="from 1 to 384"):
        minilm.predict(["Hello"], {"dimensions": 385})


def test_unknown_params_are_refused(minilm):
    with pytest.raises(InvalidInput, match="normalize"):
        minilm.predict(["Hello"], {"normalize": False})
