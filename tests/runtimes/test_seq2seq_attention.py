import pytest
import torch

from celeriac_workers.runtimes.seq2seq.attention import Gathered, Sparse, View
from celeriac_workers.runtimes.seq2seq.cache import Cache, store

HEADS, HEAD_SIZE = 2, 8
PLACES = [[3, 3, 3, 3], [0, 4, 7, 9], [1, 7, 7, 7]]
LENGTHS = [1, 4, 2]


@pytest.mark.parametrize("kind", [Gathered, Sparse])
@pytest.mark.parametrize("group_size", [1, 3])
def test_a_row_attends_to_its_own_places_and_to_no_other(kind, group_size):
    torch.manual_seed(0)
    layer = torch.randn(2, HEADS, 10, HEAD_SIZE)
    layer[:, :, [2, 5, 6, 8]] = torch.nan
    queries = torch.randn(3 * group_size, HEADS, HEAD_SIZE)
    bias = torch.randn(HEADS, 3, 4)
    view = View(torch.tensor(PLACES), torch.tensor(LENGTHS), group_size, 0.5, bias)

    mixed = kind(view, layer)(queries.flatten(1), layer)

    for row, query in enumerate(queries):
        group = row // group_size
        keys, values = layer[:, :, PLACES[group][: LENGTHS[group]]]
        scores = 0.5 * (keys * query[:, None]).sum(-1) + bias[:, group, : LENGTHS[group]]
        expected = (scores.softmax(-1)[..., None] * values).sum(1)
        torch.testing.assert_close(mixed[row], expected.flatten())


@pytest.fixture
def cache():
    return Cache(1, HEADS, HEAD_SIZE, torch.float32, torch.device("cpu"))


def test_freed_places_are_used_again_before_the_cache_grows(cache):
    cache.reserve(6, budget_bytes=0)
    first, _ = cache.take(2), cache.take(3)
    cache.free(first)
    cache.reserve(3, budget_bytes=0)

    assert cache.take(3).tolist() == [0, 1, 5]
    assert cache.moves == 1


def test_a_cache_grows_within_its_budget_and_keeps_what_it_holds(cache):
    keys, values = torch.randn(2, 3, HEADS * HEAD_SIZE)
    cache.reserve(3, budget_bytes=0)
    store(cache.layers[0], torch.from_numpy(cache.take(3)), keys, values)
    before = cache.layers[0].clone()

    cache.reserve(5, budget_bytes=10 * cache.bytes_per_place)

    assert cache.layers[0].nbytes == 10 * cache.bytes_per_place
    assert torch.equal(cache.layers[0][:, :, :3], before)
