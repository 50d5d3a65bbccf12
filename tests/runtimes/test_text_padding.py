from hypothesis import given
from hypothesis import strategies as st

from celeriac_workers.runtimes.text.padding import BatchLimits, batches_by_length

LIMITS = BatchLimits(tokens=200, padding=20)


def test_similar_lengths_share_a_batch():
    assert batches_by_length([90, 8, 300, 10, 95], LIMITS) == [[1, 3], [0, 4], [2]]


@given(st.lists(st.integers(1, 250)))
def test_every_sequence_is_in_one_batch_and_shared_batches_keep_the_limits(lengths):
    batches = batches_by_length(lengths, LIMITS)

    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in (batch for batch in batches if len(batch) > 1):
        padded = len(batch) * max(lengths[index] for index in batch)
        assert padded <= LIMITS.tokens
        assert padded - sum(lengths[index] for index in batch) <= LIMITS.padding
