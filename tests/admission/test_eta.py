from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from celeriac._cluster import Cluster, ModelInfo, ReplicaInfo
from celeriac._cost import AVERAGE_JOB, Cost, Demand
from celeriac._eta import Backlog, Batch, Supply, queued_eta_s, running_eta_s
from tests.admission.rehearsal import GENERATOR, SIMULATED, Rehearsal, forced_length, free_length
from tests.admission.strategies import demands, levels, situations, with_more

ROUNDING = 1e-9


def newcomer_eta_s(supply, backlog, level=2, demand=AVERAGE_JOB):
    return queued_eta_s(supply, backlog, backlog.ahead_of(level), demand, level)


def test_a_job_waits_for_the_running_batch_and_the_full_ones_ahead():
    backlog = Backlog((0, 96, 0), (Batch(32, age_s=0.1),))

    eta_s = queued_eta_s(Supply(SIMULATED, 1), backlog, position=70)

    assert eta_s == pytest.approx(0.214 + 3 * 0.314)


def test_a_lone_job_waits_for_its_batch_to_gather():
    assert newcomer_eta_s(Supply(Cost(0.1, 0, 8, gather_s=2), 1), Backlog()) == pytest.approx(2.1)


@given(situations(), levels, st.integers(1, 200), demands)
def test_a_longer_queue_never_shortens_the_eta(situation, level, more, demand):
    supply, backlog = situation

    before = newcomer_eta_s(supply, backlog, level, demand)
    after = newcomer_eta_s(supply, with_more(backlog, level, more), level, demand)

    assert 0 < before <= after + ROUNDING


@given(situations(), levels, st.integers(1, 8), demands)
def test_more_replicas_never_lengthen_the_eta(situation, level, more, demand):
    supply, backlog = situation

    before = newcomer_eta_s(supply, backlog, level, demand)
    after = newcomer_eta_s(Supply(supply.cost, supply.replicas + more), backlog, level, demand)

    assert after <= before + ROUNDING


@given(situations(), st.floats(0, 100), st.floats(0, 100))
def test_a_running_jobs_eta_counts_down_to_zero(situation, elapsed_s, later_s):
    supply, backlog = situation
    supply = Supply(replace(supply.cost, lengths=supply.cost.lengths[:1]), supply.replicas)
    before = running_eta_s(supply, backlog, 1, elapsed_s)

    assert running_eta_s(supply, backlog, 1, elapsed_s + later_s) == pytest.approx(
        max(0, before - later_s), abs=1e-6
    )


def test_a_job_that_has_outlasted_the_short_answers_is_expected_to_write_a_long_one():
    supply = Supply(Cost(1, 0, 8, continuous=True, lengths=(10, 10, 10, 100)), 1)

    assert [running_eta_s(supply, Backlog(), 1, s) for s in (4, 20, 200)] == [6, 80, 0]


@given(st.tuples(*[st.integers(0, 200)] * 3), levels, st.data())
def test_a_jobs_turn_follows_the_shares_of_the_priorities(queued, level, data):
    backlog = with_more(Backlog(queued), level, 1)
    rank = data.draw(st.integers(0, backlog.queued[level - 1] - 1))
    left, order = dict(enumerate(backlog.queued, 1)), []
    while any(left.values()):
        preference = {9: (2, 1, 3), 19: (3, 2, 1)}.get(len(order) % 20, (1, 2, 3))
        order.append(next(candidate for candidate in preference if left[candidate]))
        left[order[-1]] -= 1
    turn = [n for n, claimed in enumerate(order) if claimed == level][rank]

    predicted = backlog.claimed_before(backlog.ahead_of(level - 1) + rank, level)

    assert predicted >= turn
    if level != 2:
        assert predicted <= 1.06 * turn + 1


def shared_eta_s(rivals_replicas, rivals_jobs):
    """Two replicas serve `ours`, and these replicas serve `rival`."""
    ready = ModelInfo("ready", cost=Cost(1, 0, 10))
    hosts = {"ours": {0, 1}, "rival": rivals_replicas}
    replicas = [
        ReplicaInfo(str(n), "w", n, "cpu", {model: ready for model in hosts if n in hosts[model]})
        for n in range(3)
    ]
    backlogs = {"ours": Backlog((0, 199, 0)), "rival": Backlog((0, rivals_jobs, 0))}
    return newcomer_eta_s(Cluster((), replicas, backlogs).supply("ours"), backlogs["ours"])


def test_only_a_busy_model_on_the_same_replicas_adds_to_the_eta():
    assert shared_eta_s({0, 1}, 0) == shared_eta_s({2}, 1000) == 10
    assert shared_eta_s({0, 1}, 40) == 12
    assert shared_eta_s({0}, 1000) == 15
    assert shared_eta_s({0, 1}, 1000) == 20


def test_a_pipeline_takes_its_run_time_whatever_its_params_say_of_tokens():
    supply = Supply(Cost(2, 0, 100, continuous=True), 1)

    assert (
        newcomer_eta_s(supply, Backlog((0, 0, 0), (Batch(50, 0),)), demand=Demand(step_limit=96))
        == 2
    )
    assert newcomer_eta_s(supply, Backlog((0, 299, 0), (Batch(100, 0),))) == 8


@pytest.mark.parametrize(
    "rehearsal",
    [
        Rehearsal(SIMULATED, replicas=2),
        Rehearsal(GENERATOR, 1, forced_length),
        Rehearsal(GENERATOR, 2, free_length),
    ],
)
def test_under_a_steady_backlog_the_median_error_is_below_10_percent(rehearsal):
    """Free lengths alone, which nothing can foresee, make about 7%."""
    jobs = rehearsal.run(load=2, seconds=30, max_jobs=128 * len(rehearsal.replicas))

    assert median(abs(job.eta_s / job.latency_s - 1) for job in jobs) < 0.1
