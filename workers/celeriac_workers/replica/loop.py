"""A replica's loop: settle and claim in one round trip, then run one step of a model."""

import time
from collections.abc import Coroutine
from typing import Any

from celeriac import _tracing as tracing
from celeriac._jobs import Record
from celeriac._queue import registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.consumer import Claim, Consumer
from celeriac._queue.files import FileStore
from celeriac._queue.settlements import CANCELED, Outcome
from celeriac.errors import StoreUnavailable
from celeriac_workers.replica.call_watcher import CallWatcher
from celeriac_workers.replica.held_files import HeldFiles
from celeriac_workers.replica.hosted import JOBS_FAILED_AT_ONCE, HostedModel
from celeriac_workers.replica.link import Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.memory import Memory, is_past_cap
from celeriac_workers.replica.reporter import Reporter

_IDLE_WAIT_S = 0.2
_GATHER_POLL_S = 0.002
_STAND_BACK_S = 1.0
# An idle model waits for all of its jobs' files, so that they can share a call. It waits less
# while another model waits for its turn.
_FILES_WAIT_S, _FILES_WAIT_IN_TURN_S = 0.1, 0.005
# Between steps this slow, a nearby Redis gets a moment to answer, so that new jobs join at once.
_SLOW_STEP_S, _MOMENT_SHARE = 0.05, 0.02
# A call to Redis costs a tenth of a fast step, so a generator with nothing to send asks less often.
_GENERATOR_POLL_S = 0.008


