"""Joining, leaving, bad jobs and scarce memory."""

from dataclasses import replace

import pytest
import torch

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Answer, Failure, Request
from tests.runtimes.generation import (
    Stock,
    assert_matches_stock,
    codec_of,
    drain,
    exactly,
    load,
    rebuilt,
    requests,
    run,
    summary,
)
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import END, POSITIONS, UNKNOWN, save_seq2seq, sentence


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seq2seq(tmp_path_factory.mktemp("bart"), "bart")


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


@pytest.fixture
def engine(folder):
    return load(folder, max_batch_size=4)


def run_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def with_few_rows(engine, most):
    """An engine whose allocator refuses a step more than `most` rows, and the refused counts."""
    refused = []

    def around(forward):
        def limited(step, cache):
            logits = forward(step, cache)
            if len(logits) > most:
                refused.append(len(logits))
                run_out_of_memory()
            return logits

        return limited

    return rebuilt(engine, around=around), refused


def test_a_short_job_that_joins_late_leaves_first(engine):
    engine.join([Request("long", sentence(5), exactly(20))])
    engine.step()
    engine.join([Request("short", sentence(6), exactly(2))])

    assert [[result.id for result in engine.step()] for _ in range(2)] == [[], ["short"]]
    assert len(engine) == 1


def test_room_counts_jobs_and_not_beams(engine):
    engine.join(requests([(sentence(5), {"num_beams": 6})]))

    assert engine.room() == 3


def test_a_dropped_job_frees_its_place_and_disturbs_no_other(engine, stock):
    jobs = [(sentence(9 - beams), exactly(10, num_beams=beams)) for beams in (2, 1, 3)]
    engine.join(requests([*jobs, (sentence(4), {"min_p": 0.1})]))
    for _ in range(3):
        engine.step()

    for job_id in ("2", "3", "unknown"):
        engine.drop(job_id)

    assert engine.room() == 2
    assert {id: summary(it.output) for id, it in drain(engine).items()} == {
        "0": stock.generate(*jobs[0]),
        "1": stock.generate(*jobs[1]),
    }


def test_an_end_token_forced_at_the_limit_is_reported_as_length(engine):
    (answer,) = run(engine, [(sentence(5), exactly(6))])

    assert answer.output == {"text": answer.output["text"], "tokens": 6, "finish_reason": "length"}


def test_a_checkpoint_without_a_limit_gets_a_useful_default_length(tmp_path):
    engine = load(save_seq2seq(tmp_path, "t5"))

    (answer,) = run(engine, [(sentence(5), {"min_new_tokens": 1000})])

    assert answer.output["tokens"] == 256


def test_jobs_with_rare_params_share_the_batch_like_any_other(engine):
    jobs = [(sentence(4 + ban), exactly(3, suppress_tokens=[8 + ban])) for ban in range(3)]
    jobs.append((sentence(5), exactly(3, do_sample=True, num_beams=2, typical_p=0.5)))

    assert [answer.batch_size for answer in run(engine, jobs, joins_per_step=4)] == [4] * 4


@pytest.mark.parametrize(
    ("params", "culprit"),
    [
        ({"max_new_token": 5}, "Did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": POSITIONS}, "'max_new_tokens' must be an integer from 1 to 127"),
        ({"max_new_tokens": "5"}, "max_new_tokens"),
        ({"num_beams": True}, "num_beams"),
        ({"num_beams": 17}, "num_beams"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"length_penalty": 1e300}, "length_penalty"),
        ({"early_stopping": 1}, "early_stopping"),
        ({"seed": 2**64}, "seed"),
        ({"forced_bos_token_id": 64}, "forced_bos_token_id"),
        ({"suppress_tokens": [END]}, "suppress_tokens"),
        ({"bad_words_ids": [[]]}, "bad_words_ids"),
        ({"stop": ""}, "stop"),
        ({"stop": ["w4", 5]}, "stop"),
        ({"stop": "w4", "num_beams": 2}, "'stop' doesn't work with beams"),
        ({"logit_bias": {"w4": 1}}, "logit_bias"),
        ({"logit_bias": {"64": 1}}, "logit_bias"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"logit_bias": {"4": 101}}, "logit_bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"tgt_lang": "fr"}, "no choice of languages for 'tgt_lang'"),
        ({"src_lang": "fr"}, "no choice of languages for 'src_lang'"),
    ],
)
def test_a_bad_param_is_refused_by_name(engine, params, culprit):
    bad, good = run(engine, [(sentence(3), params), (sentence(3), exactly(2))])

    assert isinstance(bad.error, InvalidInput)
    assert culprit in str(bad.error)
    assert isinstance(good, Answer)


