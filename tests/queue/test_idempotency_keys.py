"""What leaves first when idempotency keys and results compete for a small Redis."""

from celeriac._queue import archive
from celeriac._queue.upkeep import Upkeep
from tests.queue.parts import on_a_queue


@on_a_queue
async def test_a_busy_clients_old_keys_leave_before_recent_results_do(queue):
    redis, upkeep = queue.stack.redis, Upkeep(queue.redis)
    # Keys of an hour ago, as the Python client leaves one for each of its jobs.
    digests = [f"{n:032x}" for n in range(30_000)]
    with redis.pipeline(transaction=False) as pipeline:
        for digest in digests:
            pipeline.set(f"celeriac:idempotency:{digest}", "x" * 69, ex=23 * 3600)
        pipeline.rpush("celeriac:idempotency_order", *digests).execute()
    job = await queue.submit(idempotency_key="young")
    await queue.run(await queue.replica(), 1)
    redis.config_set("maxmemory", int(redis.info("memory")["used_memory"] / 0.34))

    try:
        while await upkeep.sweep():
            pass
        await archive.mark_archived(queue.redis, await archive.unarchived(queue.redis), 600)
    finally:
        redis.config_set("maxmemory", 0)

    assert redis.exists(f"celery-task-meta-{job.record.id}")
    assert redis.exists(f"celeriac:idempotency:{digests[-1]}")
    assert (await queue.submit(idempotency_key="young")).record.id == job.record.id
