"""The real capture. tests/runtimes/test_seq2seq_graphs.py covers what lies around it."""

import logging

import pytest
import torch

from celeriac_workers.runtimes import seq2seq
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.generation import Stock, assert_matches_stock, exactly, run
from tests.runtimes.tiny_checkpoints import FAMILIES, save_seq2seq, sentence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LENGTHS = [70, 9, 5, 40, 12, 7, 33, 20]
JOBS = [
    (sentence(3 + 15 * seed, seed), exactly(length, num_beams=beams))
    for beams in (1, 4)
    for seed, length in enumerate(LENGTHS)
]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_seq2seq(tmp_path_factory.mktemp(request.param), request.param)


def load(folder, dtype, caplog):
    caplog.set_level(logging.INFO, "celeriac_workers")
    engine = seq2seq.load(Setup(folder, "cuda", dtype, options={"cuda_graphs": True}))
    assert "run as CUDA graphs" in caplog.text
    return engine


def test_graphs_match_generate_while_shapes_and_the_cache_change(folder, caplog):
    engine = load(folder, "float32", caplog)

    assert_matches_stock(engine, Stock(folder, device="cuda"), JOBS)
    assert "graphs are off" not in caplog.text


def test_graphs_serve_the_default_dtype(folder, caplog):
    answers = run(load(folder, "auto", caplog), JOBS)

    assert [answer.output["tokens"] for answer in answers] == LENGTHS * 2
    assert "graphs are off" not in caplog.text