class Replica:
    def __init__(
        self, assignment: Assignment, link: Link[Retire], watchdog: Watchdog, reporter: Reporter
    ) -> None:
        self._assignment = assignment
        self._link = link
        self._watchdog = watchdog
        self._reporter = reporter
        self._memory = Memory(assignment.memory_budget)
        self._redis = BlockingConnection(assignment.redis)
        files = FileStore.at(assignment.files_url)
        self._consumer = Consumer(assignment.replica_id, self._redis, files)
        self._watcher = CallWatcher(self._consumer, self._redis)
        # In order of last use, which is the order of unloading and of waking.
        self._models = {
            model.name: HostedModel(
                model,
                reporter.state_changed,
                HeldFiles(files, assignment.replica_id),
                self._watcher,
            )
            for model in assignment.models
        }
        self._serving = set(self._models)
        self._standing_back: dict[str, float] = {}
        # Models take turns: those whose queue to ask next, and those that hold jobs.
        self._to_ask: list[HostedModel] = []
        self._to_step: list[HostedModel] = []
        self._in_flight: Coroutine[Any, Any, bool] | None = None
        self._step_s = self._step_ended_at = self._asked_at = 0.0
        self._generating: HostedModel | None = None
        """The model of the last step, if it is a generator whose jobs went on from there."""

    def run(self) -> None:
        self._preload()
        while self._serving or self._to_step or self._to_ask or self._in_flight:
            self._exchange()
            if self._to_step:
                self._step(self._to_step.pop(0))
            self._reporter.flush()
            for retire in self._link.receive():
                self._serving -= set(retire.models)

    def _exchange(self) -> None:
        """A generator's round trip overlaps its next step. Any other model waits for the reply."""
        if self._in_flight:
            self._advance(wait_s=0)
        if not (self._in_flight or self._can_skip_exchange()):
            self._asked_at = time.monotonic()
            self._in_flight = self._ask() if self._to_ask else self._wait_for_work()
            self._advance(wait_s=_MOMENT_SHARE * self._step_s if self._step_s > _SLOW_STEP_S else 0)

    def _can_skip_exchange(self) -> bool:
        """Only while one generator is running, and no other model waits for a turn."""
        return (
            self._to_step == self._to_ask == [self._generating]
            and not self._consumer.unsettled
            and time.monotonic() - self._asked_at < _GENERATOR_POLL_S
        )

    def _advance(self, wait_s: float) -> None:
        assert self._in_flight
        is_generating = self._to_step and all(model.is_generator for model in self._to_step)
        if self._redis.advance(self._in_flight, wait_s if is_generating else None):
            self._in_flight = None

    async def _ask(self) -> bool:
        model, started = self._to_ask.pop(0), time.perf_counter()
        others = [name for name in self._listening() if name != model.name]
        room, was_idle = await self._room(model), not model.held
        claim = await self._consumer.exchange(model.name, room, len(model.held), others=others)
        if model.engine is not None and was_idle and claim.jobs:
            model.engine.charge(time.perf_counter() - started)
        await self._take(model, claim)
        while claim.has_high and self._give_way(model):
            claim = await self._consumer.exchange(model.name, model.room(), len(model.held))
            await self._take(model, claim)
        return True

    def _give_way(self, model: HostedModel) -> bool:
        """Hand a low job back, to go on from its log later."""
        if model.name not in self._serving or not (yielded := model.give_way()):
            return False
        record, entries = yielded
        for entry in entries:
            self._consumer.log(record.id, entry)
        self._finish(model, [(record, Outcome("deferred"))])
        return True

    async def _wait_for_work(self) -> bool:
        """Sends the wait and a claim for the likeliest model together, which saves a round trip."""
        if listening := self._listening():
            model = self._models[listening.pop()]
            claim = await self._consumer.exchange(
                model.name, model.room(), 0, others=listening, wait_s=_IDLE_WAIT_S
            )
            if claim.more:
                _add(self._to_ask, model)
            await self._take(model, claim)
        else:
            time.sleep(_IDLE_WAIT_S)
        if not (self._to_ask or self._to_step):
            self._retry_loads()
        return True

    async def _take(self, model: HostedModel, claim: Claim) -> None:
        self._hold(model, claim)
        if claim.other:
            _add(self._to_ask, self._models[claim.other])
        is_wanted = claim.more and model.name in self._serving
        if is_wanted and model.may_load():
            # Its jobs stay queued meanwhile, so a slow or fatal load is not held against them.
            self._load(model)
            # Before any other, whose load could unload this one before it has run.
            self._to_ask = [model, *(other for other in self._to_ask if other is not model)]
        elif claim.jobs and len(claim.jobs) == len(model.held):
            await self._gather(model, claim.jobs[0].record.created_at)
        if model.held and model not in self._to_step:
            self._to_step.insert(0, model)
        if model.held or claim.jobs or (is_wanted and model.state == "ready"):
            _add(self._to_ask, model)

    def _drop(self, ids: list[str]) -> None:
        for job_id in ids:
            for holder in self._models.values():
                if record := holder.drop(job_id):
                    self._reporter.dropped(record)

    def _hold(self, model: HostedModel, claim: Claim) -> None:
        self._drop(claim.dropped)
        if claim.jobs:
            self._reporter.claimed([job.record for job in claim.jobs])
            now = self._redis.now()
            held = [(job.record, model.hold(job, now)) for job in claim.jobs]
            self._finish(model, [(record, outcome) for record, outcome in held if outcome])

    async def _gather(self, model: HostedModel, oldest_at: float) -> None:
        """Let a batch fill until its oldest job has waited `batch.max_wait_s`."""
        until = min(oldest_at, self._redis.now()) + model.manifest.batch.max_wait_s
        while (left_s := until - self._redis.now()) > 0 and model.room():
            await self._redis.sleep(min(left_s, _GATHER_POLL_S))
            claim = await self._consumer.exchange(model.name, model.room(), len(model.held))
            self._hold(model, claim)

    def _step(self, model: HostedModel) -> None:
        if model.files.transfers:
            wait_s = _FILES_WAIT_IN_TURN_S if self._to_step else _FILES_WAIT_S
            self._finish(model, model.take_transferred(self._redis.now(), wait_s))
        if not model.held:  # Its jobs have been dropped.
            return
        if model.files.storing:  # Its next call might write to the same paths.
            self._to_step.append(model)
            return
        only_job, started = next(iter(model.held)) if len(model.held) == 1 else "", time.monotonic()
        if self._generating and self._generating.engine:
            self._generating.engine.charge(started - self._step_ended_at)
        self._watchdog.arm(model.manifest.timeout_s, only_job)
        events, ended = model.step()
        self._watchdog.disarm()
        self._step_ended_at = time.monotonic()
        self._step_s = self._step_ended_at - started
        self._generating = model if model.is_generator and model.held else None
        if tracing.spans and not model.is_generator:
            tracing.spans.batch([record for record, _ in ended], self._step_s)
        if dropped := self._watcher.stop():
            ended = [(job, CANCELED if job.id in dropped else outcome) for job, outcome in ended]
            self._drop(dropped)
        for job_id, event in events:
            self._consumer.log(job_id, event)
        for job_id, progress in model.progress():
            self._consumer.report(job_id, progress)
        self._finish(model, ended)
        if model.held:
            self._to_step.append(model)
        self._models[model.name] = self._models.pop(model.name)
        if self._serving and is_past_cap(model):
            self._serving.clear()

    def _finish(self, model: HostedModel, ended: list[tuple[Record, Outcome]]) -> None:
        if ended := model.conclude(ended):
            ttl_s = None if model.manifest.history else self._assignment.result_ttl_s
            for record, outcome in ended:
                self._consumer.finish(record.id, outcome, ttl_s)
            self._reporter.ended(model, ended)
            _add(self._to_ask, model)

    def _listening(self) -> list[str]:
        """The models to be woken for."""
        now, asked = time.monotonic(), {model.name for model in self._to_ask}
        return [
            name
            for name in self._models
            if name in self._serving
            and name not in asked
            and self._standing_back.get(name, 0) <= now
        ]

    async def _room(self, model: HostedModel) -> int:
        if model.name not in self._serving or model.may_load():
            return 0
        if model.state == "ready":
            return model.room()
        try:
            cluster = await registry.read_cluster(self._redis)
        except StoreUnavailable:
            return 0
        if cluster.is_served_elsewhere(model.name, self._assignment.replica_id):
            self._standing_back[model.name] = time.monotonic() + _STAND_BACK_S
            return 0
        return JOBS_FAILED_AT_ONCE

    def _preload(self) -> None:
        for name, cause in self._assignment.unloadable.items():
            self._models[name].give_up(cause)
        for name in self._assignment.preload:
            model = self._models[name]
            is_first = not any(other.state == "ready" for other in self._models.values())
            if model.may_load() and (is_first or self._memory.has_room_for(model)):
                self._load(model)
        self._reporter.started()

    def _retry_loads(self) -> None:
        for name in self._serving.intersection(self._assignment.preload):
            model = self._models[name]
            if model.state == "failed" and model.may_load():
                self._load(model)

    def _load(self, model: HostedModel) -> None:
        self._memory.load(model, self._assignment.device, self._models.values())
        self._models[model.name] = self._models.pop(model.name)


def _add(turns: list[HostedModel], model: HostedModel) -> None:
    if model not in turns:
        turns.append(model)
