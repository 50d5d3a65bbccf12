"""The loop of a pipeline's replica: settle and claim, then wait for a bell or for a run to end."""

import asyncio
import sys

import uvloop

from celeriac.desk.desk import Desk
from celeriac.errors import StoreUnavailable
from celeriac.jobs import Record
from celeriac.processes import allow_many_connections, calm_collector
from celeriac.store import keys, leases
from celeriac.store.connection import AsyncStore
from celeriac.store.leases import Claim, Outcome
from celeriac_workers.pipelines.hosted import HostedPipeline
from celeriac_workers.pipelines.watch import LoopWatch
from celeriac_workers.replica.link import Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.memory import is_past_cap
from celeriac_workers.replica.queue import JOBS_FAILED_AT_ONCE, is_served_elsewhere
from celeriac_workers.replica.reporter import Reporter

_CHORES_EVERY_S = 0.1
_BELL_WAIT_S = 1.0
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
        self._store = AsyncStore(assignment.redis_url)
        self._desk = Desk(self._store)
        self._is_due = asyncio.Event()
        self._has_room = asyncio.Event()
        self._pipeline = HostedPipeline(
            assignment.models[0], self._desk, reporter.state_changed, self._end, self._is_due.set
        )
        self._unsettled: list[Outcome] = []
        self._is_serving = True
        self._may_have_lost_a_claim = False

    async def run(self, watchdog: Watchdog) -> None:
        pipeline = self._pipeline
        watch = LoopWatch(pipeline.name, pipeline.manifest.timeout_s, watchdog)
        asyncio.get_running_loop().set_task_factory(watch.create_task)
        if cause := self._assignment.unloadable.get(pipeline.name):
            pipeline.give_up(cause)
        elif self._assignment.preload:
            pipeline.load()
        self._reporter.started()
        calm_collector()

        async with self._desk.open(), asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(duty) for duty in (self._hear_bells(), self._do_chores())]
            while self._is_serving or pipeline.held or self._unsettled:
                await self._is_due.wait()
                self._is_due.clear()
                try:
                    await self._take_turn()
                except StoreUnavailable:
                    self._may_have_lost_a_claim = True
                    await asyncio.sleep(_CHORES_EVERY_S)
            for helper in helpers:
                helper.cancel()

    async def _take_turn(self) -> None:
        pipeline = self._pipeline
        claim = await self._exchange()
        for job_id in claim.dropped:
            if record := pipeline.drop(job_id):
                self._reporter.dropped(record)
        self._reporter.claimed([record for record, _ in claim.jobs])
        for record, message in claim.jobs:
            pipeline.start(record, message, claim.now)
        is_wanted = claim.more or self._assignment.preload
        if is_wanted and self._is_serving and pipeline.may_load():
            pipeline.load()
            self._is_due.set()
        if claim.more and claim.jobs:
            self._is_due.set()
        if self._room()[0]:
            self._has_room.set()
        else:
            self._has_room.clear()

    def _room(self) -> tuple[int, int]:
        pipeline, replica = self._pipeline, self._assignment.replica_id
        if pipeline.state == "ready":
            room, overdraft = pipeline.room()
            # While it retires, it still takes what its own runs may be waiting for.
            return min(room, _MAX_CLAIM) * self._is_serving, min(overdraft, _MAX_CLAIM)
        if pipeline.may_load() or is_served_elsewhere(self._desk.fleet, pipeline.name, replica):
            return 0, 0
        return JOBS_FAILED_AT_ONCE * self._is_serving, 0

    async def _exchange(self) -> Claim:
        pipeline, replica = self._pipeline, self._assignment.replica_id
        if self._may_have_lost_a_claim:
            known = [*pipeline.held, *(outcome.id for outcome in self._unsettled)]
            await self._store.run(leases.disown(replica, known))
            self._may_have_lost_a_claim = False
        outcomes, (room, overdraft) = self._unsettled[:], self._room()
        claim = await self._store.run(
            leases.exchange(replica, outcomes, pipeline.name, room, len(pipeline.held), overdraft)
        )
        del self._unsettled[: len(outcomes)]
        for index, (record, _) in enumerate(claim.jobs):
            if record.stored and not record.stock:
                message = await self._store.command("GET", keys.message(record.id))
                claim.jobs[index] = record, message or b""
        return claim

    def _end(self, record: Record, outcome: Outcome) -> None:
        self._unsettled.append(outcome)
        self._reporter.ended(self._pipeline, [(record, outcome)])
        self._is_due.set()

    async def _hear_bells(self) -> None:
        store, bell = AsyncStore(self._assignment.redis_url), keys.BELL_PREFIX + self._pipeline.name
        while True:
            await self._has_room.wait()
            try:
                if await store.command("BLPOP", bell, _BELL_WAIT_S):
                    self._is_due.set()
            except StoreUnavailable:
                await asyncio.sleep(_CHORES_EVERY_S)

    async def _do_chores(self) -> None:
        while True:
            self._reporter.flush()
            if self._link.receive() or (self._is_serving and is_past_cap(self._pipeline)):
                self._is_serving = False
            # A turn also tells of runs that were canceled, and of work while there is no room.
            self._is_due.set()
            await asyncio.sleep(_CHORES_EVERY_S)
