"""Whatever shares its batch, a job gets what `generate` gives for it alone."""

import json
import logging
import random

import pytest

from celeriac_workers.runtimes.base import Engine
from tests.runtimes.generation import Stock, assert_matches_stock, exactly, load, run, summary
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import (
    END,
    FAMILIES,
    FUSED_DECODERS,
    INTERFACE_DECODERS,
    save_generator,
    sentence,
)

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
RARE = [
    {"suppress_tokens": list(range(8, 40))},
    {"begin_suppress_tokens": list(range(8, 60)), "forced_bos_token_id": 9},
    {"encoder_no_repeat_ngram_size": 2, "num_beams": 2},
    {"encoder_repetition_penalty": 1.8, "repetition_penalty": 1.3},
    {"bad_words_ids": [[first, 9] for first in range(4, 64)] + [[10], [11]], "num_beams": 3},
    {"renormalize_logits": True, "num_beams": 3, "repetition_penalty": 2.0},
]


def jobs_for(settings, repeats):
    chance = random.Random(0)
    return [
        (sentence(chance.randint(1, 40), seed), params | {"max_new_tokens": chance.randint(12, 20)})
        for seed in range(repeats)
        for params in settings
    ]


@pytest.fixture(scope="module", params=[*FAMILIES, *FUSED_DECODERS, *INTERFACE_DECODERS])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp(family), family)


@pytest.fixture(scope="module")
def engine(folder):
    return load(folder, max_batch_size=8)


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


def test_a_family_takes_the_path_that_the_manual_says(family, folder, caplog):
    caplog.set_level(logging.INFO, "celeriac_workers")

    engine = load(folder)

    assert (type(engine._network).__name__ == "OwnForward") == (family in INTERFACE_DECODERS)
    assert "The model runs on" in caplog.text
    assert not [it for it in caplog.records if it.name.startswith("celeriac") and it.levelno > 20]


def test_jobs_of_every_kind_that_join_mid_run_match_generate(engine, stock):
    jobs = jobs_for(GREEDY + BEAMS + RARE, repeats=2)
    random.Random(1).shuffle(jobs)

    answers = assert_matches_stock(engine, stock, jobs)

    assert {answer.output["finish_reason"] for answer in answers} == {"stop", "length"}
    assert len({answer.output["text"] for answer in answers}) > len(jobs) / 2
    assert max(answer.batch_size for answer in answers) > 4


def test_a_long_job_keeps_its_past_while_short_ones_come_and_go(engine, stock):
    long = (sentence(60), exactly(60, repetition_penalty=1.5))
    short = [(sentence(3, seed), {"max_new_tokens": 9}) for seed in range(8)]

    answers = run(engine, [long, *short])

    assert summary(answers[0].output) == stock.generate(*long)


@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_a_narrower_dtype_runs_the_same_loop_and_mostly_agrees(folder, stock, dtype):
    engine = load(folder, dtype=dtype)
    jobs = [(sentence(9, seed), {"max_new_tokens": 2}) for seed in range(12)]
    others = jobs_for([*BEAMS[:2], {"do_sample": True, "top_p": 0.9}], repeats=1)

    outputs = [summary(answer.output) for answer in run(engine, jobs + others)]

    equal = sum(it == stock.generate(*job) for it, job in zip(outputs, jobs, strict=False))
    assert equal >= (11 if dtype == "int16" else 8)


@pytest.mark.parametrize("family", ["t5", "pegasus", "mistral", "gemma3_text"], scope="module")
def test_without_the_kernels_torch_serves_and_the_log_says_so(folder, stock, caplog, monkeypatch):
    monkeypatch.setattr("celeriac_workers.kernels.library.available", list)

    engine = load(folder, dtype="int16")

    assert "The CPU kernels are missing" in caplog.text
    assert "int16 needs the CPU kernels, so this model runs in float32" in caplog.text
    assert_matches_stock(engine, stock, jobs_for(GREEDY + BEAMS, repeats=1))


