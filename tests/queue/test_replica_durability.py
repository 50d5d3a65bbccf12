"""With `--durability replica`, what leaves Redis rests only on what Redis's replica has."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import celery
import msgspec
import pytest

from celeriac._jobs import Progress
from celeriac._queue import lookup, registry
from celeriac._queue.async_connection import AsyncConnection
from celeriac._queue.connection import PART_BYTES
from celeriac._queue.settlements import Outcome, result_entry
from celeriac._sql.database import Database
from celeriac.errors import StoreUnavailable
from celeriac_workers.keeper.files import delete_unused_files
from tests.harness import eventually
from tests.queue.parts import MODEL, on_a_queue
from tests.redis_pair import RedisPair


@pytest.fixture(scope="module")
def pair(shared_stack):
    shared_stack.pair = RedisPair.on_loopback(shared_stack)
    shared_stack.migrate()
    return shared_stack.pair


@pytest.fixture
def empty_stack(shared_stack, pair, monkeypatch):
    for module in ("celeriac._queue.connection", "celeriac_workers.bridge.result_backend"):
        monkeypatch.setattr(f"{module}.REPLICA_WAIT_MS", 500)
    shared_stack.redis.flushall()
    # Redis feeds a new replica only after its first acknowledgement.
    eventually(lambda: shared_stack.redis.set("any", 1) and shared_stack.redis.wait(1, 100))
    return shared_stack


@contextmanager
def replica_frozen(stack):
    stack.pair.servers[1].send(signal.SIGSTOP)
    try:
        yield
    finally:
        stack.pair.servers[1].send(signal.SIGCONT)


@on_a_queue
async def test_the_keeper_deletes_no_input_that_a_failover_would_need_again(queue):
    database = Database(f"sqlite:///{queue.stack.state / 'history.db'}")
    replica = await queue.replica()
    await queue.submit("x" * PART_BYTES)
    queue.redis.needs_replica = True

    with replica_frozen(queue.stack):
        await queue.run(replica, 1)
        with pytest.raises(StoreUnavailable, match="no replica"):
            await delete_unused_files(queue.redis, queue.files, database)
        assert len(queue.files.list()) == 1

    queue.redis.lacks_replica = False
    await delete_unused_files(queue.redis, queue.files, database)
    assert queue.files.list() == []


@on_a_queue
async def test_neither_progress_nor_a_revoke_is_told_without_a_replica(queue):
    replica, job_id = await queue.replica(), (await queue.submit()).record.id
    await replica.exchange(MODEL, 1, 0)
    queue.redis.needs_replica = True

    with replica_frozen(queue.stack):
        assert (await queue.producer.find(job_id)).record.status == "running"
        replica.report(job_id, Progress(0.5, None))
        await replica.settle(queue.redis)
        with pytest.raises(StoreUnavailable, match="no replica"):
            await queue.producer.find(job_id)
        with pytest.raises(StoreUnavailable):
            await lookup.revoke(queue.redis, [job_id])


@on_a_queue
async def test_a_write_is_not_confirmed_on_a_socket_that_opened_while_it_was_under_way(queue):
    queue.connections.append(redis := AsyncConnection(queue.stack.redis_access))
    await redis.command("PING")
    blocking = asyncio.create_task(redis.command("BLPOP", "release", 0))
    pausing = asyncio.create_task(registry.set_paused(redis, MODEL, True))
    await asyncio.sleep(0)

    redis.reconnect()
    await redis.command("LPUSH", "release", 1)

    await blocking
    with pytest.raises(StoreUnavailable):
        await pausing


def test_our_result_backend_gives_no_outcome_that_the_replica_lacks(empty_stack):
    stack, key = empty_stack, "celery-task-meta-job"
    options = {"database_url": f"sqlite:///{stack.state / 'history.db'}", "durability": "replica"}
    app = celery.Celery(
        backend=f"celeriac+{stack.redis_url}",
        result_backend_transport_options=options,
        set_as_current=False,
    )
    entry = result_entry("job", Outcome("succeeded", output=msgspec.json.encode("done")), 0)

    with replica_frozen(stack), ThreadPoolExecutor() as pool:
        waiter = pool.submit(lambda: app.AsyncResult("job").get(60))
        eventually(lambda: stack.redis.pubsub_numsub(key)[0][1])
        stack.redis.pipeline().set(key, entry).publish(key, entry).execute()
        with pytest.raises(StoreUnavailable, match="no replica"):
            waiter.result()
        with pytest.raises(StoreUnavailable, match="no replica"):
            app.AsyncResult("job").ready()

    assert app.AsyncResult("job").get(60) == "done"
