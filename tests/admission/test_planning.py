import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from celeriac._cost import Cost
from celeriac._manifest import BatchLimits
from celeriac.errors import ConfigError
from celeriac_workers.planning import profiler
from celeriac_workers.planning.advice import (
    Host,
    Impossible,
    Profile,
    advise,
    contention,
    with_queue,
)
from celeriac_workers.planning.simulation import Sample, capacity, finish_times, simulate
from celeriac_workers.planning.summary import summarize
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.runtimes.base import Request
from tests.admission.clockwork import Clock, SlowGenerator, SlowPredictor, requests
from tests.admission.rehearsal import GENERATOR, SIMULATED, Rehearsal, forced_length

CPU = Host("cpu", threads=4, cores=8, gpus=0)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(profiler, "time", clock := Clock())
    return clock


def ends(cost, replicas, arrivals, steps=None, prompts=None):
    ones = [1] * len(arrivals)
    work = [*map(Sample, steps or ones, prompts or ones)]
    return pytest.approx(finish_times(cost, replicas, arrivals, work, random.Random(0)))


def test_a_free_replica_takes_what_waits_up_to_its_batch():
    assert ends(Cost(1, 0.1, 2), 1, [0, 0.1, 0.2, 0.3, 9]) == [1.1, 2.3, 2.3, 3.4, 10.1]
    assert ends(Cost(1, 0.1, 2), 2, [0, 0.1, 0.2, 0.3, 9]) == [1.1, 1.2, 2.3, 2.3, 10.1]


def test_a_batch_gathers_until_it_is_full_or_its_first_job_has_waited():
    assert ends(Cost(1, 0, 2, gather_s=0.5), 1, [0, 0.1, 5, 9, 9.4]) == [1.1, 1.1, 6.5, 10.4, 10.4]


def test_a_generator_takes_jobs_in_between_steps():
    cost = Cost(1, 0, 2, continuous=True, join_s=0.1)

    assert ends(cost, 1, [0, 1.5, 1.6], steps=[10, 2, 1]) == [10.3, 4.2, 5.3]


def test_a_long_prompt_holds_up_the_running_jobs_for_longer():
    cost = Cost(1, 0, 2, continuous=True, join_s=0.1)

    assert ends(cost, 1, [0, 1.5], steps=[10, 2], prompts=[1, 5]) == [10.6, 4.6]


def test_the_queue_slows_only_a_generator_that_fills_the_cores():
    filling, sharing = Profile(GENERATOR, busy_cores=7.8), Profile(GENERATOR, busy_cores=3.9)
    batcher = Profile(SIMULATED, busy_cores=7.8)

    assert 0.9 < capacity(with_queue(filling, CPU).cost) / capacity(GENERATOR) < 1
    assert [with_queue(it, CPU) for it in (sharing, batcher)] == [sharing, batcher]


@settings(max_examples=15)
@given(st.floats(0.1, 0.8), st.floats(0.01, 1))
def test_one_job_at_a_time_waits_as_queueing_theory_says(load, job_s):
    rng, arrivals = random.Random(0), [0]
    for _ in range(10_000):
        arrivals.append(arrivals[-1] + rng.expovariate(load / job_s))

    finished = finish_times(Cost(job_s, 0, 1), 1, arrivals, [Sample()] * len(arrivals), rng)

    mean_s = (sum(finished) - sum(arrivals)) / len(arrivals)
    assert mean_s == pytest.approx(job_s * (1 + load / (2 * (1 - load))), rel=0.1)


def test_leaping_over_a_generators_steps_agrees_with_making_each():
    cost = replace(GENERATOR, spread=0)
    rehearsal = Rehearsal(cost, 1, forced_length)
    rehearsal.run(load=0.8, seconds=20)
    jobs = rehearsal.accepted

    assert ends(cost, 1, [job.created_s for job in jobs], [job.steps for job in jobs]) == [
        job.created_s + job.latency_s for job in jobs
    ]


