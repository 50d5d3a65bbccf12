import torch

from celeriac_workers.runtimes.seq2seq.attention import Reach, attend, cheapest_reach


def test_only_slots_much_longer_than_the_rest_get_a_call_of_their_own():
    assert cheapest_reach([40, 44, 42, 41], call_cost=20) == Reach(44, [])
    assert cheapest_reach([40, 500, 42, 41], call_cost=20) == Reach(42, [(1, 500)])


def test_reading_long_slots_apart_changes_no_result():
    lengths = [3, 40, 5, 22]
    queries, cache = torch.randn(4, 2, 3, 8), torch.randn(2, 4, 2, 40, 8)
    hidden = torch.arange(40) >= torch.tensor(lengths)[:, None, None, None]
    bias = torch.randn(4, 2, 1, 40).masked_fill(hidden, -torch.inf)
    reach = cheapest_reach(lengths, call_cost=1)

    apart = attend(queries, cache, bias, reach, scale=0.5)

    assert len(reach.long_slots) == 2
    torch.testing.assert_close(apart, attend(queries, cache, bias, Reach(40), scale=0.5))
