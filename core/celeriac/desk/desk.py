"""Submit, look up, wait for and cancel jobs, at no cost in connections per caller."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis.exceptions import OutOfMemoryError

from celeriac.admission import allowance, refusal
from celeriac.desk.coalescer import Coalescer
from celeriac.desk.listener import Listener, Wake, rouse
from celeriac.desk.tickets import Submission, make_ticket
from celeriac.errors import (
    IdempotencyConflict,
    JobFailed,
    QuotaExceeded,
    Refused,
    StoreUnavailable,
    UnknownModel,
)
from celeriac.eta import Backlog, queued_eta_s, running_eta_s
from celeriac.fleet import Fleet, ModelSpec
from celeriac.jobs import Ended, Job, document
from celeriac.store import intake, keys, registry
from celeriac.store.connection import AsyncStore
from celeriac.store.intake import Live, Place, Query, Ticket, Verdict

_SURVEY_EVERY_S = 0.25
_RETRY_READ_S = 0.2
_UNADMITTED_MESSAGE_TTL_S = 60


class Replayed(Exception):
    """The submission's idempotency key already has a job."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id


class Desk:
    def __init__(self, store: AsyncStore) -> None:
        self.store = store
        self.fleet = Fleet()
        self._fleet_changed = asyncio.Event()
        self.listener = Listener(store, self._fleet_changed.set)
        self._admit = Coalescer(self._admit_all)
        self._read = Coalescer(self._read_all)
        self._survey = Coalescer(self._survey_once)
        self._is_closing = False

    @asynccontextmanager
    async def open(self, *duties: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """`duties` run beside the desk's own, until it closes."""
        duties = (self.listener.run(), self._follow_fleet(), *duties)
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
            self.store.close()

    def release_waiters(self) -> None:
        """End every wait, now and from now on. The jobs go on."""
        self._is_closing = True
        self.listener.rouse_all()

    async def survey(self) -> Fleet:
        return await self._survey(None)

    async def spec(self, model: str) -> ModelSpec:
        spec = self.fleet.specs.get(model) or (await self.survey()).specs.get(model)
        if spec is None:
            raise UnknownModel(model)
        return spec

    async def submit(self, job_id: str, submission: Submission, listen: bool) -> Live:
        """With `listen`, the outcome will reach a `Wake` that the caller already expects."""
        spec = await self.spec(submission.model)
        ticket, large_message = make_ticket(job_id, submission, spec)
        record = ticket.job
        if listen:
            record.listeners = [self.listener.name]
        if large_message and not await self._store_message(job_id, large_message):
            backlog = self.fleet.backlog(spec.name)
            verdict, place = (
                Verdict("redis_memory"),
                Place(0, backlog.ahead_of(record.level), backlog),
            )
        else:
            verdict, place = await self._admit(ticket)

        match verdict.result:
            case "accepted":
                record.created_at = place.now
                if ticket.deadline_s:
                    record.deadline_at = place.now + ticket.deadline_s
                return Live(record, place)
            case "replayed":
                raise Replayed(verdict.id)
            case "conflict":
                raise IdempotencyConflict
            case "unknown_model":
                raise UnknownModel(spec.name)
            case "orphan":
                raise JobFailed("canceled", "The run that this step belongs to has ended.")
            case _:
                raise self._refusal(spec, ticket, verdict, place)

    async def find(
        self,
        job_id: str,
        listen: bool = False,
        caller: str | None = None,
        parent: str | None = None,
    ) -> Live | Ended | None:
        listener = self.listener.name if listen else None
        return await self._read(Query(job_id, listener=listener, caller=caller, parent=parent))

    def cancel(self, job_id: str, caller: str | None = None) -> asyncio.Future[Live | Ended | None]:
        """It is sent whether or not the result is awaited."""
        return self._read(Query(job_id, cancel=True, caller=caller))

    async def wait(self, job: Live, wake: Wake, wait_s: float) -> Live | Ended | None:
        """Wait for a job that is being listened for, through outages of Redis.

        Gives the job as last seen when the time runs out, and None if it has left Redis.
        """
        job_id, give_up_at = job.record.id, time.monotonic() + wait_s
        # Reading a job past its deadline expires it, even with no worker or keeper running.
        look_in_s = _time_left_s(job)
        if ended := await self._woken(wake, min(wait_s, look_in_s)):
            return ended
        while True:
            wake = self.listener.expect(job_id)
            try:
                try:
                    found = await self.find(job_id, listen=True)
                    if not isinstance(found, Live):
                        return found
                    job, look_in_s = found, _time_left_s(found)
                except StoreUnavailable:
                    look_in_s = _RETRY_READ_S
                left_s = give_up_at - time.monotonic()
                if left_s <= 0 or self._is_closing:
                    return job
                if ended := await self._woken(wake, min(left_s, look_in_s)):
                    return ended
            finally:
                self.listener.forget(job_id, wake)

    def describe(self, job: Live | Ended) -> Job:
        record = job.record
        if isinstance(job, Ended):
            return document(record, job.output)
        place, eta_s = job.place, None
        if supply := self.fleet.supply(record.model):
            if record.started_at is None:
                eta_s = queued_eta_s(
                    supply, place.backlog, place.position, record.step_limit, record.level
                )
            else:
                elapsed_s = place.now - record.started_at
                eta_s = running_eta_s(
                    supply, place.backlog, record.batch_size or 1, elapsed_s, record.step_limit
                )
        return document(record, position=place.position, eta_s=eta_s)

    def _refusal(self, spec: ModelSpec, ticket: Ticket, verdict: Verdict, place: Place) -> Refused:
        is_quota = verdict.result == "quota"
        refused = refusal(
            "max_jobs" if is_quota else verdict.result,
            spec,
            self.fleet.supply(spec.name),
            place.backlog,
            place.position,
            ticket.deadline_s,
            ticket.job.step_limit,
            ticket.job.level,
        )
        if not is_quota:
            return refused
        message = f"The key {ticket.job.caller} has queued its quota of {ticket.max_queued} jobs."
        return QuotaExceeded(message, refused.retry_after_s, "quota", refused.eta_s)

    async def _woken(self, wake: Wake, timeout_s: float) -> Ended | None:
        if self._is_closing:
            return None
        timer = asyncio.get_running_loop().call_later(timeout_s, rouse, wake)
        try:
            return await wake
        finally:
            timer.cancel()

    async def _store_message(self, job_id: str, message: str) -> bool:
        try:
            await self.store.command(
                "SET", keys.message(job_id), message, "EX", _UNADMITTED_MESSAGE_TTL_S, "NX"
            )
        except OutOfMemoryError:
            return False
        return True

    async def _admit_all(self, tickets: list[Ticket]) -> list[tuple[Verdict, Place]]:
        await self._judge_deadlines([ticket for ticket in tickets if ticket.deadline_s])
        admissions = await self.store.run(intake.admit(tickets))
        backlogs = defaultdict(Backlog, admissions.backlogs)
        return [
            (verdict, Place(admissions.now, verdict.position, backlogs[ticket.job.model]))
            for ticket, verdict in zip(tickets, admissions.verdicts, strict=True)
        ]

    async def _judge_deadlines(self, tickets: list[Ticket]) -> None:
        if not tickets:
            return
        models = list({ticket.job.model for ticket in tickets})
        backlogs = dict(zip(models, await self.store.run(intake.backlogs(models)), strict=True))
        for ticket in tickets:
            model = ticket.job.model
            if ticket.deadline_s and (supply := self.fleet.supply(model)):
                allowed = allowance(
                    supply,
                    backlogs[model],
                    ticket.deadline_s,
                    ticket.job.step_limit,
                    ticket.job.level,
                )
                ticket.max_load, ticket.is_tight = allowed.max_load, allowed.is_tight

    async def _read_all(self, queries: list[Query]) -> list[Live | Ended | None]:
        return await self.store.run(intake.read(queries))

    async def _survey_once(self, callers: list[None]) -> list[Fleet]:
        self.fleet = await self.store.run(registry.survey())
        return [self.fleet] * len(callers)

    async def _follow_fleet(self) -> None:
        while True:
            self._fleet_changed.clear()
            with suppress(StoreUnavailable):
                await self.survey()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._fleet_changed.wait(), _SURVEY_EVERY_S)


def _time_left_s(job: Live) -> float:
    deadline_at = job.record.deadline_at
    return float("inf") if deadline_at is None else max(deadline_at - job.place.now, 0.001)
