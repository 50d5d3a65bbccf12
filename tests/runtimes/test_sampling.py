"""Sampling, and the params that transformers doesn't have, in the engine and through `generate`."""

from collections import Counter

import pytest
import torch

from celeriac_workers.runtimes.base import Engine
from celeriac_workers.runtimes.generation.decoding import Decoding
from celeriac_workers.runtimes.generation.distribution import Shape, draw
from tests.runtimes.generation import Stock, exactly, load, outputs, summary
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_generator, sentence

PROMPT = sentence(6)
SHAPES = [
    {"top_k": 0},
    {"temperature": 1.7, "top_k": 9},
    {"temperature": 2.0, "top_k": 0, "top_p": 0.7},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 2.0, "top_p": 0.95, "typical_p": 0.6},
    {"top_k": 0, "epsilon_cutoff": 0.02, "eta_cutoff": 0.3},
    {"eta_cutoff": 1.0, "min_p": 1.0},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def engine(folder):
    return load(folder, max_batch_size=256)


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


def first_scores(stock, params):
    reporting = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    result = stock.call(PROMPT, params | reporting | {"do_sample": True, "max_new_tokens": 1})
    return result.logits[0], result.scores[0]


@pytest.mark.parametrize("params", SHAPES, ids=str)
def test_tokens_have_the_chances_that_transformers_gives_them(stock, params):
    logits, expected = first_scores(stock, params)
    common = {name: params[name] for name in params.keys() & {"temperature", "top_k", "top_p"}}

    scores, tokens = Shape.of(Decoding(1, **common, extras=params)).candidates(logits)

    chances = torch.zeros_like(logits).scatter_(1, tokens, scores.softmax(-1))
    torch.testing.assert_close(chances, expected.softmax(-1))


def test_the_extreme_draws_never_give_a_token_without_a_chance():
    scores = torch.tensor([[-torch.inf, 0.3, 0.1, -torch.inf]] * 2)

    assert draw(scores, [0, 2**53 - 1]).tolist() == [[1], [2]]


def distance(first: Counter, second: Counter) -> float:
    """The total variation distance between two distributions."""
    shares = [{key: it[key] / it.total() for key in first | second} for it in (first, second)]
    return sum(abs(shares[0][key] - shares[1][key]) for key in shares[0]) / 2


def test_draws_follow_those_chances(engine, stock):
    params = {"temperature": 1.7, "top_k": 6}
    chances = first_scores(stock, params)[1].softmax(-1)[0].tolist()
    sampling = params | {"do_sample": True, "max_new_tokens": 1, "logprobs": 0}

    drawn = outputs(engine, [(PROMPT, sampling | {"seed": seed}) for seed in range(2000)], 256)

    counts = Counter(output["logprobs"][0]["id"] for output in drawn)
    assert distance(counts, Counter(dict(enumerate(chances)))) < 0.04


def test_sampled_beams_follow_transformers_distribution(engine, stock):
    params = exactly(2, do_sample=True, num_beams=2, temperature=6.0, top_k=8)
    jobs = [(PROMPT, params | {"seed": seed}) for seed in range(300)]

    ours = Counter(output["text"].split()[0] for output in outputs(engine, jobs, 256))

    theirs = Counter(stock.generate(*job)[0][0].split()[0] for job in jobs)
    assert len(theirs) > 3
    assert distance(ours, theirs) < 0.15


def test_a_seed_gives_the_same_text_whatever_shares_the_batch(engine):
    settings = [*SHAPES[:6], {"num_beams": 3, "temperature": 3}, {"num_return_sequences": 3}]
    jobs = [
        (PROMPT, exactly(12, do_sample=True, seed=seed, **it)) for it in settings for seed in (1, 2)
    ]

    together = outputs(engine, jobs, joins_per_step=3)

    assert together == [outputs(engine, [job])[0] for job in jobs]
    assert all(a["text"] != b["text"] for a, b in zip(together[::2], together[1::2], strict=True))
    assert len(set(together[-1]["texts"])) == 3


