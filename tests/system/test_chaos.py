"""The short form of the chaos benchmark."""

import hashlib

from benchmarks.chaos import KINDS, judge, run_chaos


def test_no_accepted_job_is_lost_whichever_process_dies_or_freezes(stack):
    faults, outcomes, recoveries = run_chaos(stack, jobs=2000, kills=len(KINDS) + 3, seed=1)

    assert faults == {}
    assert len(outcomes) == 2000
    assert recoveries.keys() == set(KINDS)


def test_the_judge_notices_each_kind_of_fault():
    def done(text, run="a"):
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return {"finished_at": "then", "status": "succeeded", "output": [digest, run]}

    inputs = {name: name for name in ("good", "lost", "wrong", "changed")}
    first = {
        "good": done("good"),
        "lost": done("lost"),
        "wrong": done("x"),
        "changed": done("changed"),
    }
    last = first | {"lost": {"code": "unknown_job"}, "changed": done("changed", run="b")}

    assert judge(inputs, first, last) == {"lost": 1, "wrong answers": 1, "changed outcomes": 1}
