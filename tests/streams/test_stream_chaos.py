"""The short form of the chaos benchmark for streams."""

from benchmarks.stream_chaos import FAULTS, judge, run_chaos


def test_every_reader_gets_its_output_once_whichever_process_dies(stack):
    # Each new replica takes seconds to import torch, so only the benchmark kills workers too.
    kinds = ("replica", "gateway", "redis")
    faults, readers, is_same = run_chaos(stack, 52, 3, seed=1, tokens=30, workers=1, kinds=kinds)

    assert faults == {}
    assert len(readers.readings) == 52
    assert readers.reconnections > 0
    # Another batch may round differently, and so very rarely draw another token.
    assert sum(is_same.values()) > 0.8 * len(is_same)


def test_the_judge_notices_each_kind_of_fault():
    good = {"text": "a", "restarts": 0, "output": {"text": "a"}, "has_schema": False}
    faults = [{"output": None}, {"restarts": 1}, {"text": "aa"}, {"has_schema": True}]

    assert judge([good, *(good | fault for fault in faults)]) == dict.fromkeys(FAULTS, 1)
