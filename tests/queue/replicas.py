"""A real replica's loop on a thread, around a generator that a test moves step by step."""

import asyncio
import mmap
import socket
import tempfile
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import patch

from celeriac._manifest import Manifest
from celeriac_workers.replica import hosted
from celeriac_workers.replica.link import AssignedModel, Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.loader import Loaded
from celeriac_workers.replica.loop import Replica
from celeriac_workers.replica.reporter import Reporter
from celeriac_workers.runtimes.base import Answer, Engine, Piece
from tests.harness import eventually
from tests.queue.parts import MODEL


class Counting(Engine):
    """Counts up to each input, one number a step. A step that isn't allowed does nothing."""

    max_jobs, idle_steps = 4, 0

    def __init__(self, steps, form="{} ", gives_tokens=True):
        self.allowed, self.steps, self.pieces_asked = threading.Semaphore(steps), 0, 0
        self.form, self.gives_tokens = form, gives_tokens
        self.jobs, self.advanced, self.resumed_from = {}, {}, []

    def text(self, numbers):
        return "".join(map(self.form.format, numbers))

    def __len__(self):
        return len(self.jobs)

    def room(self):
        return self.max_jobs - len(self.jobs)

    def join(self, requests):
        for it in requests:
            count = len(it.tokens)
            self.jobs[it.id] = SimpleNamespace(goal=it.input, count=count, given=count)
            self.resumed_from.append(list(it.tokens))
        return []

    def step(self):
        if not self.allowed.acquire(timeout=0.01):
            self.idle_steps += 1
            return []
        self.steps, self.advanced = self.steps + 1, dict(self.jobs)
        for job in self.jobs.values():
            job.count += 1
        done = [job_id for job_id, job in self.jobs.items() if job.count == job.goal]
        return [Answer(it, {"text": self.text(range(self.jobs.pop(it).goal))}, 1) for it in done]

    def pieces(self):
        self.pieces_asked += 1
        pieces = []
        for job_id, job in self.advanced.items():
            new, job.given = list(range(job.given, job.count)), job.count
            pieces.append(Piece(job_id, self.text(new), new if self.gives_tokens else ()))
        return [piece for piece in pieces if piece.text]

    def drop(self, job_id):
        self.jobs.pop(job_id, None)


@asynccontextmanager
async def replica_of(queue, engine, name="replica", version="v"):
    await queue.replica(name)
    manifest = Manifest(
        runtime="seq2seq", source="-", batch={"max_size": engine.max_jobs}
    ).model_dump_json()
    models = [AssignedModel(MODEL, ".", manifest, "")]
    redis = queue.stack.redis_access
    assignment = Assignment(
        name, redis, None, 600, "info", "text", "cpu", models, [MODEL], {}, 2**40
    )
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as cells:
        cells.truncate(mmap.PAGESIZE)
        link = Link(theirs, Retire)
        replica = Replica(assignment, link, Watchdog(cells.fileno()), Reporter(link))
        with patch.object(hosted, "load_model", return_value=Loaded(engine, version, None)):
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
