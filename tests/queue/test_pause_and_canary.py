"""A paused queue, and a canary's share of new jobs, on a real Redis."""

from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from celeriac._cluster import Canary
from celeriac._cost import Cost
from celeriac._jobs import new_job_id
from celeriac._queue import keys, registry
from celeriac._queue.submissions import Submission
from celeriac._queue.upkeep import Upkeep
from celeriac.errors import DeadlineUnreachable, IdempotencyConflict, QueueFull
from tests.queue.parts import MODEL, SPEC, on_a_queue

NEW = msgspec.structs.replace(SPEC, name="new")


async def set_canary(queue, share, model="new", others=(NEW,)):
    spec = msgspec.structs.replace(SPEC, canary=Canary(model, share))
    await registry.register(queue.redis, [spec, *others])
    await queue.producer.read_cluster()


async def set_paused(queue, is_paused, model=MODEL):
    await registry.set_paused(queue.redis, model, is_paused)
    await queue.producer.read_cluster()


async def sides(queue, count=20, **fields):
    return Counter(job.record.model for job in await queue.submit_many(count, **fields))


@on_a_queue
async def test_a_paused_model_wakes_no_replica_and_keeps_its_order_for_the_resume(queue):
    replica = await queue.replica()
    await set_paused(queue, True)
    jobs = await queue.submit_many(3)
    await registry.register(queue.redis, [SPEC])
    await Upkeep(queue.redis).tick([MODEL])

    assert not queue.stack.redis.exists(keys.WAKEUP + MODEL)
    claim = await replica.exchange(MODEL, 8, 0)
    assert (claim.jobs, claim.more) == ([], False)

    await set_paused(queue, False)
    assert queue.stack.redis.exists(keys.WAKEUP + MODEL)
    assert [it.id for it in await queue.run(replica, 8)] == [job.record.id for job in jobs]


@on_a_queue
async def test_a_pause_predicts_no_wait_so_a_deadline_is_accepted_and_then_expires(queue):
    await queue.replica(cost=Cost(fixed_s=5, per_job_s=1, max_batch=1))
    await queue.submit()
    with pytest.raises(DeadlineUnreachable):
        await queue.submit(deadline_s=0.05)
    await set_paused(queue, True)

    job = await queue.submit(deadline_s=0.05)

    assert (await queue.producer.find(job.record.id, 30)).record.status == "expired"


@on_a_queue
async def test_a_model_that_is_removed_and_registered_again_is_still_paused(queue):
    await set_paused(queue, True)

    await registry.register(queue.redis, removed=[MODEL])
    await Upkeep(queue.redis).sweep()
    await registry.register(queue.redis, [SPEC])

    assert (await queue.producer.read_cluster()).is_paused(MODEL)


@on_a_queue
async def test_a_full_queue_says_that_it_is_paused(queue):
    await registry.register(queue.redis, [msgspec.structs.replace(SPEC, max_jobs=1)])
    await set_paused(queue, True)
    await queue.submit()

    with pytest.raises(QueueFull, match="m is paused"):
        await queue.submit()


@on_a_queue
async def test_a_canary_gets_its_share_and_all_or_none_of_one_request(queue):
    await set_canary(queue, 0.1)
    submission = Submission(MODEL, msgspec.Raw(b"0"))
    taken = Counter()

    for n in range(500):
        request = replace(submission, request_id=str(n))
        jobs = [(await queue.producer.submit(new_job_id(), request))[1] for _ in range(2)]
        taken[tuple(job.record.model for job in jobs)] += 1

    assert taken.keys() == {(MODEL, MODEL), ("new", "new")}
    assert 30 <= taken["new", "new"] <= 70


@on_a_queue
async def test_an_idempotency_key_gives_the_same_job_whatever_the_share_has_become(queue):
    for before, after in ((1, 0), (0, 1)):
        await set_canary(queue, before)
        first = await queue.submit(idempotency_key=str(before))
        await set_canary(queue, after)

        assert (await queue.submit(idempotency_key=str(before))).record == first.record
        assert first.record.model == ("new" if before else MODEL)
        with pytest.raises(IdempotencyConflict):
            await queue.submit("other", idempotency_key=str(before))


@on_a_queue
async def test_no_job_is_lost_to_a_canary_that_is_unknown_itself_or_has_one_too(queue):
    for model in ("absent", MODEL):
        await set_canary(queue, 1, model)
        assert await sides(queue) == {MODEL: 20}

    await set_canary(queue, 1, others=[msgspec.structs.replace(NEW, canary=Canary(MODEL, 1))])
    assert await sides(queue) == {"new": 20}

    queue.stack.redis.hdel(keys.SPECS, "new")  # Unannounced, so the producer still knows it.
    assert await sides(queue) == {MODEL: 20}


@on_a_queue
async def test_a_canary_gets_nothing_while_either_side_is_paused(queue):
    await set_canary(queue, 1)
    for model in (MODEL, "new"):
        await set_paused(queue, True, model)
        assert await sides(queue) == {MODEL: 20}
        await set_paused(queue, False, model)
    assert await sides(queue) == {"new": 20}


@on_a_queue
async def test_a_gateway_s_old_specs_do_not_bring_a_canary_back(queue):
    outdated = msgspec.structs.replace(SPEC, canary=Canary("new", 1))

    await registry.register(queue.redis, [outdated, NEW], only_missing=True)

    assert (await queue.producer.read_cluster()).specs == {MODEL: SPEC, "new": NEW}
