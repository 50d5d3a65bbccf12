"""The real capture. tests/runtimes/test_graphs.py covers what lies around it."""

import logging

import pytest
import torch

from tests.runtimes.generation import Stock, assert_matches_stock, exactly, load, run
from tests.runtimes.tiny_checkpoints import FAMILIES, FUSED_DECODERS, save_generator, sentence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LENGTHS = [70, 9, 5, 40, 12, 7, 33, 20]
GRAPHS = {"cuda_graphs": True}
JOBS = [
    (sentence(3 + 12 * seed, seed), exactly(length, num_beams=beams))
    for beams in (1, 4)
    for seed, length in enumerate(LENGTHS)
]


@pytest.fixture(scope="module", params=FAMILIES + FUSED_DECODERS)
def folder(request, tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp(request.param), request.param)


def with_graphs(folder, dtype, caplog):
    caplog.set_level(logging.INFO, "celeriac_workers")
    engine = load(folder, "cuda", dtype, options=GRAPHS)
    assert "run as CUDA graphs" in caplog.text
    return engine


def test_graphs_match_generate_while_shapes_and_the_cache_change(folder, caplog):
    engine = with_graphs(folder, "float32", caplog)

    assert_matches_stock(engine, Stock(folder, device="cuda"), JOBS)
    assert "graphs are off" not in caplog.text


def test_graphs_serve_the_default_dtype(folder, caplog):
    answers = run(with_graphs(folder, "auto", caplog), JOBS)

    assert [answer.output["tokens"] for answer in answers] == LENGTHS * 2
    assert "graphs are off" not in caplog.text


def test_graphs_that_fail_their_check_at_load_give_way_to_eager_steps(folder, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)

    engine = load(folder, "cuda", "float32", options=GRAPHS)

    assert "graphs are off, and decode steps run eagerly: its output differs" in caplog.text
    assert_matches_stock(engine, Stock(folder, device="cuda"), JOBS[1:3])
