"""The short form of the chaos benchmark."""

import hashlib

from benchmarks.chaos import KINDS, digest_of, judge, run_chaos


def test_no_accepted_job_is_lost_whichever_process_dies_or_freezes(stack):
    faults, callers, recoveries = run_chaos(stack, jobs=2000, kills=len(KINDS) + 3, seed=1)

    assert faults == {}
    assert len(callers.inputs) == 2000
    assert recoveries.keys() == set(KINDS)


def test_the_judge_notices_each_kind_of_fault():
    def done(text, run="a"):
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return {"finished_at": "then", "status": "succeeded", "output": [digest, run]}

    seen = digest_of(done("x"))

    assert judge("x", seen, done("x")) is None
    assert judge("x", seen, {"code": "unknown_job"}) == judge("x", None, done("x")) == "lost"
    assert judge("x", seen, done("x", run="b")) == "changed outcomes"
    assert judge("y", seen, done("x")) == "wrong answers"
