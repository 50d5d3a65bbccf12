"""The transformer runtimes on a GPU. These need torch, transformers and pytest, and no download."""

import logging

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from celeriac_workers.runtimes.base import Answer, Setup
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from tests.runtimes.generation import (
    Stock,
    assert_matches_stock,
    load,
    outputs,
    rebuilt,
    run,
    summary,
)
from tests.runtimes.tiny_checkpoints import FAMILIES, save_encoder, save_generator, sentence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
SETTINGS = [
    {},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 8},
    {"num_beams": 4, "length_penalty": 2.0, "num_return_sequences": 2},
    {"suppress_tokens": [8, 9]},
]
JOBS = [
    (sentence(length), params | {"max_new_tokens": 14})
    for length in (3, 60, 17)
    for params in SETTINGS
]
TEXTS = [sentence(length) for length in (9, 2, 70, 5)]


@pytest.fixture(scope="module", params=[*FAMILIES, "llama", "gemma3_text"])
def folder(request, tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp(request.param), request.param)


def test_float32_matches_generate_with_jobs_joining_mid_run(folder, caplog):
    caplog.set_level(logging.INFO, "celeriac_workers")
    engine = load(folder, DEVICE, "float32")

    assert "runs on torch's operators and the Triton attention kernel" in caplog.text
    assert_matches_stock(engine, Stock(folder, device=DEVICE), JOBS)


def test_a_kernel_that_fails_its_check_gives_way_to_torch(folder, caplog, monkeypatch):
    monkeypatch.setattr("celeriac_workers.kernels.gpu._attend", None)

    engine = load(folder, DEVICE, "float32")

    assert "can't run on torch's operators and the Triton attention kernel" in caplog.text
    assert_matches_stock(engine, Stock(folder, device=DEVICE), JOBS)


def test_sampling_penalties_and_logprobs_give_what_the_cpu_gives(folder):
    settings = [
        {"do_sample": True, "seed": 1, "top_p": 0.9, "top_k": 0},
        {"do_sample": True, "seed": 2, "min_p": 0.1, "num_return_sequences": 3},
        {"do_sample": True, "seed": 3, "num_beams": 2},
        {"frequency_penalty": 1, "logit_bias": {"9": 3}, "stop": "w9", "logprobs": 2},
    ]
    jobs = [(sentence(9), params | {"max_new_tokens": 10}) for params in settings]

    on_gpu, on_cpu = (outputs(load(folder, it, "float32"), jobs) for it in (DEVICE, "cpu"))

    assert list(map(summary, on_gpu)) == list(map(summary, on_cpu))


def test_the_default_dtype_is_bfloat16_where_the_gpu_has_it(folder):
    has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)

    model = load_checkpoint(Setup(folder, DEVICE), AutoModel).model

    assert model.dtype == (torch.bfloat16 if has_bfloat16 else torch.float32)


def test_the_default_dtype_answers_every_kind_of_job_and_mostly_agrees(folder):
    stock = Stock(folder, device=DEVICE)
    short = [(sentence(9, seed), {"max_new_tokens": 2}) for seed in range(12)]

    texts = list(map(summary, outputs(load(folder, DEVICE), short + JOBS)))

    assert sum(it == stock.generate(*job) for it, job in zip(texts, short, strict=False)) >= 8


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["eager", "graphs"])
def test_running_out_of_gpu_memory_costs_no_job(folder, options):
    engine = load(folder, DEVICE, "float32", options=options)
    job = (sentence(60), {"num_beams": 16, "min_new_tokens": 64, "max_new_tokens": 64})
    run(engine, [job])
    forward = engine._forward
    engine = rebuilt(engine, 1 << 22, 256, lambda _: forward)  # Its pool is not yet allocated.
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (48 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        results = run(engine, [job] * 256, joins_per_step=256)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert all(isinstance(result, Answer) for result in results)
    assert 1 < max(result.batch_size for result in results) < 256


@pytest.mark.parametrize("name", ["embedding", "text_classification"])
def test_a_predictor_agrees_with_the_cpu(tmp_path, name):
    # The embedding runtime also needs sentence-transformers.
    runtime = pytest.importorskip(f"celeriac_workers.runtimes.{name}", exc_type=ModuleNotFoundError)
    save_encoder(tmp_path, AutoModelForSequenceClassification)
    expected = runtime.load(Setup(tmp_path)).predict(TEXTS, {})

    actual = runtime.load(Setup(tmp_path, DEVICE, "float32")).predict(TEXTS, {})

    assert [it.output for it in actual] == [pytest.approx(it.output, abs=1e-3) for it in expected]