def test_t5_reads_and_writes_beyond_the_reach_of_its_position_bias(tmp_path):
    folder = save_generator(tmp_path, "t5")

    jobs = [(sentence(300), exactly(140, repetition_penalty=1.5))]

    assert_matches_stock(load(folder), Stock(folder), jobs)


def with_settings(folder, settings):
    """Written as a file has them, since transformers won't save every config that it loads."""
    file = folder / "generation_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | settings | {"_from_model_config": False})
    )
    return folder


SAVED_BY_A_TRAINER = {
    "max_length": 14,
    "typical_p": 1.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "remove_invalid_values": False,
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
    "output_scores": False,
    "made_up_by_its_author": 7,
}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("pegasus", {"num_beams": 8, "length_penalty": 0.6, "max_length": 16}),
        ("pegasus", {"max_length": 12, "bad_words_ids": [[END], [9]], "suppress_tokens": [30, 31]}),
        ("t5", SAVED_BY_A_TRAINER),
        ("t5", {"max_length": 14, "exponential_decay_length_penalty": [3, 1.5]}),
        ("bart", {"max_length": 9, "forced_eos_token_id": [END, 9], "remove_invalid_values": True}),
        ("llama", {"max_new_tokens": 12, "repetition_penalty": 1.3}),
        ("gpt2", {"max_new_tokens": 12, "min_new_tokens": 3, "eos_token_id": 50256}),
        ("llama", {"max_new_tokens": 12, "sequence_bias": [[[9], 3.0], [[9, 10], 9.0]]}),
    ],
)
def test_a_checkpoints_own_settings_apply_and_keep_no_job_from_a_batch(
    tmp_path, model_type, settings
):
    folder = with_settings(save_generator(tmp_path, model_type), settings)
    jobs = [(sentence(3 + seed, seed), {}) for seed in range(15)] + [
        (sentence(9), {"num_beams": 1})
    ]
    stock = Stock(folder)

    answers = run(load(folder), jobs, joins_per_step=16)

    assert [summary(it.output) for it in answers] == [stock.generate(*job) for job in jobs]
    assert {answer.batch_size for answer in answers} == {16}


NEWS = (
    "The council has approved a new library beside the railway station. Building starts in spring "
    "and should take two years. The old branch, opened in 1931, stays open until then."
)


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_real_t5_weights_match_generate(name):
    engine = load(pretrained(name))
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

    assert_matches_stock(load(folder), Stock(folder), jobs)


def test_real_gpt2_weights_match_generate_and_refuse_an_empty_prompt():
    folder = pretrained("distilbert/distilgpt2")
    engine = load(folder)
    jobs = [
        (NEWS, {"max_new_tokens": 10}),
        ("Hello", {"max_new_tokens": 8, "num_beams": 3}),
        ("One, two, three,", {"max_new_tokens": 8, "repetition_penalty": 1.3}),
    ]

    assert_matches_stock(engine, Stock(folder), jobs)
    assert "empty" in str(run(engine, [("", {})])[0].error)


def test_real_smollm2_weights_match_generate_in_float32_and_int16():
    folder = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    stock = Stock(folder)

    def asking(*contents):
        roles = ["user", "assistant"] * len(contents)
        return {
            "messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        }

    jobs = [
        (asking("What is the capital of France?"), {"max_new_tokens": 16}),
        (asking(f"Summarize: {NEWS}"), {"max_new_tokens": 10}),
        (asking("Hi", "Hello!", "Name a colour."), {"max_new_tokens": 6, "num_beams": 3}),
        ("The café's name, 東京,", {"max_new_tokens": 6}),
    ]
    expected = [stock.generate(*job) for job in jobs]

    for dtype in ("float32", "int16"):
        answers = run(load(folder, dtype=dtype), jobs)
        assert [summary(it.output) for it in answers] == expected
    assert answers[0].output["text"] == "The capital of France is Paris."
    assert [list(it.warnings) for it in answers] == [[], [], [], ["chat_template_not_applied"]]
    assert answers[0].usage == (len(stock.tokenize(jobs[0][0])), expected[0][1])
