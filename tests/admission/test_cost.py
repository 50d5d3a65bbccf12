import random
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celeriac._cost import Cost, Demand, mean_cost
from celeriac._meter import Meter
from celeriac_workers.replica import metered
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.replica.metered import Metered, run_to_end
from tests.admission.clockwork import Clock, SlowGenerator, SlowPredictor, SlowReader, requests


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(metered, "time", clock := Clock())
    return clock


def lengths_of(cost, limit=None, params=0):
    return set(cost.price(Demand(None, limit, params)).lengths)


def generator_cost(jobs, running=()):
    """After these jobs, each a `Demand` and the steps that it took."""
    meter = Meter(True)
    meter.add_step(1, 0.01)
    for demand, steps in jobs:
        meter.add_job(demand, steps)
    return meter.cost(32, running=running)


def feed(meter, sizes, fixed_s, per_job_s):
    for size in sizes:
        meter.add_step(size, fixed_s + per_job_s * size)
    return meter.cost(32)


@given(st.floats(0.001, 2), st.floats(0, 0.2), st.integers(0, 100))
def test_the_meter_finds_the_fixed_and_the_per_job_cost(fixed_s, per_job_s, seed):
    cost = feed(Meter(False), random.Random(seed).choices(range(1, 33), k=60), fixed_s, per_job_s)

    for size in (1, 32):
        assert cost.step_s(size) == pytest.approx(fixed_s + per_job_s * size, rel=0.02)
    assert cost.spread < 0.02


@given(st.lists(st.tuples(st.integers(1, 1000), st.floats(0, 100)), min_size=1))
def test_no_timings_make_a_cost_negative(steps):
    meter = Meter(False)
    for jobs, seconds in steps:
        meter.add_step(jobs, seconds)
    cost = meter.cost(32)

    assert min(cost.fixed_s, cost.per_job_s) >= 0
    assert 0 <= cost.spread <= 1


@given(st.floats(0.3, 10), st.integers(1, 32))
def test_the_meter_follows_drift(factor, size):
    meter = Meter(False)
    feed(meter, [1, 32, size] * 100, 0.25, 0.002)

    cost = feed(meter, [size] * 50, 0.25 * factor, 0.002 * factor)

    assert cost.step_s(size) == pytest.approx(factor * (0.25 + 0.002 * size), rel=0.05)


def test_noise_shows_as_spread():
    meter, rng = Meter(False), random.Random(0)
    for _ in range(200):
        meter.add_step(8, rng.uniform(0.6, 1.4))

    assert 0.1 < meter.cost(32).spread < 0.3


def test_one_stall_does_not_make_large_batches_look_slow_for_ever():
    meter = Meter(False)
    feed(meter, [1] * 20, 0.25, 0)
    meter.add_step(2, 10)
    assert meter.cost(32).step_s(32) > 5

    assert feed(meter, [1] * 300, 0.25, 0).step_s(32) < 0.35


def test_unlike_replicas_keep_their_joint_capacity():
    cost = mean_cost([Cost(0.1, 0, 10), Cost(1.0, 0, 10)])

    assert 2 * 10 / cost.step_s(10) == pytest.approx(100 + 10)


def test_a_batchers_first_call_is_left_out(clock):
    engine = Metered(Batcher(SlowPredictor(clock, first_call_s=30), 32), 32)

    run_to_end(engine, requests(4))
    assert engine.cost() is None

    run_to_end(engine, requests(4))
    assert engine.cost().step_s(4) == pytest.approx(0.258)


def test_the_search_for_a_bad_input_is_left_out(clock):
    engine = Metered(Batcher(SlowPredictor(clock), 32), 32)
    run_to_end(engine, requests(64))
    before = engine.cost()

    run_to_end(engine, requests(32, "bad"))

    assert engine.cost() == before


def test_the_queues_time_counts_towards_the_next_batch(clock):
    engine = Metered(Batcher(SlowPredictor(clock), 32), 32)
    run_to_end(engine, requests(1))

    for _ in range(3):
        engine.charge(0.1)
        run_to_end(engine, requests(1))

    assert engine.cost().step_s(1) == pytest.approx(0.352)


