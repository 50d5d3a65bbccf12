"""A generator in a real replica's loop: its log of events, and its steps while Redis is silent."""

import signal
from unittest.mock import patch

from celeriac._queue import leases
from celeriac_workers.replica import loop
from tests.queue.parts import on_a_queue
from tests.queue.replicas import Counting, replica_of, until


async def read_stream(queue, job_id, count=None):
    """Gives the texts, up to the job's end or until there are `count`."""
    texts = []
    with queue.producer.log_reader(await queue.producer.find(job_id)) as log:
        while not log.is_at_end and len(texts) != count:
            texts += [text for _, text in await log.read(wait_s=60) if text]
    return texts


@on_a_queue
async def test_steps_go_on_while_redis_is_frozen(queue):
    engine, server = Counting(steps=1), queue.stack.processes[0]
    job_id = (await queue.submit(100, streamed=True)).record.id
    async with replica_of(queue, engine):
        await until(lambda: engine.steps == 1)
        server.send(signal.SIGSTOP)
        try:
            engine.allowed.release(99)
            await until(lambda: engine.steps == 100)
        finally:
            server.send(signal.SIGCONT)

        assert await read_stream(queue, job_id) == [f"{n} " for n in range(100)]


@on_a_queue
async def test_a_job_that_nobody_streams_has_no_log_and_its_text_is_never_asked_for(queue):
    engine = Counting(steps=1000)
    async with replica_of(queue, engine):
        job = await queue.producer.find((await queue.submit(20)).record.id, wait_s=60)

    assert (job.record.status, engine.pieces_asked) == ("succeeded", 0)
    assert queue.stack.redis.keys("celeriac:events:*") == []


@on_a_queue
async def test_between_its_polls_a_generator_calls_redis_only_with_something_to_send(queue):
    engine = Counting(steps=1)
    first = (await queue.submit(20)).record.id
    with patch.object(loop, "_GENERATOR_POLL_S", 3600):
        async with replica_of(queue, engine):
            await until(lambda: engine.idle_steps > 3)
            second = (await queue.submit(5)).record.id
            idle_steps = engine.idle_steps
            await until(lambda: engine.idle_steps > idle_steps + 10)
            assert list(engine.jobs) == [first]

            engine.allowed.release(1000)

            for job_id in (first, second):
                assert (await queue.producer.find(job_id, wait_s=60)).record.status == "succeeded"


@on_a_queue
async def test_the_next_replica_continues_from_the_log_and_the_last_can_add_nothing(queue):
    job_id = (await queue.submit(10, streamed=True)).record.id
    first, second = Counting(steps=1), Counting(steps=1000)
    async with replica_of(queue, first, "first"):
        assert await read_stream(queue, job_id, count=1) == ["0 "]
        await leases.release(queue.redis, leases.Exit("first", "stopped"))
        first.allowed.release(1000)
        await until(lambda: not first.jobs)

    async with replica_of(queue, second, "second"):
        assert await read_stream(queue, job_id) == [f"{n} " for n in range(10)]
    assert second.resumed_from == [[0]]


@on_a_queue
async def test_a_canceled_job_leaves_its_generator(queue):
    engine = Counting(steps=10**9)
    job_id = (await queue.submit(-1)).record.id
    async with replica_of(queue, engine):
        await until(lambda: engine.jobs)

        await queue.producer.cancel(job_id)

        await until(lambda: not engine.jobs)
