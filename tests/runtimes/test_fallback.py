"""Models that the engine can't run go through `generate`, and the log says why."""

from dataclasses import replace

import pytest
import torch

from celeriac.errors import InvalidInput
from celeriac_workers.kernels import library
from celeriac_workers.kernels.cpu import CpuBackend
from celeriac_workers.runtimes.base import Engine, Predictor
from celeriac_workers.runtimes.networks.stand_ins import KernelLinear
from tests.runtimes.generation import Stock, assert_matches_stock, exactly, load, summary
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import (
    DECODER_CONFIGS,
    SEQ2SEQ_CONFIGS,
    save_generator,
    sentence,
)

PROMPTS = [sentence(length, seed) for seed, length in enumerate((9, 2, 14, 9))]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 64,
}
LLAMA_4 = {"no_rope_layers": [0, 0], "head_dim": 8, "num_key_value_heads": 2, "moe_layers": []}
needs_kernels = pytest.mark.skipif(not library.available(), reason="needs the CPU kernels")


@pytest.fixture(scope="module", params=["bloom", "marian"])
def folder(request, tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def generator(folder):
    return load(folder)


def predict(generator, prompts, params):
    return [summary(it.output) for it in generator.predict(prompts, params)]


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
    stock = Stock(folder)

    assert predict(generator, PROMPTS, params) == [stock.generate(it, params) for it in PROMPTS]


def test_a_seeded_job_does_not_make_later_ones_repeat(generator):
    params = exactly(12, do_sample=True, temperature=5)
    texts = set()
    for _ in range(2):
        generator.predict(PROMPTS[:1], params | {"seed": 1})
        texts.add(generator.predict(PROMPTS[:1], params)[0].output["text"])

    assert len(texts) == 2


def test_mixed_lengths_share_a_call_under_a_checkpoints_repetition_penalty(tmp_path, monkeypatch):
    folder = save_generator(tmp_path, "bloom", repetition_penalty=1.4)
    generator, stock, calls = load(folder), Stock(folder), []
    generate = generator._model.generate
    monkeypatch.setattr(
        generator._model, "generate", lambda **it: calls.append(1) or generate(**it)
    )
    prompts, params = [sentence(1 + seed, seed) for seed in range(16)], {"max_new_tokens": 12}

    outputs = generator.predict(prompts, params)

    assert len(calls) == 1
    assert [summary(it.output) for it in outputs] == [stock.generate(it, params) for it in prompts]
    assert [it.usage for it in outputs] == [
        (2 + n, it.output["tokens"]) for n, it in enumerate(outputs)
    ]


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_a_recurrent_model_does_not_read_its_neighbours_padding(tmp_path, monkeypatch, penalty):
    config = {"block_types": ["recurrent", "attention"], "lru_width": 32, "head_dim": 8}
    monkeypatch.setitem(DECODER_CONFIGS, "recurrent_gemma", config)
    folder = save_generator(tmp_path, "recurrent_gemma")
    generator, params = load(folder), exactly(6, repetition_penalty=penalty, logprobs=True)
    prompts = [sentence(length) for length in (50, 3, 25)]

    together = generator.predict(prompts, params)

    alone = [generator.predict([prompt], params)[0] for prompt in prompts]
    assert together == alone


def test_a_translator_may_write_in_a_smaller_vocabulary_than_it_reads(tmp_path, monkeypatch):
    apart = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 20}
    monkeypatch.setitem(SEQ2SEQ_CONFIGS, "marian", SEQ2SEQ_CONFIGS["marian"] | apart)
    folder = save_generator(tmp_path, "marian")
    generator, expected = load(folder), Stock(folder).generate(PROMPTS[0], exactly(6))

    assert predict(generator, PROMPTS[:1], exactly(6)) == [expected]
    with pytest.raises(InvalidInput, match="token ids below 20"):
        generator.predict(PROMPTS[:1], {"logit_bias": {"20": 1}})


def test_a_job_can_turn_off_one_of_the_checkpoints_rarer_settings(tmp_path):
    folder = save_generator(tmp_path, "marian", encoder_repetition_penalty=9.0)
    generator, stock = load(folder), Stock(folder)
    settings = [exactly(9), exactly(9, encoder_repetition_penalty=1.0)]

    on, off = (predict(generator, PROMPTS[:1], params)[0] for params in settings)

    assert [on, off] == [stock.generate(PROMPTS[0], params) for params in settings]
    assert on != off


@pytest.mark.parametrize(
    ("model_type", "config", "settings", "reason"),
    [
        ("bloom", {}, {}, "it doesn't use transformers' attention interface"),
        ("gemma2", {}, {}, "there is no kernel for its capped scores"),
        ("phi3", {"rope_parameters": LONGROPE}, {}, "its rotary embedding changes"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, {}, "conv"),
        ("llama", {}, {"guidance_scale": 1.5}, "its generation_config.json sets guidance_scale"),
        ("llama", {"sliding_window": 30}, {}, "its sliding window"),
        ("llama4_text", LLAMA_4, {}, "takes positions from transformers' own cache"),
        ("marian", None, {}, "it is not a plain T5, BART or Pegasus"),
    ],
)
def test_the_log_says_why_a_model_falls_back(
    tmp_path, caplog, monkeypatch, model_type, config, settings, reason
):
    if config:
        monkeypatch.setitem(DECODER_CONFIGS, model_type, config)
    folder = save_generator(tmp_path, model_type, **settings)

    generator = load(folder)

    assert isinstance(generator, Predictor)
    assert reason in caplog.text
    expected = Stock(folder).generate(PROMPTS[0], exactly(6))
    assert predict(generator, PROMPTS[:1], exactly(6)) == [expected]


def test_an_activation_without_a_kernel_still_batches_continuously(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(DECODER_CONFIGS, "llama", {"hidden_act": "mish"})
    folder = save_generator(tmp_path, "llama")

    engine = load(folder)

    assert isinstance(engine, Engine)
    assert "no kernel for the activation mish" in caplog.text
    assert_matches_stock(engine, Stock(folder), [(prompt, exactly(6)) for prompt in PROMPTS])


@needs_kernels
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_kernels_that_disagree_with_the_stock_model_give_way_to_torch(
    tmp_path, family, caplog, monkeypatch
):
    def linear(backend, dense, linear=CpuBackend.linear):
        return linear(backend, replace(dense, weight=dense.weight * 1.02))

    monkeypatch.setattr(CpuBackend, "linear", linear)
    folder = save_generator(tmp_path, family)

    engine = load(folder)

    assert "kernels, in float32: its output differs from transformers'" in caplog.text
    assert_matches_stock(engine, Stock(folder), [(prompt, exactly(6)) for prompt in PROMPTS])


@needs_kernels
def test_a_stock_model_gets_the_linear_kernel_unless_its_output_changes(
    folder, caplog, monkeypatch
):
    assert isinstance(load(folder)._model.get_output_embeddings(), KernelLinear)

    forward = KernelLinear.forward
    monkeypatch.setattr(KernelLinear, "forward", lambda *arguments: forward(*arguments) * 1.01)
    model = load(folder)._model

    assert not any(isinstance(module, KernelLinear) for module in model.modules())
    assert isinstance(model.get_output_embeddings(), torch.nn.Linear)
    assert "linear layers stay torch's own" in caplog.text
