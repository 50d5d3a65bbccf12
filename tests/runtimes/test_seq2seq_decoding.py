"""Whatever shares its batch, a job gets what `generate` gives for it alone."""

import random

import pytest

from celeriac_workers.runtimes import seq2seq
from celeriac_workers.runtimes.base import Engine, Predictor, Setup
from tests.runtimes.generation import Stock, assert_matches_stock, run, summary
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import END, FAMILIES, save_seq2seq, sentence

GREEDY = [
    {},
    {"min_new_tokens": 12},
    {"min_length": 6, "forced_bos_token_id": 9},
    {"repetition_penalty": 1.7, "min_new_tokens": 8},
    {"no_repeat_ngram_size": 1, "min_new_tokens": 8},
    {"no_repeat_ngram_size": 2, "min_new_tokens": 12, "forced_eos_token_id": END},
]
BEAMS = [
    {"num_beams": 2},
    {"num_beams": 4, "num_return_sequences": 4},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "num_return_sequences": 2},
    {"num_beams": 3, "length_penalty": 1.5, "early_stopping": "never"},
    {"num_beams": 3, "length_penalty": -0.5, "early_stopping": "never", "min_length": 4},
    {"num_beams": 5, "length_penalty": 0.6, "repetition_penalty": 1.4},
    {"num_beams": 4, "no_repeat_ngram_size": 3, "min_length": 10, "forced_bos_token_id": 9},
]
SAMPLING = [
    {"do_sample": True, "seed": 1},
    {"do_sample": True, "seed": 2, "temperature": 1.6, "top_k": 5, "min_new_tokens": 6},
    {"do_sample": True, "seed": 3, "top_k": 0, "top_p": 0.8, "num_return_sequences": 3},
    {"do_sample": True, "seed": 4, "top_k": 0, "repetition_penalty": 1.3},
]
THROUGH_GENERATE = [
    {"suppress_tokens": [8, 9]},
    {"encoder_no_repeat_ngram_size": 1, "num_beams": 2},
    {"do_sample": True, "num_beams": 2, "seed": 5},
    {"do_sample": True, "min_p": 0.2, "seed": 6},
]


def jobs_for(settings, repeats):
    chance = random.Random(0)
    return [
        (sentence(chance.randint(1, 70), seed), params | {"max_new_tokens": chance.randint(12, 20)})
        for seed in range(repeats)
        for params in settings
    ]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_seq2seq(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def engine(folder):
    return seq2seq.load(Setup(folder, max_batch_size=8))


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


@pytest.mark.parametrize(
    "settings", [GREEDY, BEAMS, SAMPLING], ids=["greedy", "beams", "seeded sampling"]
)
def test_jobs_that_join_mid_run_match_generate(engine, stock, settings):
    answers = assert_matches_stock(engine, stock, jobs_for(settings, repeats=3))

    assert {answer.output["finish_reason"] for answer in answers} == {"stop", "length"}
    assert len({answer.output["text"] for answer in answers}) > len(settings)
    assert max(answer.batch_size for answer in answers) > 4


def test_every_kind_of_job_can_be_in_the_engine_at_once(engine, stock):
    jobs = jobs_for(GREEDY + BEAMS + SAMPLING + THROUGH_GENERATE, repeats=1)
    random.Random(1).shuffle(jobs)

    assert_matches_stock(engine, stock, jobs)


def test_a_long_job_keeps_its_past_while_short_ones_come_and_go(engine, stock):
    long = (sentence(120), {"min_new_tokens": 110, "max_new_tokens": 110, "top_k": 0})
    short = [(sentence(3, seed), {"max_new_tokens": 9}) for seed in range(20)]

    assert_matches_stock(engine, stock, [(long[0], long[1] | SAMPLING[0]), *short])


def test_bfloat16_runs_the_same_loop_and_mostly_agrees(folder, stock):
    engine = seq2seq.load(Setup(folder, dtype="bfloat16"))
    jobs = [(sentence(9, seed), {"max_new_tokens": 2}) for seed in range(12)]

    answers = run(engine, jobs + jobs_for(BEAMS[:3] + SAMPLING + THROUGH_GENERATE, repeats=1))

    outputs = [summary(answer.output) for answer in answers]
    assert sum(it == stock.generate(*job) for it, job in zip(outputs, jobs, strict=False)) >= 8


def test_sampling_without_a_seed_varies(engine):
    job = (
        sentence(5),
        {"do_sample": True, "temperature": 5, "min_new_tokens": 12, "max_length": 13},
    )

    assert len({answer.output["text"] for answer in run(engine, [job] * 4)}) == 4


def test_a_temperature_of_zero_is_greedy(engine):
    settings = [{}, {"do_sample": True, "temperature": 0}]

    greedy, cold = run(engine, [(sentence(5), it | {"max_length": 9}) for it in settings])

    assert cold.output == greedy.output


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 8, "length_penalty": 0.6, "max_length": 16},
        {"max_length": 12, "bad_words_ids": [[END], [9]], "suppress_tokens": list(range(30, 60))},
    ],
    ids=["in the loop", "through generate"],
)
def test_a_checkpoints_own_settings_are_the_defaults(tmp_path, settings):
    folder = save_seq2seq(tmp_path, "pegasus", **settings)
    jobs = [(sentence(7, seed), {}) for seed in range(3)] + [(sentence(9), {"num_beams": 1})]

    assert_matches_stock(seq2seq.load(Setup(folder)), Stock(folder), jobs)


def test_another_architecture_is_served_by_batched_generate(tmp_path):
    folder = save_seq2seq(tmp_path, "marian")
    predictor, stock = seq2seq.load(Setup(folder)), Stock(folder)
    texts = [sentence(length) for length in (30, 2, 11)]
    params = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 12}

    outputs = predictor.predict(texts, params)

    assert isinstance(predictor, Predictor)
    assert list(map(summary, outputs)) == [stock.generate(text, params) for text in texts]


NEWS = (
    "The council has approved a new library beside the railway station. Building starts in spring "
    "and should take two years. The old branch, opened in 1931, stays open until then."
)


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_real_t5_weights_match_generate(name):
    engine = seq2seq.load(Setup(pretrained(name)))
    jobs = [
        (f"summarize: {NEWS}", {"max_new_tokens": 14}),
        ("translate English to German: The house is small.", {"max_new_tokens": 12}),
        (f"summarize: {NEWS[:66]}", {"max_new_tokens": 8, "num_beams": 3}),
        ("", {"max_new_tokens": 3}),
    ]

    assert isinstance(engine, Engine)
    assert_matches_stock(engine, Stock(pretrained(name)), jobs)


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
def test_real_bart_weights_match_generate_with_the_checkpoints_beams():
    folder = pretrained("facebook/bart-large-cnn")
    jobs = [
        (NEWS, {"max_new_tokens": 9}),
        (NEWS[:66], {"max_new_tokens": 4, "num_beams": 1}),
        (NEWS[67:], {"max_length": 7, "min_length": 2}),
    ]

    assert_matches_stock(seq2seq.load(Setup(folder)), Stock(folder), jobs)
