"""The loops of a pipeline's replica: one claims runs, and another settles those that end."""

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

_RETRY_S = 0.1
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
        self._store = AsyncStore(assignment.redis_url)
        self._desk = Desk(self._store)
        # A connection of their own, since claims wait behind the bell.
        self._claims = AsyncStore(assignment.redis_url)
        self._may_have_room = asyncio.Event()
        self._has_outcomes = asyncio.Event()
        self._pipeline = HostedPipeline(
            assignment.models[0],
            self._desk,
            reporter.state_changed,
            self._end,
            self._may_have_room.set,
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
            helpers = [tasks.create_task(duty) for duty in (self._settle(), self._do_chores())]
            more = True
            while self._is_serving or pipeline.held or self._unsettled:
                try:
                    more = await self._take_turn(is_queue_empty=not more)
                except StoreUnavailable:
                    self._may_have_lost_a_claim = True
                    await asyncio.sleep(_RETRY_S)
            for helper in helpers:
                helper.cancel()

    async def _take_turn(self, is_queue_empty: bool) -> bool:
        """Says whether messages are left."""
        pipeline = self._pipeline
        self._may_have_room.clear()
        room, overdraft = self._room()
        claim = await self._claim(room, overdraft, waits_for_bell=is_queue_empty and room > 0)
        for job_id in claim.dropped:
            if record := pipeline.drop(job_id):
                self._reporter.dropped(record)
        self._reporter.claimed([record for record, _ in claim.jobs])
        for record, message in claim.jobs:
            pipeline.start(record, message, claim.now)
        is_wanted = claim.more or self._assignment.preload
        if is_wanted and self._is_serving and pipeline.may_load():
            pipeline.load()
        elif not claim.jobs and (claim.more or not room):
            await self._may_have_room.wait()
        return claim.more

    def _room(self) -> tuple[int, int]:
        pipeline, replica = self._pipeline, self._assignment.replica_id
        if pipeline.state == "ready":
            room, overdraft = pipeline.room()
            # While it retires, it still takes what its own runs may be waiting for.
            return min(room, _MAX_CLAIM) * self._is_serving, min(overdraft, _MAX_CLAIM)
        if pipeline.may_load() or is_served_elsewhere(self._desk.fleet, pipeline.name, replica):
            return 0, 0
        return JOBS_FAILED_AT_ONCE * self._is_serving, 0

    async def _claim(self, room: int, overdraft: int, waits_for_bell: bool) -> Claim:
        """Nothing else claims, so the room can only grow while this waits."""
        pipeline, replica = self._pipeline, self._assignment.replica_id
        if self._may_have_lost_a_claim:
            known = [*pipeline.held, *(outcome.id for outcome in self._unsettled)]
            await self._claims.run(leases.disown(replica, known))
            self._may_have_lost_a_claim = False
        bell = ("BLPOP", keys.BELL_PREFIX + pipeline.name, _CLAIM_EVERY_S)
        claim = await self._claims.run(
            leases.exchange(replica, [], pipeline.name, room, len(pipeline.held), overdraft),
            after=bell if waits_for_bell else None,
        )
        for index, (record, _) in enumerate(claim.jobs):
            if record.stored and not record.stock:
                message = await self._store.command("GET", keys.message(record.id))
                claim.jobs[index] = record, message or b""
        return claim

    def _end(self, record: Record, outcome: Outcome) -> None:
        self._unsettled.append(outcome)
        self._reporter.ended(self._pipeline, [(record, outcome)])
        self._has_outcomes.set()

    async def _settle(self) -> None:
        while True:
            await self._has_outcomes.wait()
            outcomes = self._unsettled[:]
            try:
                await self._store.run(leases.settle(self._assignment.replica_id, outcomes))
            except StoreUnavailable:
                await asyncio.sleep(_RETRY_S)
                continue
            del self._unsettled[: len(outcomes)]
            self._may_have_room.set()
            if not self._unsettled:
                self._has_outcomes.clear()

    async def _do_chores(self) -> None:
        while True:
            self._reporter.flush()
            if self._link.receive() or (self._is_serving and is_past_cap(self._pipeline)):
                self._is_serving = False
            self._may_have_room.set()
            await asyncio.sleep(_CLAIM_EVERY_S)
