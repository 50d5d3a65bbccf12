"""API keys share a model by weight, in work, and keep each other's deadlines."""

from collections import Counter

import pytest

from celeriac._cost import Cost
from celeriac._queue import lookup
from celeriac._queue.settlements import CANCELED
from celeriac.errors import DeadlineUnreachable
from tests.queue.parts import MODEL, on_a_queue

A_SECOND_EACH = Cost(fixed_s=1, per_job_s=0, max_batch=1)


def callers(records):
    return Counter(record.caller for record in records)


@on_a_queue
async def test_ten_jobs_behind_three_hundred_run_among_the_next_thirty(queue):
    replica = await queue.replica()
    await queue.submit_many(350, caller="bulk")
    await queue.run(replica, 50)

    await queue.submit_many(10, caller="web")

    assert callers(await queue.run(replica, 30))["web"] == 10


@on_a_queue
async def test_jobs_run_at_the_positions_that_they_show_and_each_keys_in_order(queue):
    jobs = [await queue.submit(caller=caller) for caller in "a" * 20 + "b" * 5 + "c" * 5]
    positions = [(await queue.producer.find(job.record.id)).place.position for job in jobs]

    ran = [record.id for record in await queue.run(await queue.replica(), 30)]

    assert [ran.index(job.record.id) for job in jobs] == positions
    assert positions[:20] == sorted(positions[:20])
    assert [job.place.position for job in jobs[25:]] == positions[25:] == [2, 5, 8, 11, 14]


@on_a_queue
async def test_shares_follow_the_weights(queue):
    await queue.submit_many(100, caller="light")
    await queue.submit_many(100, caller="heavy", weight=3)

    assert callers(await queue.run(await queue.replica(), 80)) == {"light": 20, "heavy": 60}


@on_a_queue
async def test_shares_are_of_work_and_not_of_jobs(queue):
    await queue.submit_many(50, caller="long output", params={"max_new_tokens": 400})
    await queue.submit_many(50, "x" * 400 * 32, caller="long input")
    await queue.submit_many(200, caller="short", params={"max_new_tokens": 40})

    ran = callers(await queue.run(await queue.replica(), 120))

    assert ran == pytest.approx({"long output": 10, "long input": 10, "short": 100}, abs=2)


@on_a_queue
async def test_a_key_that_sends_heavy_jobs_one_at_a_time_is_charged_for_them(queue):
    replica, ran = await queue.replica(), []
    await queue.submit_many(100, caller="short", params={"max_new_tokens": 40})

    for _ in range(44):
        if not ran or ran[-1].caller == "long":
            await queue.submit(caller="long", params={"max_new_tokens": 400})
        ran += await queue.run(replica, 1)

    assert callers(ran)["long"] == pytest.approx(4, abs=1)


@on_a_queue
async def test_a_priority_comes_before_any_share(queue):
    await queue.submit_many(5, caller="urgent", priority="high")

    assert (await queue.submit(caller="other", weight=1000)).place.position == 5


@on_a_queue
async def test_a_key_is_not_charged_for_a_backlog_that_it_canceled(queue):
    await queue.submit_many(200, caller="steady")
    await queue.submit_many(200, caller="mistaken")

    assert await lookup.interrupt_backlog(queue.redis, MODEL, CANCELED, "mistaken") == (200, True)

    assert (await queue.submit(caller="mistaken")).place.position == 1


@on_a_queue
async def test_a_deadline_is_judged_at_the_fair_position(queue):
    await queue.replica(cost=A_SECOND_EACH)
    await queue.submit_many(100, caller="bulk")

    assert (await queue.submit(caller="web", deadline_s=10)).place.position == 1
    with pytest.raises(DeadlineUnreachable):
        await queue.submit(caller="bulk", deadline_s=10)


@on_a_queue
async def test_later_keys_pass_a_job_only_while_it_can_still_keep_its_deadline(queue):
    replica = await queue.replica(cost=A_SECOND_EACH)
    await queue.submit_many(20, caller="first")
    timed = await queue.submit(caller="first", deadline_s=35)

    for caller in "abcde":
        await queue.submit_many(20, caller=caller)

    position = [record.id for record in await queue.run(replica, 200)].index(timed.record.id)
    # With the margin of 15%, 30 jobs of a second fit into 35 s.
    assert (timed.place.position, position) == (20, 29)


@on_a_queue
async def test_no_job_passes_a_deadline_that_could_not_be_judged(queue):
    await queue.submit_many(3, caller="first", deadline_s=600)
    await queue.submit_many(3, caller="first")

    assert (await queue.submit(caller="second")).place.position == 3
