"""A replica's loop: pick a model's turn, settle and claim, run one step."""

import time
from collections import deque

from celeriac.jobs import Record
from celeriac.store.leases import Claim, Outcome
from celeriac_workers.replica.hosted import HostedModel
from celeriac_workers.replica.link import Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.memory import Memory, is_past_cap
from celeriac_workers.replica.queue import JOBS_FAILED_AT_ONCE, Queue
from celeriac_workers.replica.reporter import Reporter

_IDLE_WAIT_S = 0.2
_GATHER_POLL_S = 0.002
_STAND_BACK_S = 1.0


class Replica:
    def __init__(
        self, assignment: Assignment, link: Link[Retire], watchdog: Watchdog, reporter: Reporter
    ) -> None:
        self._assignment = assignment
        self._link = link
        self._watchdog = watchdog
        self._reporter = reporter
        self._memory = Memory(assignment.memory_budget)
        self._queue = Queue(assignment.redis_url, assignment.replica_id, self._held_ids)
        # In order of last use, which is the order of unloading and of listening for bells.
        self._models = {
            model.name: HostedModel(model, reporter.state_changed) for model in assignment.models
        }
        self._serving = set(self._models)
        self._turns: deque[HostedModel] = deque()
        self._standing_back: dict[str, float] = {}
        self._just_ran: HostedModel | None = None

    def run(self) -> None:
        self._preload()
        while self._serving or self._turns:
            if not self._turns and self._just_ran:
                self._expect_more(self._just_ran)
            elif model := self._next_turn():
                self._take_turn(model)
            else:
                self._retry_loads()
            self._reporter.flush()
            for retire in self._link.receive():
                self._serving -= set(retire.models)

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

    def _next_turn(self) -> HostedModel | None:
        """Models with work take turns. One that has none waits for its bell."""
        if len(self._turns) < len(self._models) and (
            rung := self._queue.next_bell(self._listening(), 0 if self._turns else _IDLE_WAIT_S)
        ):
            return self._models[rung]
        return self._turns.popleft() if self._turns else None

    def _listening(self) -> list[str]:
        now, in_turn = time.monotonic(), {model.name for model in self._turns}
        return [
            name
            for name in self._models
            if name in self._serving
            and name not in in_turn
            and self._standing_back.get(name, 0) <= now
        ]

    def _expect_more(self, model: HostedModel) -> None:
        """The next bell is likely to be this model's again, so its claim waits behind the bell."""
        self._just_ran, listening = None, self._listening()
        if model.name in listening and model.state == "ready":
            rung, claim = self._queue.claim_at_bell(
                listening, _IDLE_WAIT_S, model.name, model.room()
            )
            if rung and rung != model.name:
                self._turns.append(self._models[rung])
            self._run_claimed(model, self._accept(model, claim))

    def _take_turn(self, model: HostedModel) -> None:
        started = time.perf_counter()
        claim = self._exchange(model, self._room(model))
        if model.held and model.engine is not None:
            model.engine.charge(time.perf_counter() - started)
        self._run_claimed(model, claim)

    def _run_claimed(self, model: HostedModel, claim: Claim) -> None:
        if claim.more and model.name in self._serving and model.may_load():
            # Its jobs stay queued meanwhile, so a slow or fatal load is not held against them.
            self._load(model)
            # In the same turn, or the next model's load could unload it before it has run.
            claim = self._exchange(model, self._room(model))
        elif claim.jobs and len(claim.jobs) == len(model.held):
            self._gather(model, waited_s=claim.now - claim.jobs[0][0].created_at)

        if model.held:
            self._step(model)
        wants_more = (
            claim.more
            and model.name in self._serving
            and (model.state == "ready" or bool(claim.jobs))
        )
        if model.held or self._queue.unsettled or wants_more:
            self._turns.append(model)

    def _room(self, model: HostedModel) -> int:
        if model.name not in self._serving or model.may_load():
            return 0
        if model.state == "ready":
            return model.room()
        if self._queue.is_served_elsewhere(model.name):
            self._standing_back[model.name] = time.monotonic() + _STAND_BACK_S
            return 0
        return JOBS_FAILED_AT_ONCE

    def _exchange(self, model: HostedModel, room: int) -> Claim:
        return self._accept(model, self._queue.exchange(model.name, room, len(model.held)))

    def _accept(self, model: HostedModel, claim: Claim) -> Claim:
        for job_id in claim.dropped:
            self._drop(job_id)
        if claim.jobs:
            self._reporter.claimed([record for record, _ in claim.jobs])
            held = [
                (record, model.hold(record, message, claim.now)) for record, message in claim.jobs
            ]
            self._finish(model, [(record, outcome) for record, outcome in held if outcome])
        return claim

    def _gather(self, model: HostedModel, waited_s: float) -> None:
        """Let a batch fill until its oldest job has waited `batch.max_wait_s`."""
        until = time.monotonic() + model.manifest.batch.max_wait_s - max(0.0, waited_s)
        while (left_s := until - time.monotonic()) > 0 and model.room():
            time.sleep(min(left_s, _GATHER_POLL_S))
            self._exchange(model, model.room())

    def _step(self, model: HostedModel) -> None:
        only_job = next(iter(model.held)) if len(model.held) == 1 else ""
        self._watchdog.arm(model.manifest.timeout_s, only_job)
        ended = model.step()
        self._watchdog.disarm()
        self._finish(model, ended)
        self._just_ran = model
        self._models[model.name] = self._models.pop(model.name)
        if self._serving and is_past_cap(model):
            self._serving.clear()

    def _finish(self, model: HostedModel, ended: list[tuple[Record, Outcome]]) -> None:
        if ended:
            self._queue.unsettled += [outcome for _, outcome in ended]
            self._reporter.ended(model, ended)

    def _drop(self, job_id: str) -> None:
        for model in self._models.values():
            if record := model.held.get(job_id):
                model.drop(job_id)
                self._reporter.dropped(record)

    def _held_ids(self) -> list[str]:
        return [job_id for model in self._models.values() for job_id in model.held]