def test_params_at_their_limits_hurt_no_other_job(engine, stock):
    all_but_the_end = [token for token in range(64) if token != END]
    extremes = [
        {"num_beams": 16, "num_return_sequences": 16, "max_new_tokens": 1},
        {"num_beams": 16, "length_penalty": -10, "repetition_penalty": 100},
        {"num_beams": 2, "no_repeat_ngram_size": 1, "min_new_tokens": 70, "max_new_tokens": 70},
        {"do_sample": True, "no_repeat_ngram_size": 1, "min_new_tokens": 70, "max_new_tokens": 70},
        {"do_sample": True, "temperature": 1e-4, "top_p": 0, "top_k": 64},
        {"do_sample": True, "temperature": 2, "top_p": 0, "min_p": 1, "repetition_penalty": 2},
        {"do_sample": True, "num_beams": 16, "top_k": 1, "forced_bos_token_id": END},
        {"do_sample": True, "suppress_tokens": all_but_the_end, "min_new_tokens": 3},
        {"num_beams": 2, "bad_words_ids": [[END]], "forced_bos_token_id": END},
        {
            "do_sample": True,
            "suppress_tokens": all_but_the_end,
            "min_new_tokens": 3,
            "typical_p": 0.5,
        },
        {"num_beams": 3, "suppress_tokens": all_but_the_end, "min_new_tokens": 3, "logprobs": 20},
        {"do_sample": True, "num_beams": 16, "top_k": 0, "top_p": 0, "logit_bias": {"2": 100}},
        {"max_new_tokens": None, "max_length": 2, "top_k": None},
    ]
    ordinary = (sentence(8), exactly(100))
    jobs = [ordinary, *((sentence(3), {"max_new_tokens": 6} | it) for it in extremes)]

    assert summary(run(engine, jobs)[0].output) == stock.generate(*ordinary)


@pytest.mark.parametrize("input", [None, 7, ["w4"], {"txt": "w4"}, {"text": 7}, "w4 \ud800"])
def test_an_input_that_is_not_text_fails_alone(engine, input):
    bad, good = run(engine, [(input, {}), (sentence(3), exactly(2))])

    assert isinstance(bad.error, InvalidInput)
    assert isinstance(good, Answer)


def test_an_object_with_text_stands_for_its_string(engine):
    plain, wrapped = run(engine, [(sentence(4), exactly(5)), ({"text": sentence(4)}, exactly(5))])

    assert wrapped.output == plain.output


def test_an_input_past_the_models_positions_is_truncated_with_a_warning(engine):
    fits = sentence(POSITIONS - 1)
    texts = [fits, f"{fits} w4", fits + " w4" * 3_000_000]

    answers = run(engine, [(text, exactly(5)) for text in texts])

    assert [list(it.warnings) for it in answers] == [[], ["input_truncated"], ["input_truncated"]]
    assert answers[0].output == answers[1].output == answers[2].output


def test_options_add_a_prefix_and_refuse_long_inputs(folder, stock):
    options = {"prefix": "w9 w8 ", "truncate": False, "max_input_tokens": 8}
    engine = load(folder, options=options)

    fits, too_long = run(engine, [(sentence(5), exactly(8)), (sentence(6), exactly(8))])

    assert summary(fits.output) == stock.generate(f"w9 w8 {sentence(5)}", exactly(8))
    assert isinstance(too_long.error, InvalidInput)
    assert "8 tokens" in str(too_long.error)


@pytest.mark.parametrize(
    "options", [{"truncat": False}, {"prefix": 3}, {"max_input_tokens": POSITIONS + 1}]
)
def test_a_bad_option_is_refused_by_name(folder, options):
    with pytest.raises(ConfigError, match=repr(*options)):
        load(folder, options=options)


def test_a_crowd_of_long_inputs_is_encoded_over_several_steps(engine):
    engine = rebuilt(engine, max_jobs=32)

    engine.join(requests([(sentence(POSITIONS - 1), exactly(20))] * 31))
    engine.step()

    assert len(engine.pieces()) == 2
    assert engine.room() == 0
    assert {answer.batch_size for answer in drain(engine).values()} == {31}