def test_a_warm_up_that_is_cut_short_still_gives_a_first_cost(clock):
    engine = Metered(SlowGenerator(clock), 8)

    for _ in range(2):
        assert run_to_end(engine, requests(1, 10_000), limit_s=1) == []

    assert clock.now < 2.1
    assert not engine
    assert engine.cost().step_s(1) == pytest.approx(0.011)


@pytest.mark.parametrize("generator", [SlowGenerator, SlowReader])
def test_a_generator_is_measured_by_the_token_without_its_warm_up(clock, generator):
    engine = Metered(generator(clock, first_step_s=30), 8)

    for count in (1, 8, 2, 8):
        run_to_end(engine, requests(count, 10, max_new_tokens=40))
    cost = engine.cost()

    assert cost.continuous
    assert (cost.fixed_s, cost.per_job_s, cost.join_s) == pytest.approx((0.01, 0.001, 0.02), 0.01)
    assert cost.steps == 10
    assert [lengths_of(cost, limit=limit) for limit in (4, None, 400)] == [{4}, {10}, {10}]


@pytest.mark.parametrize(("steps_made", "mean_after"), [(3, 10), (30, 35)])
def test_a_dropped_job_can_only_raise_the_expected_length(clock, steps_made, mean_after):
    engine = Metered(SlowGenerator(clock), 8)
    run_to_end(engine, requests(1, 10))
    engine.join(long := requests(1, 1000))
    for _ in range(steps_made):
        engine.step()

    engine.drop(long[0].id)

    assert engine.cost().steps == mean_after


def test_jobs_that_were_cut_at_their_limits_do_not_pass_for_short_answers():
    rng = random.Random(0)
    wanted = [(rng.choice([8, 1000]), rng.randint(1, 100)) for _ in range(250)]

    cost = generator_cost((Demand(None, limit), min(limit, steps)) for limit, steps in wanted)

    assert median(cost.price(Demand(None, 1000)).lengths) == pytest.approx(50, abs=6)
    assert cost.steps == pytest.approx(29, abs=3)


def test_jobs_that_always_reach_their_limits_are_expected_to():
    cost = generator_cost((Demand(None, limit), limit) for limit in range(8, 65))

    assert [lengths_of(cost, limit) for limit in (5, 40, 100)] == [{5}, {40}, {100}]


def test_long_jobs_count_before_they_have_ended():
    cost = generator_cost([(Demand(), 5)] * 4, running=[(Demand(), 50)] * 12)

    assert median(cost.lengths) > 50


def test_params_that_are_common_have_lengths_of_their_own():
    kinds = [(1, 3)] * 20 + [(2, 90)] * 20 + [(3, 40)] * 2

    cost = generator_cost((Demand(params_digest=digest), steps) for digest, steps in kinds)

    assert [lengths_of(cost, params=digest) for digest in (1, 2, 3)] == [{3}, {90}, {3, 40, 90}]


def test_a_prompt_is_priced_by_those_of_its_size():
    meter = Meter(True)
    meter.add_step(1, 0.01)
    meter.add_job(Demand(), 10)
    meter.add_join([Demand(100), Demand(100)], 0.02)
    meter.add_join([Demand(10_000)], 3)
    cost = meter.cost(32)

    # The last may well be cut short by the model.
    prices = [cost.price(Demand(size)).join_s for size in (200, 5000, 10**7)]
    assert prices == pytest.approx([0.02, 1.5, 12])


def test_the_meter_tells_the_cost_of_a_steps_tokens_from_that_of_its_jobs():
    meter, rng = Meter(True), random.Random(0)
    meter.add_job(Demand(), 10)
    meter.add_join([Demand(8000)], 1)
    for _ in range(2000):
        jobs = rng.randint(1, 32)
        tokens = jobs * rng.uniform(50, 350)
        meter.add_step(jobs, 0.01 + 0.001 * jobs + 5e-6 * tokens, tokens)
    cost = meter.cost(32)

    assert (cost.fixed_s, cost.per_token_s) == pytest.approx((0.01, 5e-6), rel=0.1)
    lone_s = cost.step_s(1) + cost.price(Demand(8000)).extra_step_s
    assert lone_s == pytest.approx(0.011 + 5e-6 * 2000, rel=0.1)
