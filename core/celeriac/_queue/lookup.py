"""Reading jobs in any state, and ending them from outside the replica that may be running them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from celeriac import _tracing as tracing
from celeriac._eta import Backlog
from celeriac._jobs import Ended, Progress, Record, StepRecord, decode_entry, outline
from celeriac._queue.connection import PART_BYTES, Connection
from celeriac._queue.settlements import (
    ABANDONED,
    CANCELED,
    EXPIRED,
    Outcome,
    finished,
    result_entry,
)

CHUNK = 500
"""The most jobs in one call, so that no script holds Redis for long."""

LEVELS_IN_ORDER = (1, 2, 3, 4)


class Query(msgspec.Struct, omit_defaults=True):
    id: str
    listener: str | None = None
    is_step: bool = False
    """A run keeps its steps' results, even those that have left the result backend."""
    wants_log: bool = False


class Place(msgspec.Struct):
    position: int = 0
    backlog: Backlog = Backlog()


@dataclass(slots=True)
class Live:
    """A job that is queued or running, and where it stood at the time `now`."""

    record: Record
    place: Place
    now: float
    live_steps: list["Live"] = field(default_factory=list)

    @property
    def time_left_s(self) -> float:
        return (self.record.deadline_at or float("inf")) - self.now


Found = Live | Ended | None

_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_place = msgspec.msgpack.Decoder(Place).decode
_decode_progress = msgspec.json.Decoder(Progress).decode
_decode_step = msgspec.json.Decoder(StepRecord).decode


def live_record(packed: bytes, token: bytes | None) -> Record:
    """A claim doesn't rewrite the record. Its token has the job's start and batch size."""
    record = _decode_record(packed)
    if token:
        started_us, batch_size = token.split()
        record.status, record.attempts = "running", record.attempts + 1
        record.started_at, record.batch_size = int(started_us) / 1e6, int(batch_size)
    return record


async def read(redis: Connection, queries: Sequence[Query]) -> list[Found]:
    found = []
    for start in range(0, len(queries), CHUNK):
        chunk = queries[start : start + CHUNK]
        for item in await redis.script("read", queries=chunk, max_bytes=PART_BYTES):
            found.append(await _found(redis, item))
    return found


async def read_replicated(redis: Connection, queries: Sequence[Query]) -> list[Found]:
    """As `read`, for what is shown to callers, or acted on outside Redis."""
    socket = redis.next_socket
    found = await read(redis, queries)
    # That a job is missing needs it too: a primary that was cut off knows of no newer job.
    if any(not isinstance(it, Live) or it.record.progress or it.record.steps for it in found):
        await redis.await_replica(socket)
    return found


async def held(
    redis: Connection, replicas: Sequence[str] | None, epoch: int | None = None
) -> list[tuple[str, Record, str]]:
    """The jobs that these replicas hold, or all, each with its replica and its token."""
    replies = await redis.script("held", replicas=replicas, epoch=epoch)
    return [
        (replica.decode(), live_record(packed, token), token.decode())
        for replica, flat in replies
        for packed, token in pairs(flat)
    ]


async def waiting(
    redis: Connection,
    model: str,
    level: int,
    caller: str | None,
    limit: int,
    after: tuple[float, str] | None,
) -> list[tuple[float, str]]:
    """The start tags and ids of the next jobs at one level, in the order in which they will run."""
    flat, _ = await redis.script(
        "waiting", model=model, level=level, caller=caller, limit=limit, after=after
    )
    return [(float(tag), job_id.decode()) for job_id, tag in pairs(flat)]


async def interrupt(redis: Connection, jobs: Sequence[Found], outcome: Outcome) -> int:
    """End the live ones with their steps, or expire those that are overdue. Gives their number."""
    endings = {
        job.record.id: (job.record, *finished(job.record, ending, job.now))
        for root in jobs
        if isinstance(root, Live)
        for job, ending in _with_steps(root, outcome)
    }
    ordered, ended = list(endings.values()), 0
    for start in range(0, len(ordered), CHUNK):
        records, settlements, entries = zip(*ordered[start : start + CHUNK], strict=True)
        count = await redis.script("interrupt", *entries, jobs=settlements)
        # If some had ended otherwise, the script doesn't say which.
        if tracing.spans and count == len(records):
            tracing.spans.interrupted(records, redis.now())
        ended += count
    return ended


async def interrupt_ids(redis: Connection, ids: Sequence[str], outcome: Outcome) -> int:
    return await interrupt(redis, await read(redis, [Query(job_id) for job_id in ids]), outcome)


async def interrupt_backlog(
    redis: Connection, model: str, outcome: Outcome, caller: str | None = None
) -> tuple[int, bool]:
    """End a chunk of a model's waiting jobs. Gives their number, and whether more may be left."""
    for level in LEVELS_IN_ORDER:
        flat, has_messages = await redis.script(
            "waiting", model=model, level=level, caller=caller, limit=CHUNK, adopts=caller is None
        )
        if flat or has_messages:
            found = await read(redis, [Query(job_id.decode()) for job_id in flat[::2]])
            queued = [job for job in found if job and job.record.status == "queued"]
            return min(len(queued), await interrupt(redis, queued, outcome)), True
    return 0, False


async def revoke(redis: Connection, ids: Sequence[str]) -> None:
    """Celery's revoke: cancels jobs, also those whose messages no replica has seen yet."""
    entries = [result_entry(job_id, CANCELED, redis.now()) for job_id in ids]
    socket = redis.next_socket
    await redis.script("revoke", *entries, ids=ids)
    await interrupt_ids(redis, ids, CANCELED)
    await redis.await_stored(socket)


def pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _with_steps(job: Live, outcome: Outcome) -> Iterator[tuple[Live, Outcome]]:
    """A run comes before its steps, so that it ends before it can hear of their ending."""
    outlines = {step.id: step for step in job.record.steps or ()}
    for step in job.live_steps:
        status = "expired" if step.time_left_s <= 0 else "canceled"
        outlines[step.record.id] = msgspec.structs.replace(
            outlines[step.record.id], status=status, finished_at=step.now
        )
    yield job, replace(EXPIRED if job.time_left_s <= 0 else outcome, steps=list(outlines.values()))
    for step in job.live_steps:
        yield from _with_steps(step, ABANDONED)


async def _found(redis: Connection, item: Any) -> Found:
    if not isinstance(item, list) or len(item) == 1:
        entry = await redis.download(item[0]) if isinstance(item, list) else item
        return decode_entry(entry) if entry else None
    packed, token, place, steps, progress = item
    job = Live(live_record(packed, token), _decode_place(place), round(redis.now(), 6))
    job.record.progress = _decode_progress(progress) if progress else None
    if steps:
        live = [
            Query(step_id.decode(), is_step=True) for step_id, ended in pairs(steps) if not ended
        ]
        found = [step for step in await read(redis, live) if step]
        job.live_steps = [step for step in found if isinstance(step, Live)]
        job.record.steps = [_decode_step(ended) for ended in steps[1::2] if ended]
        job.record.steps += [outline(step.record) for step in found]
    return job
