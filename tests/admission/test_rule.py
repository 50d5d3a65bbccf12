import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from celeriac._admission import allowance, refusal
from celeriac._cluster import ModelSpec
from celeriac._cost import Cost, Demand
from celeriac._eta import Backlog, Batch, Supply, queued_eta_s
from tests.admission.rehearsal import (
    GENERATOR,
    SIMULATED,
    Rehearsal,
    forced_length,
    free_length,
    same_length,
)
from tests.admission.strategies import demands, levels, situations

SPEC = ModelSpec("m", "python", max_jobs=50, max_bytes=4096)
CODES = {
    "max_jobs": "queue_full",
    "max_bytes": "queue_full",
    "redis_memory": "queue_full",
    "deadline": "deadline_unreachable",
    "running_deadlines": "deadline_unreachable",
}
deadlines = st.floats(0.01, 300)


@given(situations(), deadlines, demands)
def test_the_last_job_that_is_allowed_is_predicted_to_be_on_time(situation, deadline_s, demand):
    supply, backlog = situation
    backlog = Backlog(batches=backlog.batches if supply.cost.continuous else ())
    ahead = allowance(supply, backlog, deadline_s, demand).max_load - backlog.running

    if ahead >= 0:
        full = Backlog((0, ahead, 0), backlog.batches)
        margin = 0.15 * (0.45 if supply.cost.steps > 1 else 1)
        assert queued_eta_s(supply, full, ahead, demand) * (1 + margin) <= deadline_s * (1 + 1e-9)


@given(situations(), deadlines, deadlines, demands, levels)
def test_a_longer_deadline_is_refused_no_sooner(situation, deadline_s, more_s, demand, level):
    short = allowance(*situation, deadline_s, demand, level)

    assert allowance(*situation, deadline_s + more_s, demand, level).max_load >= short.max_load


def test_a_deadline_below_the_models_own_time_allows_no_company():
    assert allowance(Supply(SIMULATED, 4), Backlog(), 0.2).max_load == -1


def test_a_jobs_batch_is_priced_as_full():
    # Alone in its batch, the 65th job would be done after 0.88 s.
    assert allowance(Supply(SIMULATED, 1), Backlog(), 1).max_load == 63


def test_a_noisier_model_is_allowed_less():
    steady, noisy = (Supply(Cost(0.1, 0, 1, spread), 1) for spread in (0, 0.4))

    assert [allowance(supply, Backlog(), 3).max_load for supply in (steady, noisy)] == [25, 18]


def test_lows_share_is_kept_out_of_the_allowance():
    backlog = Backlog((0, 0, 10_000))

    assert allowance(Supply(SIMULATED, 1), backlog, 1, level=2).max_load == 59


def test_a_generators_job_limits_its_company_only_if_that_could_make_it_late():
    supply = Supply(replace(GENERATOR, lengths=(128,)), 1)

    assert allowance(supply, Backlog(), 2, demand=Demand(step_limit=64)).is_tight
    assert not allowance(supply, Backlog(), 2, demand=Demand(step_limit=8)).is_tight


def test_a_pipeline_fills_its_concurrency_if_a_run_fits_the_deadline():
    supply = Supply(Cost(2, 0, 100, continuous=True), 1)
    allowed = [allowance(supply, Backlog(), s, demand=Demand(step_limit=96)) for s in (2, 2.5, 5)]

    assert [one.max_load for one in allowed] == [-1, 99, 199]
    assert not any(one.is_tight for one in allowed)


@pytest.mark.parametrize(
    ("rehearsal", "load", "deadline_s", "of_accepted", "of_capacity"),
    [
        (Rehearsal(SIMULATED), 2, 1, 0.98, 0.9),
        (Rehearsal(SIMULATED), 10, 1, 0.98, 0.9),
        (Rehearsal(SIMULATED, replicas=2), 2, 0.5, 0.98, 0.8),
        (Rehearsal(Cost(0.002, 0.01, 32, spread=0.1)), 2, 0.1, 0.98, 0.9),
        (Rehearsal(GENERATOR, 1, forced_length), 2, 2, 0.95, 0.6),
        (Rehearsal(GENERATOR, 2, free_length), 2, 2, 0.95, 0.6),
        (Rehearsal(GENERATOR, 1, same_length), 10, 3, 0.95, 0.6),
        (Rehearsal(GENERATOR, 1, same_length), 2, 1, 0.95, 0.6),
    ],
)
def test_overload_leaves_accepted_jobs_on_time_and_the_model_busy(
    rehearsal, load, deadline_s, of_accepted, of_capacity
):
    jobs = rehearsal.run(load, seconds=20, deadline_s=deadline_s)

    on_time = sum(job.latency_s <= deadline_s for job in jobs)
    assert on_time >= of_accepted * len(jobs)
    assert on_time >= of_capacity * rehearsal.capacity * 18


@given(st.sampled_from(list(CODES)), situations(), deadlines)
def test_a_refusal_gives_its_limit_the_wait_and_a_time_to_retry(limit, situation, deadline_s):
    supply, backlog = situation

    refused = refusal(limit, SPEC, supply, backlog, backlog.ahead_of(2), deadline_s)

    assert (refused.code, refused.limit) == (CODES[limit], limit)
    assert refused.eta_s == round(queued_eta_s(supply, backlog, backlog.ahead_of(2)), 3)
    assert f"{refused.eta_s:,.3f} s" in str(refused)
    assert 0 < refused.retry_after_s <= 300


def test_a_late_job_is_told_to_return_when_the_excess_is_worked_off():
    backlog = Backlog((0, 19, 0), (Batch(1, age_s=0),))

    refused = refusal("deadline", SPEC, Supply(Cost(1, 0, 1), 1), backlog, 19, deadline_s=5)

    assert (refused.eta_s, refused.retry_after_s) == (21, 16)


def test_a_refusal_admits_to_knowing_no_wait():
    refused = refusal("max_jobs", SPEC, None, Backlog((0, 50, 0)), 50, None)

    assert refused.eta_s is None
    assert "50 jobs (queue.max_jobs). No wait can be predicted yet" in str(refused)
