"""Losing a worker is no job's fault, and a stalled Redis is no worker's."""

from celeriac._queue import leases
from celeriac._queue.settlements import Outcome
from celeriac._queue.upkeep import Upkeep
from tests.queue.parts import MODEL, on_a_queue


async def lose(queue, replica):
    await Upkeep(queue.redis).tick()
    queue.stack.redis.zadd("celeriac:lease_ends", {replica: 0})
    await Upkeep(queue.redis).tick()


async def claim(queue, name):
    return [job.record for job in (await (await queue.replica(name)).exchange(MODEL, 32, 0)).jobs]


@on_a_queue
async def test_a_lost_workers_jobs_run_again_as_one_batch_and_in_order(queue):
    ids = [job.record.id for job in await queue.submit_many(40)]

    for attempt in range(1, leases.LOSSES_TOGETHER + 1):
        records = await claim(queue, f"replica-{attempt}")
        assert [(r.id, r.attempts) for r in records] == [(job_id, attempt) for job_id in ids[:32]]
        await lose(queue, f"replica-{attempt}")


@on_a_queue
async def test_a_job_that_takes_down_each_worker_ends_and_its_neighbours_succeed(queue):
    ids = [job.record.id for job in await queue.submit_many(8)]
    culprit, lost = ids[3], 0

    while records := await claim(queue, name := f"replica-{lost}"):
        if culprit in {record.id for record in records}:
            await lose(queue, name)
            lost += 1
        else:
            await leases.release(queue.redis, leases.Exit(name, "stopped"))
            await queue.run(await queue.replica(), 1)

    ended = [(await queue.producer.find(job_id)).record for job_id in ids]
    assert ended.pop(3).error.code == "model_crashed"
    assert ({record.status for record in ended}, lost) == ({"succeeded"}, leases.MAX_LOSSES)


@on_a_queue
async def test_a_result_from_before_the_loss_is_dropped_even_if_its_replica_has_the_job_again(
    queue,
):
    job_id, replica = (await queue.submit()).record.id, await queue.replica()
    await replica.exchange(MODEL, 1, 0)
    await lose(queue, "replica")
    await queue.replica()

    again = await replica.exchange(MODEL, 1, 1)

    assert again.dropped == [job.record.id for job in again.jobs] == [job_id]
    replica.finish(job_id, Outcome("succeeded"))
    await replica.settle(queue.redis)
    assert (await queue.producer.find(job_id)).record.attempts == 2


@on_a_queue
async def test_leases_that_ran_out_while_nothing_was_served_get_time_to_be_renewed(queue):
    job_id = (await queue.submit()).record.id
    await claim(queue, "replica")
    long_ago = queue.redis.now() - 12
    queue.stack.redis.set("celeriac:last_tick", long_ago)
    queue.stack.redis.zadd("celeriac:lease_ends", {"replica": long_ago + leases.LEASE_S})

    for _ in range(2):
        await Upkeep(queue.redis).tick()

    assert (await queue.producer.find(job_id)).record.status == "running"
