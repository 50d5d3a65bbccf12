"""Forming calls, and finding the culprit of one that fails."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celeriac.errors import InvalidInput
from celeriac_workers.replica.batcher import Batcher, BrokenProcess
from celeriac_workers.replica.metered import run_to_end
from celeriac_workers.runtimes.base import Answer, Predictor, Request


class Sums(Predictor):
    """An input is a list of rows."""

    def __init__(self):
        self.calls = []
        self.is_broken = False

    def rows(self, input):
        return len(input)

    def predict(self, inputs, params):
        self.calls.append(inputs)
        self.is_broken |= ["break"] in inputs
        if self.is_broken or [0] in inputs:
            raise RuntimeError
        if [] in inputs:
            raise InvalidInput
        return [sum(rows) + params.get("add", 0) for rows in inputs]


def run(model, inputs, max_rows=32, adds=None):
    batcher = Batcher(model, max_rows)
    run_to_end(batcher, [Request("warm", [1], {})])
    adds = adds or [0] * len(inputs)
    requests = [Request(str(n), rows, {"add": adds[n]}) for n, rows in enumerate(inputs)]
    results = run_to_end(batcher, requests)
    assert sorted(result.id for result in results) == sorted(request.id for request in requests)
    by_id = {result.id: result.output for result in results if isinstance(result, Answer)}
    return [by_id.get(request.id) for request in requests]


def test_max_size_counts_rows():
    model = Sums()

    assert run(model, [[1] * 32] * 11) == [32] * 11
    assert max(sum(map(len, call)) for call in model.calls) == 32


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=3), st.integers(0, 2)), max_size=40),
    st.integers(1, 20),
)
def test_each_job_gets_what_it_would_get_alone(jobs, max_rows):
    outputs = run(Sums(), [rows for rows, _ in jobs], max_rows, [add for _, add in jobs])

    assert outputs == [None if rows in ([], [0]) else sum(rows) + add for rows, add in jobs]


def test_no_job_is_blamed_in_a_process_that_an_input_has_broken():
    with pytest.raises(BrokenProcess):
        run(Sums(), [[1], ["break"], [2]])
