"""Everything about CUDA graphs but the capture itself, for which the work is simply run again."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from celeriac.errors import ConfigError
from celeriac_workers.runtimes import seq2seq
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.seq2seq.graphs import bucket, checked_graphs
from tests.runtimes.generation import Stock, assemble, assert_matches_stock, exactly, run
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import FAMILIES, save_seq2seq, sentence

JOBS = [
    (sentence(3), exactly(36)),
    (sentence(70), {"max_new_tokens": 6, "num_beams": 4}),
    *((sentence(9, seed), exactly(5 + seed, num_beams=2)) for seed in range(4)),
    (sentence(40), {"max_new_tokens": 8, "do_sample": True, "seed": 1, "num_return_sequences": 3}),
]


class Operations(TorchDispatchMode):
    """Records the operators that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result


def capture_operators(work):
    """As a graph does, the replay repeats operators on the same tensors, and runs no Python."""
    with Operations() as recorded:
        work()

    def replay():
        for operator, args, kwargs, result in recorded.calls:
            assert isinstance(result, torch.Tensor | list | tuple), "reads from the device"
            again = operator(*args, **kwargs)
            pairs = (
                [(result, again)] if torch.is_tensor(result) else zip(result, again, strict=True)
            )
            for old, new in pairs:
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    return replay


def with_graphs(folder, capture):
    return assemble(folder, decoder=lambda network: checked_graphs(network, lambda: capture))[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seq2seq(tmp_path_factory.mktemp("pegasus"), "pegasus")


def test_buckets_are_powers_of_two_from_a_floor():
    assert [bucket(count, least=4) for count in (1, 4, 5, 8, 9, 1000)] == [4, 4, 8, 8, 16, 1024]


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_match_generate_while_shapes_and_the_cache_change(tmp_path, family, caplog):
    folder = save_seq2seq(tmp_path, family)

    assert_matches_stock(with_graphs(folder, capture_operators), Stock(folder), JOBS)
    assert "graphs are off" not in caplog.text


def test_a_shape_is_captured_once(folder):
    captured = []
    engine = with_graphs(folder, lambda work: captured.append(work) or work)
    captured.clear()

    for length in (30, 20, 10):
        run(engine, [(sentence(length), exactly(40))])

    assert len(captured) == 2  # Up to 32 positions, and up to 64.


def refuse(work):
    raise RuntimeError("operation not permitted when stream is capturing")


def stale(work):
    work()
    return lambda: None


@pytest.mark.parametrize(("capture", "cause"), [(refuse, "not permitted"), (stale, "differ")])
def test_graphs_that_fail_their_check_at_load_give_way_to_eager_steps(
    folder, capture, cause, caplog
):
    engine = with_graphs(folder, capture)

    assert cause in caplog.text
    assert_matches_stock(engine, Stock(folder), JOBS[1:3])


def test_a_capture_that_fails_later_costs_no_job(folder, caplog):
    captures = iter([lambda work: work] * 2 + [refuse])
    engine = with_graphs(folder, lambda work: next(captures)(work))

    assert_matches_stock(engine, Stock(folder), JOBS[:1])
    assert caplog.text.count("graphs are off") == 1


def test_the_option_is_ignored_with_a_warning_on_a_cpu(folder, caplog):
    engine = seq2seq.load(Setup(folder, options={"cuda_graphs": True}))

    assert "cuda_graphs is ignored" in caplog.text
    assert_matches_stock(engine, Stock(folder), JOBS[1:2])


def test_a_misspelt_option_gets_the_right_spelling(folder):
    with pytest.raises(ConfigError, match="Did you mean 'cuda_graphs'"):
        seq2seq.load(Setup(folder, options={"cuda_graph": True}))
