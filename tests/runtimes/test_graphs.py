"""Everything about CUDA graphs but the capture itself, for which the work is simply run again."""

import pytest

from celeriac.errors import ConfigError
from celeriac_workers.runtimes.generation.graphs import Graphs, bucket
from tests.runtimes.generation import Stock, assert_matches_stock, exactly, load, rebuilt, run
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_generator, sentence

JOBS = [
    (sentence(3), exactly(36)),
    (sentence(70), {"max_new_tokens": 6, "num_beams": 8}),
    *((sentence(9, seed), exactly(5 + seed, num_beams=2)) for seed in range(4)),
]


def with_graphs(folder, capture, slots=1 << 16):
    engine = load(folder)
    graphs = Graphs(engine._network, lambda: capture)
    return rebuilt(engine, slots, around=lambda _: graphs.forward)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("pegasus"), "pegasus")


def test_buckets_are_powers_of_two_from_a_floor():
    assert [bucket(count, least=4) for count in (1, 4, 5, 8, 9, 1000)] == [4, 4, 8, 8, 16, 1024]


@pytest.mark.parametrize("family", ["t5", "pegasus", "llama"])
def test_replayed_steps_match_generate_while_shapes_and_the_cache_change(
    tmp_path, family, caplog, monkeypatch
):
    monkeypatch.setattr("celeriac_workers.runtimes.generation.graphs.FEWEST_SLOTS", 8)
    folder = save_generator(tmp_path, family)

    assert_matches_stock(with_graphs(folder, lambda work: work, slots=400), Stock(folder), JOBS)
    assert "graphs are off" not in caplog.text


def test_one_graph_serves_every_length_and_beams_beside_greedy_rows(folder):
    captured = []
    engine = with_graphs(folder, lambda work: captured.append(work) or work)

    for length in (100, 20, 3):
        run(engine, [(sentence(length), exactly(40)), (sentence(5), exactly(9, num_beams=3))])

    assert len(captured) == 1


def test_a_capture_that_fails_costs_no_job(folder, caplog):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    captures = iter([lambda work: work, refuse])
    engine = with_graphs(folder, lambda work: next(captures)(work))

    assert_matches_stock(engine, Stock(folder), JOBS[:1])
    assert_matches_stock(engine, Stock(folder), JOBS)
    assert caplog.text.count("graphs are off") == 1


def test_the_option_is_ignored_with_a_warning_on_a_cpu(folder, caplog):
    engine = load(folder, options={"cuda_graphs": True})

    assert "cuda_graphs is ignored" in caplog.text
    assert_matches_stock(engine, Stock(folder), JOBS[1:2])


def test_a_misspelt_option_gets_the_right_spelling(folder):
    with pytest.raises(ConfigError, match="Did you mean 'cuda_graphs'"):
        load(folder, options={"cuda_graph": True})
