import pytest
from transformers import AutoModelForSequenceClassification, pipeline

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes import text_classification
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import POSITIONS, save_encoder, sentence

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [
    "A slow start, a muddled middle, and an ending that I had stopped waiting for. " * 3,
    "Wonderful.",
    "",
    "Not bad at all, for a sequel.",
    "It is a film, and it has actors in it.",
]


@pytest.fixture(scope="module")
def classifier():
    return text_classification.load(Setup(pretrained(SST2)))


def load_tiny(folder, model_type, **config):
    save_encoder(folder, AutoModelForSequenceClassification, model_type, **config)
    return text_classification.load(Setup(folder))


def verdicts(classifier, inputs, **params):
    return [it.output for it in classifier.predict(inputs, params)]


def close_to(verdict):
    return verdict | {"score": pytest.approx(verdict["score"], abs=1e-4)}


def test_a_mixed_batch_gets_what_the_pipeline_gives_each_input_alone(classifier):
    stock = pipeline("text-classification", str(pretrained(SST2)), device="cpu")

    assert verdicts(classifier, REVIEWS) == [close_to(stock(text)[0]) for text in REVIEWS]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"num_labels": 1}),
        ("bert", {"num_labels": 1, "problem_type": "regression"}),
        ("roberta", {"num_labels": 4, "problem_type": "multi_label_classification"}),
        ("xlm-roberta", {"num_labels": 3}),
        ("distilbert", {"num_labels": 3, "hidden_dim": 48}),
        ("bert", {"num_labels": 3, "is_decoder": True}),
        ("electra", {"num_labels": 3}),
        ("bart", {"num_labels": 3, "decoder_layers": 1, "decoder_attention_heads": 4}),
        ("fnet", {"num_labels": 3}),
        ("gpt2", {"num_labels": 3, "pad_token_id": None}),
    ],
)
def test_each_kind_of_head_scores_as_the_pipeline_does(tmp_path, model_type, config):
    classifier = load_tiny(tmp_path, model_type, **config)
    stock = pipeline("text-classification", str(tmp_path), device="cpu")
    texts = [*(sentence(length) for length in (9, 2, 70, 5)), "w4 <pad> w5"]
    pairs = [{"text": texts[0], "text_pair": it} for it in (*texts[1:], "")]
    expected = [*(stock(text)[0] for text in texts), *map(stock, pairs)]

    assert verdicts(classifier, texts + pairs) == list(map(close_to, expected))


@pytest.mark.parametrize("lengths", [(10, 200), (200, 10), (200, 201), (100, 26), (100, 27)])
def test_a_long_pair_is_cut_as_the_pipeline_cuts_it(tmp_path, lengths):
    classifier = load_tiny(tmp_path, "bert", num_labels=3)
    stock = pipeline("text-classification", str(tmp_path), device="cpu")
    pair = {"text": sentence(lengths[0]), "text_pair": sentence(lengths[1])}

    (answer,) = classifier.predict([pair], {})

    assert answer.output == close_to(stock(pair, truncation=True, max_length=POSITIONS))
    assert answer.usage == (POSITIONS, 0)
    assert answer.warnings == ["input_truncated"] * (sum(lengths) + 2 > POSITIONS)


def test_a_cross_encoder_tells_a_pair_that_fits_from_one_that_does_not():
    folder = pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    passages = ["Paris is the capital of France.", "Bananas are rich in potassium."]
    pairs = [{"text": "What is the capital of France?", "text_pair": it} for it in passages]

    ((paris, bananas),) = verdicts(text_classification.load(Setup(folder)), [pairs])

    assert paris["score"] > 0.99 and bananas["score"] < 0.01
    stock = pipeline("text-classification", str(folder), device="cpu")
    assert [paris, bananas] == [close_to(stock(pair)) for pair in pairs]


@pytest.mark.parametrize(
    ("members", "warnings"),
    [
        ({"text_pairs": "Awful."}, ["input_members_ignored"]),
        ({"image": "post.png", "input_ids": [5]}, ["input_members_ignored"]),
        ({"tokens": 2, "finish_reason": "stop", "text_pair": None}, []),
    ],
)
def test_a_member_that_is_not_read_gets_a_warning(classifier, members, warnings):
    plain, answer = classifier.predict(["Fine.", {"text": "Fine."} | members], {})

    assert (answer.output, answer.warnings) == (close_to(plain.output), warnings)


def test_a_second_text_that_is_no_string_is_refused(classifier):
    with pytest.raises(InvalidInput, match="text_pair"):
        classifier.predict([{"text": "Fine.", "text_pair": ["Awful."]}], {})


def test_a_batch_of_many_tokens_keeps_its_order(tmp_path):
    classifier = load_tiny(tmp_path, "bert", num_labels=5)
    texts = [sentence(100 + seed, seed) for seed in range(20)]

    alone = [close_to(verdicts(classifier, [text])[0]) for text in texts]

    assert verdicts(classifier, texts) == alone


def test_top_k_adds_the_best_scores_by_label(classifier):
    (one,), (both,) = (verdicts(classifier, [{"text": "Superb."}], top_k=k) for k in (1, 5))

    assert one["scores"] == {"POSITIVE": one["score"]}
    assert list(both["scores"]) == ["POSITIVE", "NEGATIVE"]
    assert sum(both["scores"].values()) == pytest.approx(1)


@pytest.mark.parametrize("params", [{"top_k": 0}, {"topk": 1}])
def test_a_bad_param_is_refused_by_name(classifier, params):
    with pytest.raises(InvalidInput, match=repr(*params)):
        classifier.predict(["Fine."], params)


def test_truncation_allows_for_the_positions_that_roberta_reserves(tmp_path):
    long, short = load_tiny(tmp_path, "roberta").predict([sentence(500), sentence(5)], {})

    assert list(long.warnings) == ["input_truncated"]
    assert long.output.keys() == short.output.keys()


def test_a_folder_without_a_model_gets_a_clear_error(tmp_path):
    with pytest.raises(ConfigError, match=r"no config\.json"):
        text_classification.load(Setup(tmp_path))
