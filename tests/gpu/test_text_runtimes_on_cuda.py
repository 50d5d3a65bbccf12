"""The transformer runtimes on a GPU. These need torch, transformers and pytest, and no download."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from celeriac_workers.runtimes import embedding, seq2seq, text_classification, text_generation
from celeriac_workers.runtimes.base import Answer, Setup
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from tests.runtimes.generation import Stock, assert_matches_stock, run, summary
from tests.runtimes.tiny_checkpoints import FAMILIES, save_encoder, save_seq2seq, sentence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
SETTINGS = [
    {},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 8},
    {"num_beams": 4, "length_penalty": 2.0, "num_return_sequences": 2},
    {"do_sample": True, "seed": 1, "top_p": 0.9},
    {"suppress_tokens": [8, 9]},
]
JOBS = [
    (sentence(length), params | {"max_new_tokens": 14})
    for length in (3, 60, 17)
    for params in SETTINGS
]
TEXTS = [sentence(length) for length in (9, 2, 70, 5)]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_seq2seq(tmp_path_factory.mktemp(request.param), request.param)


def test_float32_matches_generate_with_jobs_joining_mid_run(folder):
    engine = seq2seq.load(Setup(folder, DEVICE, "float32"))

    assert_matches_stock(engine, Stock(folder, device=DEVICE), JOBS)


def test_the_default_dtype_is_bfloat16_where_the_gpu_has_it(folder):
    has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)

    model = load_checkpoint(Setup(folder, DEVICE), AutoModel).model

    assert model.dtype == (torch.bfloat16 if has_bfloat16 else torch.float32)


def test_the_default_dtype_answers_every_kind_of_job_and_mostly_agrees(folder):
    stock = Stock(folder, device=DEVICE)
    short = [(sentence(9, seed), {"max_new_tokens": 2}) for seed in range(12)]

    outputs = [summary(it.output) for it in run(seq2seq.load(Setup(folder, DEVICE)), short + JOBS)]

    assert sum(it == stock.generate(*job) for it, job in zip(outputs, short, strict=False)) >= 8


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["eager", "graphs"])
def test_running_out_of_gpu_memory_costs_no_job(folder, options):
    engine = seq2seq.load(Setup(folder, DEVICE, "float32", 256, options))
    job = (sentence(100), {"num_beams": 16, "min_new_tokens": 64, "max_new_tokens": 64})
    run(engine, [job])
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (48 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        results = run(engine, [job] * 256, joins_per_step=256)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert all(isinstance(result, Answer) for result in results)
    assert 1 < max(result.batch_size for result in results) < 256


@pytest.mark.parametrize(
    ("runtime", "model_class", "model_type", "params"),
    [
        (embedding, AutoModel, "bert", {}),
        (text_classification, AutoModelForSequenceClassification, "bert", {}),
        (text_generation, AutoModelForCausalLM, "gpt2", {"max_new_tokens": 8}),
    ],
    ids=["embedding", "text-classification", "text-generation"],
)
def test_a_predictor_agrees_with_the_cpu(tmp_path, runtime, model_class, model_type, params):
    save_encoder(tmp_path, model_class, model_type)
    expected = runtime.load(Setup(tmp_path)).predict(TEXTS, params)

    outputs = runtime.load(Setup(tmp_path, DEVICE, "float32")).predict(TEXTS, params)

    assert outputs == [pytest.approx(output, abs=1e-3) for output in expected]
