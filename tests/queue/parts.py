"""The queue's own parts on a real Redis, with no gateway and no worker around them."""

import asyncio
import functools

import msgspec

from celeriac._cluster import ModelInfo, ModelSpec, ReplicaInfo
from celeriac._jobs import new_job_id
from celeriac._queue import leases, registry
from celeriac._queue.async_connection import AsyncConnection
from celeriac._queue.consumer import Consumer
from celeriac._queue.files import FileStore
from celeriac._queue.producer import Producer
from celeriac._queue.settlements import Outcome
from celeriac._queue.submissions import Submission

MODEL = "m"
SPEC = ModelSpec(MODEL, "python", max_jobs=10_000, max_bytes=2**30)


class Queue:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.files = stack, folder, FileStore(str(folder))
        self.producer = Producer(stack.redis_access, self.files)
        self.redis = self.producer.redis
        self.connections = []

    async def submit(self, input=0, **fields):
        """Gives the job, which is queued."""
        submission = Submission(MODEL, msgspec.Raw(msgspec.json.encode(input)), **fields)
        return (await self.producer.submit(new_job_id(), submission))[1]

    async def submit_many(self, count, input=0, **fields):
        return await asyncio.gather(*(self.submit(input, **fields) for _ in range(count)))

    async def replica(self, name="replica", cost=None):
        info = ReplicaInfo(name, "worker", 0, "cpu", {MODEL: ModelInfo("ready", cost=cost)})
        await leases.renew(self.redis, [info], announce=False)
        await self.producer.read_cluster()
        self.connections.append(AsyncConnection(self.stack.redis_access))
        return Consumer(name, self.connections[-1], self.files)

    async def run(self, consumer, count):
        """Claims and settles jobs. Gives their records, in the order in which they came."""
        claim = await consumer.exchange(MODEL, count, 0)
        for job in claim.jobs:
            consumer.finish(job.record.id, Outcome("succeeded"))
        await consumer.settle(self.redis)
        return [job.record for job in claim.jobs]


def on_a_queue(test):
    """Makes a test of a coroutine that takes a `Queue`."""

    async def run(stack, folder):
        queue = Queue(stack, folder)
        await registry.register(queue.redis, [SPEC])
        async with queue.producer.open():
            try:
                await test(queue)
            finally:
                for connection in queue.connections:
                    connection.close()

    def wrapper(empty_stack, tmp_path):
        asyncio.run(run(empty_stack, tmp_path))

    functools.update_wrapper(wrapper, test)
    del wrapper.__wrapped__  # Or pytest would look for a fixture named `queue`.
    return wrapper
