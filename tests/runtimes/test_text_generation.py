import pytest
from transformers import AutoModelForCausalLM

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes import text_generation
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.generation import Stock, summary
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import POSITIONS, save_encoder, sentence

PROMPTS = [sentence(length, seed) for seed, length in enumerate((9, 2, 14, 9))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("gpt2"), AutoModelForCausalLM, "gpt2")


@pytest.fixture(scope="module")
def generator(folder):
    return text_generation.load(Setup(folder))


@pytest.mark.parametrize(
    "params",
    [
        {"max_new_tokens": 12},
        {"max_length": 20, "min_length": 18},
        {"max_new_tokens": 8, "num_beams": 3, "num_return_sequences": 2},
        {"max_new_tokens": 12, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 8, "do_sample": True, "seed": 7, "top_p": 0.9},
    ],
    ids=["greedy", "whole lengths", "beams", "penalties", "seeded sampling"],
)
def test_a_mixed_batch_gets_what_generate_gives_each_prompt_alone(folder, generator, params):
    stock = Stock(folder, AutoModelForCausalLM)

    outputs = generator.predict(PROMPTS, params)

    assert list(map(summary, outputs)) == [stock.generate(text, params) for text in PROMPTS]


def test_a_seeded_job_does_not_make_later_ones_repeat(generator):
    params = {"do_sample": True, "temperature": 5, "min_new_tokens": 12, "max_new_tokens": 12}
    texts = set()
    for _ in range(2):
        generator.predict(PROMPTS[:1], params | {"seed": 1})
        texts.add(generator.predict(PROMPTS[:1], params)[0]["text"])

    assert len(texts) == 2


def test_a_long_prompt_keeps_its_end_and_leaves_room_for_the_answer(generator):
    end = sentence(POSITIONS - 10 - 1)
    params = {"min_new_tokens": 10, "max_new_tokens": 10}

    fits, too_long = generator.predict([end, "w4 " * 100_000 + end], params)

    assert list(too_long.warnings) == ["input_truncated"]
    assert too_long.output == fits
    assert (fits["tokens"], fits["finish_reason"]) == (10, "length")


def test_a_max_length_that_the_prompt_uses_up_is_refused(generator):
    with pytest.raises(InvalidInput, match="max_length"):
        generator.predict([sentence(9)], {"max_length": 10})


def test_real_weights_match_generate_and_refuse_an_empty_prompt():
    folder = pretrained("distilbert/distilgpt2")
    generator, stock = text_generation.load(Setup(folder)), Stock(folder, AutoModelForCausalLM)
    prompts = ["The harbour reopened on Monday after", "Hello", "One, two, three,"]
    params = {"max_new_tokens": 6}

    outputs = generator.predict(prompts, params)

    assert list(map(summary, outputs)) == [stock.generate(text, params) for text in prompts]
    with pytest.raises(InvalidInput, match="empty"):
        generator.predict([""], params)
