"""A generator in a real replica's loop: its log of events, and its steps while Redis is silent."""

import asyncio
import mmap
import signal
import socket
import tempfile
import threading
from contextlib import asynccontextmanager
from unittest.mock import patch

from celeriac._jobs import Ended
from celeriac._manifest import Manifest
from celeriac._queue import leases
from celeriac_workers.replica import hosted
from celeriac_workers.replica.link import AssignedModel, Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.loader import Loaded
from celeriac_workers.replica.loop import Replica
from celeriac_workers.replica.reporter import Reporter
from celeriac_workers.runtimes.base import Answer, Engine, Piece
from tests.harness import eventually
from tests.queue.parts import MODEL, on_a_queue


class Counting(Engine):
    """Counts up to each input, one number a step. It takes a step only when it is allowed one."""

    def __init__(self, steps):
        self.allowed, self.steps, self.pieces_asked = threading.Semaphore(steps), 0, 0
        self.jobs, self.new, self.resumed_from = {}, [], []

    def __len__(self):
        return len(self.jobs)

    def room(self):
        return 4 - len(self.jobs)

    def join(self, requests):
        self.jobs |= {request.id: (request.input, list(request.tokens)) for request in requests}
        self.resumed_from += [list(request.tokens) for request in requests]
        return []

    def step(self):
        self.allowed.acquire()
        self.steps, self.new = self.steps + 1, []
        for job_id, (_, tokens) in self.jobs.items():
            self.new.append(Piece(job_id, f"{len(tokens)} ", [len(tokens)]))
            tokens.append(len(tokens))
        done = [job_id for job_id, (goal, tokens) in self.jobs.items() if len(tokens) == goal]
        return [Answer(job_id, self.jobs.pop(job_id)[1], 1) for job_id in done]

    def pieces(self):
        self.pieces_asked += 1
        return self.new

    def drop(self, job_id):
        self.jobs.pop(job_id, None)


@asynccontextmanager
async def replica_of(queue, engine, name="replica"):
    await queue.replica(name)
    manifest = Manifest(runtime="seq2seq", source="-").model_dump_json()
    models = [AssignedModel(MODEL, ".", manifest, "")]
    url = queue.stack.redis_url
    assignment = Assignment(name, url, None, 600, "info", "text", "cpu", models, [MODEL], {}, 2**40)
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as cells:
        cells.truncate(mmap.PAGESIZE)
        link = Link(theirs, Retire)
        replica = Replica(assignment, link, Watchdog(cells.fileno()), Reporter(link))
        with patch.object(hosted, "load_model", return_value=Loaded(engine, "v", None)):
            running = asyncio.create_task(asyncio.to_thread(replica.run))
            await until(lambda: b"has_started" in ours.recv(2**16, socket.MSG_PEEK))
        try:
            yield
        finally:
            Link(ours, Retire).send(Retire([MODEL]))
            engine.allowed.release(1000)
            await running


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


async def read_stream(queue, job_id, count=None):
    """Gives the texts, up to the job's end or until there are `count`."""
    texts, job = [], None
    while not isinstance(job, Ended) and len(texts) != count:
        events, job = await queue.producer.events(job_id, len(texts), wait_s=60)
        texts += [event["text"] for event in events]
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