@pytest.mark.parametrize(
    "params", [{}, {"do_sample": True, "seed": 3}, {"suppress_tokens": [9]}], ids=str
)
def test_running_out_of_memory_costs_no_job_and_is_remembered(engine, params):
    jobs = [(sentence(5, seed), exactly(6, **params)) for seed in range(8)]
    expected = [answer.output for answer in run(engine, jobs)]
    engine, refused = with_few_rows(engine, 3)

    first = run(engine, jobs, joins_per_step=8)
    assert refused
    refused.clear()
    second = run(engine, jobs, joins_per_step=8)

    assert not refused
    assert max(answer.batch_size for answer in second) > 1
    assert [answer.output for answer in first] == expected


def test_running_out_of_memory_in_the_encoder_costs_no_job(engine, stock, monkeypatch):
    encode = engine._network.encode

    def limited(inputs, *others):
        return encode(inputs, *others) if len(inputs) < 3 else run_out_of_memory()

    monkeypatch.setattr(engine._network, "encode", limited)
    jobs = [(sentence(5, seed), exactly(6)) for seed in range(4)]

    answers = run(engine, jobs, joins_per_step=4)

    assert [summary(it.output) for it in answers] == [stock.generate(*job) for job in jobs]


def test_a_job_that_does_not_fit_alone_fails_alone(engine):
    engine, _ = with_few_rows(engine, 3)

    results = run(engine, [(sentence(5), exactly(6, num_beams=it)) for it in (1, 4, 2)])

    assert [type(result) for result in results] == [Answer, Failure, Answer]
    assert isinstance(results[1].error, MemoryError)
    assert {it.batch_size for it in run(engine, [(sentence(5), exactly(6))] * 3, 3)} == {3}


def test_a_tokenizer_that_fails_on_one_job_fails_that_job_alone(engine, monkeypatch):
    decode = codec_of(engine)._tokenizer.decode
    monkeypatch.setattr(
        codec_of(engine)._tokenizer,
        "decode",
        lambda ids, **it: decode(ids, **it) * (1 // len(ids[1:])),
    )

    bad, good = run(engine, [(sentence(3), exactly(1)), (sentence(3), exactly(2))])

    assert isinstance(bad.error, ZeroDivisionError)
    assert isinstance(good, Answer)


def test_a_job_that_could_never_fit_in_the_cache_is_refused_at_once(engine):
    (refused,) = rebuilt(engine, slots=50).join(requests([(sentence(5), exactly(9, num_beams=6))]))

    assert isinstance(refused.error, InvalidInput)
    assert "more memory" in str(refused.error)


def test_a_lone_job_that_runs_out_of_memory_once_is_tried_again(engine, stock):
    sizes = iter([1, 1 << 60])

    def around(forward):
        def allocating(step, cache):
            torch.empty(next(sizes, 1), dtype=torch.uint8)
            return forward(step, cache)

        return allocating

    assert_matches_stock(rebuilt(engine, around=around), stock, [(sentence(5), exactly(6))])


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_job_that_overflows_leaves_nothing_behind_in_the_cache(
    folder, stock, monkeypatch, has_kernels
):
    if not has_kernels:
        monkeypatch.setattr("celeriac_workers.kernels.library.available", list)
    engine = load(folder)
    encoder = engine._network.encoder
    engine._network.encoder = replace(
        encoder,
        embed=lambda tokens, *rest: encoder.embed(tokens, *rest).masked_fill(
            tokens[:, None] == UNKNOWN, torch.nan
        ),
    )
    long = (sentence(20), exactly(20))
    later = [(sentence(2, seed), exactly(6)) for seed in range(3)]
    engine.join([Request("long", *long), Request("faulty", "unknown " * 15, exactly(8))])
    while not engine.step():
        pass

    engine.join(requests(later))
    answers = drain(engine)

    assert summary(answers["long"].output) == stock.generate(*long)
    assert [summary(answers[str(id)].output) for id in range(3)] == [
        stock.generate(*job) for job in later
    ]


def test_the_examples_are_valid_jobs(engine, stock):
    assert assert_matches_stock(engine, stock, [(it, exactly(2)) for it in engine.examples])