def test_sampling_without_a_seed_varies(engine):
    job = (PROMPT, exactly(12, do_sample=True, temperature=5))

    assert len({output["text"] for output in outputs(engine, [job] * 4)}) == 4


def test_a_temperature_of_zero_is_greedy(engine):
    settings = [{}, {"do_sample": True, "temperature": 0}]

    greedy, cold = outputs(engine, [(PROMPT, exactly(9, **it)) for it in settings])

    assert cold == greedy


@pytest.fixture(scope="module", params=["llama", "t5", "bloom", "marian"])
def either(request, tmp_path_factory):
    """A function that answers one job, and the stock model. The last two use `generate`."""
    folder = save_generator(tmp_path_factory.mktemp(request.param), request.param)
    runtime = load(folder)

    def answer(params):
        if isinstance(runtime, Engine):
            return outputs(runtime, [(sentence(2), exactly(3)), (PROMPT, params)])[1]
        return runtime.predict([sentence(9), PROMPT], params)[1].output

    return answer, Stock(folder)


@pytest.mark.parametrize("beams", [1, 3])
def test_penalties_and_logit_bias_are_added_to_the_scores(either, beams):
    answer, stock = either
    start = 1 if stock.model.config.is_encoder_decoder else len(stock.tokenize(PROMPT))

    def by_hand(tokens, scores):
        counts = torch.nn.functional.one_hot(tokens[:, start:], scores.shape[1]).sum(1)
        scores = scores - 0.7 * counts + 1.1 * (counts > 0)
        scores[:, 9] += 4
        return scores

    plain = exactly(20, num_beams=beams)
    params = {"frequency_penalty": 0.7, "presence_penalty": -1.1, "logit_bias": {"9": 4}}

    output = summary(answer(plain | params))

    assert output == stock.generate(PROMPT, plain | {"logits_processor": [by_hand]})
    assert output != stock.generate(PROMPT, plain)


def test_the_text_ends_before_the_first_stop_string_even_one_across_tokens(either):
    answer, _ = either
    plain = exactly(20, no_repeat_ngram_size=1, suppress_tokens=[0, 1, 3])
    whole = answer(plain)["text"]
    words = whole.split()
    stop = f"{words[10][1:]} {words[11]} w"

    output = answer(plain | {"stop": ["never said", words[15] + " ", stop]})

    assert output == {"text": whole[: whole.index(stop)], "tokens": 13, "finish_reason": "stop"}


def test_each_of_several_sequences_stops_by_itself(either):
    answer, _ = either
    plain = exactly(20, do_sample=True, temperature=9, seed=1, num_return_sequences=4)
    whole = answer(plain)["texts"]

    texts = answer(plain | {"stop": "7"})["texts"]

    assert texts == [text.partition("7")[0] for text in whole]
    assert len(set(map(len, texts))) > 1


@pytest.mark.parametrize("beams", [1, 3])
def test_logprobs_are_the_models_own_before_any_penalty(either, beams):
    answer, stock = either
    params = exactly(6, num_beams=beams, repetition_penalty=1.5)
    tokens = stock.call(PROMPT, params)
    inputs = {"input_ids": tokens[:, :-1]}
    if stock.model.config.is_encoder_decoder:
        prompt = torch.tensor([stock.tokenize(PROMPT)])
        inputs = {"input_ids": prompt, "decoder_input_ids": tokens[:, :-1]}
    expected = stock.model(**inputs).logits[0, -6:].log_softmax(-1).detach()

    output = answer(params | {"logprobs": 2})

    reported = output["logprobs"]
    assert [it["id"] for it in reported] == tokens[0, -6:].tolist()
    assert [it["logprob"] for it in reported] == pytest.approx(
        expected.gather(1, tokens[:, -6:].T).flatten().tolist(), abs=1e-3
    )
    assert [[top["id"] for top in it["top"]] for it in reported] == expected.topk(
        2
    ).indices.tolist()
    assert [it["token"].strip() for it in reported] == stock.tokenizer.convert_ids_to_tokens(
        tokens[0, -6:]
    )
    assert answer(params | {"logprobs": True})["logprobs"][0]["top"] == []
    assert "logprobs" not in answer(params | {"logprobs": False})
