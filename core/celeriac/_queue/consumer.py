"""A replica's side of the queue, for models and pipelines alike: claim, settle and recover.

It waits out outages of Redis, and keeps each outcome until Redis has it.
"""

import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from celeriac import _messages as messages
from celeriac import _tracing as tracing
from celeriac._jobs import JobError, Progress, Record, output_text
from celeriac._logs import Outage
from celeriac._queue import keys, lookup
from celeriac._queue.connection import PART_BYTES, Command, Connection
from celeriac._queue.files import MAX_OUTPUT_IN_REDIS_BYTES, FileStore
from celeriac._queue.settlements import EXPIRED, Outcome, Settlement, finished, requeued
from celeriac._usage import SharedTime
from celeriac.errors import StoreUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 0.1
# Results that outgrow their jobs by less than this are written even to a full Redis.
_SMALL_GROWTH_BYTES = 1024
_MAX_ENTRY_BYTES = 500 * 2**20  # A Redis string holds 512 MiB.


@dataclass(slots=True)
class Claimed:
    record: Record
    token: str
    """Proves that this claim of the job is the latest."""
    payload: bytes | None
    """None while the file store that has it is away."""
    events: list[Any] = field(default_factory=list)
    """What a streamed job logged in its earlier attempts."""
    logged: int = 0


@dataclass(slots=True)
class Claim:
    jobs: list[Claimed]
    dropped: list[str]
    """Jobs to stop working on: they have ended elsewhere, or were taken back."""
    more: bool
    """Whether the model's queue has jobs left."""
    other: str | None
    """Another model that may have work."""
    has_high: bool = False
    """Whether high jobs are left, for which a replica that held jobs had no room."""


class _Log(msgspec.Struct):
    """Events to append to a job's log, of which the first has the number `offset`."""

    id: str
    token: str
    reply_to: str | None
    offset: int
    events: list[str]


class _Report(msgspec.Struct):
    """A job's progress, as JSON."""

    id: str
    token: str
    reply_to: str | None
    progress: str


