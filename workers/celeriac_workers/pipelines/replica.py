"""The loops of a pipeline's replica: one claims runs, and another settles those that end."""

import asyncio
import sys

import uvloop

from celeriac._jobs import Record
from celeriac._processes import allow_many_connections, collect_garbage_rarely
from celeriac._queue.async_connection import AsyncConnection
from celeriac._queue.consumer import Consumer
from celeriac._queue.files import FileStore
from celeriac._queue.producer import Producer
from celeriac._queue.settlements import Outcome
from celeriac_workers.pipelines.hosted import HostedPipeline
from celeriac_workers.pipelines.watch import LoopWatch
from celeriac_workers.replica.hosted import JOBS_FAILED_AT_ONCE
from celeriac_workers.replica.link import Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.memory import is_past_cap
from celeriac_workers.replica.reporter import Reporter

# A claim also tells of runs that were canceled, and of work while there is no room.
_CLAIM_EVERY_S = 0.1
_MAX_CLAIM = 256


def serve_pipeline(
    assignment: Assignment, link: Link[Retire], watchdog: Watchdog, reporter: Reporter
) -> None:
    allow_many_connections()
    # The loop waits this long for the GIL after each system call while `run.compute` has it.
    sys.setswitchinterval(0.0002)
    uvloop.run(PipelineReplica(assignment, link, reporter).run(watchdog))


class PipelineReplica:
    def __init__(self, assignment: Assignment, link: Link[Retire], reporter: Reporter) -> None:
        self._assignment = assignment
        self._link = link
        self._reporter = reporter
        files = FileStore.at(assignment.files_url)
        self._producer = Producer(assignment.redis, files)
        # A connection of its own, since a claim blocks while it waits for work.
        self._redis = AsyncConnection(assignment.redis)
        self._consumer = Consumer(assignment.replica_id, self._redis, files)
        self._may_have_room = asyncio.Event()
        self._has_outcomes = asyncio.Event()
        self._pipeline = HostedPipeline(
            assignment.models[0],
            assignment.replica_id,
            self._producer,
            reporter.state_changed,
            self._end,
            self._may_have_room.set,
        )
        self._is_serving = True

    async def run(self, watchdog: Watchdog) -> None:
        pipeline, consumer = self._pipeline, self._consumer
        watch = LoopWatch(pipeline.name, pipeline.manifest.timeout_s, watchdog)
        asyncio.get_running_loop().set_task_factory(watch.create_task)
        if cause := self._assignment.unloadable.get(pipeline.name):
            pipeline.give_up(cause)
        elif self._assignment.preload:
            pipeline.load()
        self._reporter.started()
        collect_garbage_rarely()

        async with self._producer.open(), asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(duty) for duty in (self._settle(), self._do_chores())]
            more = True
            while self._is_serving or consumer.running or consumer.unsettled:
                more = await self._claim(is_queue_empty=not more)
            for helper in helpers:
                helper.cancel()

    async def _claim(self, is_queue_empty: bool) -> bool:
        """Says whether jobs are left. Nothing else claims, so the room can only grow meanwhile."""
        pipeline = self._pipeline
        self._may_have_room.clear()
        room, nested_room = self._room()
        claim = await self._consumer.exchange(
            pipeline.name,
            room,
            len(pipeline.held),
            nested_room=nested_room,
            wait_s=_CLAIM_EVERY_S if is_queue_empty and room else 0,
        )
        for job_id in claim.dropped:
            if record := pipeline.drop(job_id):
                self._reporter.dropped(record)
        self._reporter.claimed([job.record for job in claim.jobs])
        for job in claim.jobs:
            pipeline.start(job, self._redis.now())
        is_wanted = claim.more or self._assignment.preload
        if is_wanted and self._is_serving and pipeline.may_load():
            pipeline.load()
        elif not claim.jobs and (claim.more or not room):
            await self._may_have_room.wait()
        return claim.more

    def _room(self) -> tuple[int, int]:
        pipeline, replica = self._pipeline, self._assignment.replica_id
        if pipeline.state == "ready":
            room, nested_room = pipeline.room()
            # Outcomes that Redis has no room for hold new runs back.
            room = max(0, min(room - self._consumer.unsettled, _MAX_CLAIM))
            # While it retires, it still takes what its own runs may be waiting for.
            return room * self._is_serving, min(nested_room, _MAX_CLAIM)
        if pipeline.may_load() or self._producer.cluster.is_served_elsewhere(
            pipeline.name, replica
        ):
            return 0, 0
        return JOBS_FAILED_AT_ONCE * self._is_serving, 0

    def _end(self, record: Record, outcome: Outcome) -> None:
        ttl_s = None if self._pipeline.manifest.history else self._assignment.result_ttl_s
        self._consumer.finish(record.id, outcome, ttl_s)
        self._reporter.ended(self._pipeline, [(record, outcome)])
        self._has_outcomes.set()

    async def _settle(self) -> None:
        while True:
            await self._has_outcomes.wait()
            self._has_outcomes.clear()
            await self._consumer.settle(self._producer.redis)
            self._may_have_room.set()

    async def _do_chores(self) -> None:
        while True:
            self._reporter.flush()
            if self._link.receive() or (self._is_serving and is_past_cap(self._pipeline)):
                self._is_serving = False
            if self._consumer.unsettled:  # Left over from a claim that was settling meanwhile.
                self._has_outcomes.set()
            self._may_have_room.set()
            await asyncio.sleep(_CLAIM_EVERY_S)
