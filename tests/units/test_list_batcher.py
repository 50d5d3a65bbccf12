"""Lists run in parts, beside other jobs. A row here is a number, and that many tokens long."""

from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from celeriac.errors import InvalidInput
from celeriac_workers.replica.list_batcher import ListBatcher
from celeriac_workers.replica.metered import run_to_end
from celeriac_workers.runtimes.base import Answer, Progress, Request
from celeriac_workers.runtimes.lists import ListPredictor, split_input

TOKENS, ROWS = 100, 8
UNREADABLE, FATAL = 13, 17


class Row(NamedTuple):
    length: int
    warnings: tuple = ()


class Multiplier(ListPredictor):
    def __init__(self):
        super().__init__(self._run, TOKENS)
        self.calls = []

    def _run(self, rows):
        self.calls.append(lengths := [row.length for row in rows])
        if FATAL in lengths:
            raise RuntimeError("fatal")
        return lengths

    def split(self, input, params):
        def read(item):
            if item == UNREADABLE:
                raise InvalidInput("Unreadable.")
            return Row(item)

        return split_input(input, read, lambda length: length * params.get("by", 1))


def start(**inputs):
    batcher = ListBatcher(model := Multiplier(), ROWS)
    batcher.join([Request(name, input, {}) for name, input in inputs.items()])
    return batcher, model


numbers = st.integers(1, 60)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(numbers | st.lists(numbers, min_size=1, max_size=20), max_size=12))
def test_each_job_gets_its_own_outputs_or_fails_alone(inputs):
    model = Multiplier()
    requests = [Request(str(n), input, {"by": n}) for n, input in enumerate(inputs)]

    results = sorted(run_to_end(ListBatcher(model, ROWS), requests), key=lambda it: int(it.id))

    for n, (input, result) in enumerate(zip(inputs, results, strict=True)):
        rows = input if isinstance(input, list) else [input]
        assert isinstance(result, Answer) == {UNREADABLE, FATAL}.isdisjoint(rows)
        if isinstance(result, Answer):
            assert result.output == ([it * n for it in rows] if rows is input else input * n)
            assert result.usage == (sum(rows), 0)
    assert all(len(call) <= ROWS for call in model.calls)


def test_a_long_list_runs_in_calls_of_about_the_limit_and_reports_progress():
    batcher, model = start(long=[25] * 40)

    assert batcher.step() == []

    assert model.calls == [[25] * 4]
    assert (batcher.progress(), batcher.progress()) == ([Progress("long", 0.1)], [])
    while not batcher.step():
        pass
    assert batcher.progress() == [Progress("long", 1)]


def test_short_jobs_pass_a_long_list_and_share_its_call():
    batcher, _ = start(long=[25] * 40)
    batcher.step()

    assert batcher.room() >= 2
    batcher.join([Request("one", 5, {}), Request("two", [5, 5], {})])

    assert {it.id: it.batch_size for it in batcher.step()} == {"one": 3, "two": 3}


def test_short_jobs_never_starve_a_long_list():
    batcher, _ = start(long=[25] * 40)
    ended = []

    for step in range(20):
        batcher.join([Request(f"{step} {n}", [25] * 3, {}) for n in range(batcher.room())])
        ended += [it.id for it in batcher.step()]

    assert "long" in ended


def test_a_replica_holds_few_long_lists_and_a_full_batch_of_single_rows():
    batcher, _ = start()
    rooms = []

    for input in ([25] * 40, 90):
        run_to_end(batcher, [Request(str(n), input, {}) for n in range(30)])
        rooms.append((batcher.room(), batcher.max_jobs))

    assert rooms == [(4, 1), (ROWS, ROWS)]


def test_a_dropped_list_takes_no_further_call():
    batcher, model = start(long=[25] * 40, other=[30] * 6)
    batcher.step()

    batcher.drop("long")

    assert [it.id for it in run_to_end(batcher, [])] == ["other"]
    assert not any(25 in call for call in model.calls[1:])