class Consumer:
    def __init__(self, replica: str, redis: Connection, files: FileStore | None = None) -> None:
        self.running: dict[str, Claimed] = {}
        self._replica = replica
        self._redis = redis
        self._files = files
        self._outage = Outage(log, "Redis")
        self._epoch = 0
        self._sockets_known: dict[Connection, int] = {}
        self._unsettled: deque[tuple[Settlement, bytes, int]] = deque()
        self._logs: dict[str, _Log] = {}
        self._reports: dict[str, _Report] = {}
        self._dropped: list[str] = []
        self._is_settling = self._must_recover = False
        self._busy_since: dict[str, float] = {}
        self._shared_time = SharedTime()

    @property
    def unsettled(self) -> int:
        """The outcomes, logs and reports of progress that Redis doesn't have yet."""
        return len(self._unsettled) + len(self._logs) + len(self._reports)

    def log(self, job_id: str, event: Any) -> None:
        """Add to a streamed job's log with the next round trip, if the lease still holds."""
        if (job := self.running.get(job_id)) is None:
            return
        if job_id not in self._logs:
            self._logs[job_id] = _Log(job_id, job.token, job.record.reply_to, job.logged, [])
        self._logs[job_id].events.append(msgspec.json.encode(event).decode())
        job.logged += 1

    def report(self, job_id: str, progress: Progress) -> None:
        """Set a job's progress with the next round trip, if the lease still holds."""
        if (job := self.running.get(job_id)) and progress != job.record.progress:
            job.record.progress, text = progress, msgspec.json.encode(progress).decode()
            self._reports[job_id] = _Report(job_id, job.token, job.record.reply_to, text)

    def finish(self, job_id: str, outcome: Outcome, ttl_s: float | None = None) -> None:
        """Have the next round trip settle a job. With `ttl_s`, a success stays out of history."""
        job, now = self.running.pop(job_id, None), self._redis.now()
        if job is None:  # It has been dropped, and the next claim will say so.
            return
        record, share_s = job.record, self._shared_time.leave(job_id, time.monotonic())
        record.run_share_s = round(record.run_share_s + share_s, 6)
        if outcome.status == "deferred":
            if tracing.spans:
                tracing.spans.finished(record, outcome, now)
            record.attempts -= 1
            self._unsettled.append((*requeued(record, job.token, outcome.until_at), 0))
            return
        if record.deadline_at and record.deadline_at <= now:
            outcome = replace(EXPIRED, steps=outcome.steps)
        elif len(outcome.output) > MAX_OUTPUT_IN_REDIS_BYTES:
            outcome = self._with_output_apart(record, outcome)
        if tracing.spans:
            tracing.spans.finished(record, outcome, now)
        settlement, entry = finished(record, outcome, now, job.token, ttl_s)
        if outcome.status == "succeeded":
            settlement.continues = record.stock and messages.decode(job.payload or b"").has_canvas
        self._unsettled.append((settlement, entry, len(entry) - record.size))

    async def exchange(
        self,
        model: str,
        room: int,
        holding: int,
        *,
        nested_room: int = 0,
        others: Sequence[str] = (),
        wait_s: float = 0,
        is_in_call: bool = False,
    ) -> Claim:
        """Settle what has ended, then claim up to `room` jobs of `model` to join `holding` others.

        Up to `nested_room` runs that other pipelines wait for are claimed beyond that. With
        `wait_s`, it first waits that long for work of `model` or of `others`, and settles nothing.
        Jobs that have ended elsewhere still count as running while the replica `is_in_call`.
        """
        wait = ("BLPOP", *(keys.WAKEUP + m for m in (*others, model)), wait_s) if wait_s else ()
        asked = {
            "model": model,
            "room": room,
            "holding": holding,
            "nested_room": nested_room or None,
            "is_in_call": is_in_call or None,
        }

        async def attempt() -> Claim:
            if self._must_recover:
                await self._recover()
            woken, reply = await self._call(
                self._redis,
                wait,
                epoch=self._epoch,
                others=None if wait else others or None,
                **asked,
            )
            _, dropped, more, other, token, taken, streamed, has_high = reply
            self._drop(dropped.split() if dropped else ())
            for job_id in (streamed or b"").decode().split():
                if job := self.running.get(job_id):
                    job.record.streamed = True
            jobs = [await self._open(blob, length, token) for _, blob, length in taken]
            other = (woken[0] if woken else other or b"").decode().removeprefix(keys.WAKEUP)
            claim = self._accept(model, jobs, bool(more), other)
            claim.has_high = bool(has_high)
            return claim

        return await self._persist(self._redis, attempt)

    async def settle(self, redis: Connection) -> None:
        """Settle on another connection, for a replica whose claim may be waiting for work."""
        while self.unsettled and not self._is_settling:
            await self._persist(redis, lambda: self._call(redis, ()))

    async def _persist(self, redis: Connection, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                result = await attempt()
            except StoreUnavailable as error:
                self._outage.begin(error)
                self._must_recover = True
                await redis.sleep(_RETRY_S)
            else:
                self._outage.end()
                # A new primary may never have heard of the last claims and outcomes.
                known = self._sockets_known.get(redis, redis.sockets_opened)
                self._must_recover |= known != redis.sockets_opened
                self._sockets_known[redis] = redis.sockets_opened
                return result

    async def _call(self, redis: Connection, wait: Command, **claim: Any) -> tuple[Any, Any]:
        """Settle in as many calls as the outcomes need, and claim in the last of them."""
        if wait or self._is_settling or not self.unsettled:
            woken, reply = await redis.script_after(
                wait, "exchange", replica=self._replica, **claim
            )
            self._drop(reply[0])
            return woken, reply
        self._is_settling = True
        try:
            while True:
                count = self._fitting_outcomes()
                is_last = count == len(self._unsettled)
                reply = await self._settle(redis, count, claim if is_last else {})
                if is_last:
                    return None, reply
        finally:
            self._is_settling = False

    def _fitting_outcomes(self) -> int:
        size = 0
        for count, (_, entry, _) in enumerate(self._unsettled, 1):
            if (size := size + len(entry)) > PART_BYTES:
                return count
        return len(self._unsettled)

    async def _settle(self, redis: Connection, count: int, claim: dict[str, Any]) -> Any:
        batch = [self._unsettled[n] for n in range(count)]
        jobs, entries = [job for job, _, _ in batch], [entry for _, entry, _ in batch]
        are_large = sum(growth for _, _, growth in batch) > count * _SMALL_GROWTH_BYTES
        if batch and len(entries[-1]) > PART_BYTES:
            jobs[-1].upload = await redis.upload(entries[-1], is_input=False)
            if jobs[-1].upload is None:
                raise _no_room()
            entries[-1], are_large = b"", False
        logs, reports = list(self._logs.values()), list(self._reports.values())
        sent = [len(each.events) for each in logs]
        reply = await redis.script(
            "exchange",
            *entries,
            replica=self._replica,
            jobs=jobs,
            logs=logs or None,
            reports=reports or None,
            are_large=are_large or None,
            busy=self._busy_sample(jobs[0].model) if jobs else None,
            **claim,
        )
        if reply is None:
            raise _no_room()
        for _ in range(count):
            self._unsettled.popleft()
        for report in reports:
            if self._reports.get(report.id) is report:
                del self._reports[report.id]
        for each, appended in zip(logs, sent, strict=True):
            each.offset, each.events = each.offset + appended, each.events[appended:]
            if not each.events:
                self._logs.pop(each.id, None)
        self._drop(reply[0])
        # Redis may still count a job as held here, if it is only the log's end that it has lost.
        self._must_recover |= bool(reply[0])
        return reply

    async def _recover(self) -> None:
        """After a call whose reply never came: it may have claimed jobs, or dropped some."""
        self._epoch += 1
        self._must_recover = False
        held = await lookup.held(self._redis, [self._replica], self._epoch)
        known = {(job.id, job.token) for job, _, _ in self._unsettled}
        known |= {(job_id, job.token) for job_id, job in self.running.items()}
        for _, record, token in held:
            if (record.id, token) not in known:
                record.attempts -= 1
                self._unsettled.append((*requeued(record, token), 0))
        still_held = {record.id for _, record, _ in held}
        self._drop([job_id.encode() for job_id in self.running if job_id not in still_held])
        if self.unsettled:
            await self._call(self._redis, ())

    async def _open(self, blob: bytes, length: int, token: bytes) -> Claimed:
        packed, payload = (blob, b"") if length < 0 else (blob[:length], blob[length:])
        job = Claimed(record := lookup.live_record(packed, token), token.decode(), payload)
        if record.stored:
            job.payload = await self._redis.download(keys.PAYLOAD + record.id) or b""
        elif record.input_file and self._files:
            job.payload = await self._read_file(self._files, record.caller, record.input_file)
        if record.has_log:
            events = await self._redis.command("LRANGE", keys.EVENTS + record.id, 0, -1)
            job.events, job.logged = list(map(msgspec.json.decode, events)), len(events)
        return job

    async def _read_file(self, files: FileStore, owner: str | None, name: str) -> bytes | None:
        try:
            return await self._redis.call_blocking(files.read_whole, owner, name)
        except FileNotFoundError:
            return b""
        except StoreUnavailable:  # The store logs its outage.
            return None

    def _accept(self, model: str, jobs: list[Claimed], more: bool, other: str) -> Claim:
        for job in jobs:
            if job.record.id in self.running:  # Its lease ran out, and this replica got it again.
                self._drop([job.record.id.encode()])
            self.running[job.record.id] = job
            self._shared_time.join(job.record.id, time.monotonic())
            if tracing.spans:
                tracing.spans.claimed(job.record, job.payload, self._redis.now())
        if jobs:
            self._busy_since.setdefault(model, self._redis.now())
        dropped, self._dropped = self._dropped, []
        return Claim(jobs, dropped, more, other if other and other != model else None)

    def _drop(self, ids: Sequence[bytes]) -> None:
        for job_id in map(bytes.decode, ids):
            self._logs.pop(job_id, None)
            if self.running.pop(job_id, None):
                self._shared_time.leave(job_id, time.monotonic())
                self._dropped.append(job_id)
                if tracing.spans:
                    tracing.spans.dropped(job_id)
        if not (self.running or self._unsettled):
            self._busy_since.clear()

    def _busy_sample(self, model: str) -> str | None:
        """The time for which this replica has held the model's jobs, since it last said."""
        since, now = self._busy_since.pop(model, None), self._redis.now()
        if any(job.record.model == model for job in self.running.values()):
            self._busy_since[model] = now
        return None if since is None else f"{model} busy {(now - since) * 1e6:.0f}"

    def _with_output_apart(self, record: Record, outcome: Outcome) -> Outcome:
        if self._files and record.takes_file:
            with suppress(StoreUnavailable):  # Redis takes it then.
                record.output_file = self._files.write(record.caller, record.id, [outcome.output])
                record.output_size = len(outcome.output)
                record.output_has_text = output_text(outcome.output) is not None
                return replace(outcome, output=msgspec.json.encode({"$file": record.output_file}))
        if len(outcome.output) + len(outcome.tagged_output) <= _MAX_ENTRY_BYTES:
            return outcome
        message = (
            f"The output is over {_MAX_ENTRY_BYTES >> 20} MiB, and has no file store to go to."
        )
        error = JobError("model_error", message)
        return replace(outcome, status="failed", error=error, tagged_output=b"")


def _no_room() -> StoreUnavailable:
    error = StoreUnavailable()
    error.__cause__ = MemoryError("Its memory is too full for large outputs, which wait meanwhile.")
    return error