def test_a_rate_beyond_capacity_has_no_latency():
    assert capacity(SIMULATED) == pytest.approx(32 / 0.314)
    assert simulate(SIMULATED, 2, rate=204) is None


def test_the_advice_is_the_fewest_replicas_that_leave_a_tenth_of_the_target_spare():
    advice = advise(Profile(SIMULATED), rate=40, p99_s=0.5)

    assert (advice.replicas, advice.cost.max_batch) == (4, 32)
    assert advice.latency.p99_s <= 0.45 < simulate(SIMULATED, 3, 40).p99_s


def test_a_model_that_is_too_slow_alone_is_beyond_any_number_of_replicas():
    advice = advise(Profile(Cost(0.6, 0, 32)), rate=1, p99_s=0.5)

    assert "even with a replica for every job, the p99 is 0.6 s" in advice.reason


def test_a_generator_is_judged_by_its_longest_jobs():
    profile = Profile(GENERATOR, samples=(Sample(10),) * 9 + (Sample(270),))

    assert isinstance(advise(profile, rate=1, p99_s=2), Impossible)
    assert advise(profile, rate=1, p99_s=4).replicas == 1


def test_an_absurd_rate_is_turned_down_with_what_one_replica_does():
    assert "at most 102 requests a second" in advise(Profile(SIMULATED), 1e300, 1).reason


def test_replicas_contend_when_they_outnumber_the_gpus_or_fill_the_cores():
    busy, asleep = Profile(SIMULATED, busy_cores=3.9), Profile(SIMULATED, busy_cores=0.001)
    gpu = Host("cuda", threads=4, cores=64, gpus=2)

    assert contention(busy, CPU, 2) is contention(asleep, CPU, 50) is None
    assert "3 machines" in contention(busy, CPU, 5)
    assert contention(busy, gpu, 2) is None
    assert "3 replicas would contend for 2 GPUs" in contention(busy, gpu, 3)


def test_a_profile_finds_a_batchers_cost_without_its_warm_up(clock):
    engine = Batcher(SlowPredictor(clock, first_call_s=30), 24)

    found = profiler.profile(engine, requests(3), BatchLimits(max_size=24))

    assert (found.cost.fixed_s, found.cost.per_job_s) == pytest.approx((0.25, 0.002))
    assert (found.cost.max_batch, found.busy_cores) == (24, pytest.approx(0.5))


def test_a_tabular_models_batch_is_advised_in_rows(clock):
    engine = Batcher(SlowPredictor(clock, rows=8), 32)

    found = profiler.profile(engine, requests(1), BatchLimits(max_size=32))

    assert found.cost.max_batch == 4
    assert summarize("m", found, CPU, advise(found, 1, 2), 1, 2).batch_size == 32


def test_a_profile_finds_a_generators_cost_and_its_jobs_lengths(clock):
    samples = [Request("short", 10, {}, size=100), Request("long", 30, {}, size=300)]

    found = profiler.profile(SlowGenerator(clock, first_step_s=30), samples, BatchLimits())

    cost = found.cost
    assert (cost.fixed_s, cost.per_job_s, cost.join_s) == pytest.approx((0.01, 0.001, 0.02))
    assert (cost.max_batch, cost.steps, set(found.samples)) == (8, 20, {(10, 0.5), (30, 1.5)})


def test_a_call_that_only_waits_is_no_step_of_a_profile(clock):
    class Polling(SlowGenerator):
        has_decoded = True

        def step(self):
            self.has_decoded = not self.has_decoded
            return super().step() if self.has_decoded else []

        def decode_step_s(self, call_s):
            return call_s if self.has_decoded else None

    cost = profiler.profile(Polling(clock), requests(1, 10), BatchLimits()).cost

    assert (cost.steps, cost.step_s(1)) == pytest.approx((10, 0.011))


def test_a_sample_that_fails_is_named(clock):
    with pytest.raises(ConfigError, match="failed on job 0: that is no good"):
        profiler.profile(Batcher(SlowPredictor(clock), 8), requests(1, "bad"), BatchLimits())
