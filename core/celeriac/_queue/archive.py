"""The log of outcomes that the keeper copies to SQL."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from celeriac._jobs import Ended, decode_entry
from celeriac._queue import keys
from celeriac._queue.connection import PART_BYTES, Connection
from celeriac._queue.lookup import CHUNK
from celeriac._queue.settlements import SMALL_ENTRY_BYTES
from celeriac._usage import JobUsage, usage_of

_MAX_BYTES_AT_ONCE = 2 * PART_BYTES

_decode_usage = msgspec.json.Decoder(JobUsage).decode


@dataclass
class Unarchived:
    ids: list[str] = field(default_factory=list)
    jobs: list[tuple[Ended, bytes | None]] = field(default_factory=list)
    """Those that no Celery client has forgotten, each with its payload if it failed."""
    failed: list[str] = field(default_factory=list)
    usage: list[JobUsage] = field(default_factory=list)
    transient: set[str] = field(default_factory=set)
    """Those that stay out of history, and are only counted."""


async def unarchived(redis: Connection) -> Unarchived:
    """The oldest outcomes in the log."""
    batch, logged, entry_bytes = Unarchived(), list[tuple[str, str]](), 0
    socket = redis.next_socket
    if items := await redis.command("LRANGE", keys.OUTCOMES, 0, CHUNK - 1):
        await redis.await_replica(socket)
    for item in items:
        job_id, _, rest = item.decode().partition(" ")
        size, _, usage = rest.partition(" ")
        entry_bytes += int(size or SMALL_ENTRY_BYTES)
        if logged and entry_bytes > _MAX_BYTES_AT_ONCE:
            break
        logged.append((job_id, usage))
        if size == "0":
            batch.transient.add(job_id)
    ids = [job_id for job_id, _ in logged if job_id not in batch.transient]
    names = [keys.RESULT + job_id for job_id in ids]
    # Only a job that comes alone can be past the bound.
    if len(ids) > 1:
        entries = await redis.command("MGET", *names)
    else:
        entries = [await redis.download(name) for name in names]
    entry_of, payload_bytes = dict(zip(ids, entries, strict=True)), 0
    for job_id, usage in logged:
        batch.ids.append(job_id)
        if usage:
            batch.usage.append(_decode_usage(usage))
        if job_id in batch.transient:
            continue
        job, payload = decode_entry(entry) if (entry := entry_of[job_id]) else None, None
        if job is None or job.record.status == "failed":
            batch.failed.append(job_id)
            payload = await redis.download(keys.PAYLOAD + job_id)
        if job:
            batch.jobs.append((job, payload))
        if job and not usage:
            batch.usage.append(usage_of(job.record))
        if payload and (payload_bytes := payload_bytes + len(payload)) > _MAX_BYTES_AT_ONCE:
            break
    return batch


async def mark_archived(redis: Connection, batch: Unarchived, result_ttl_s: float) -> bool:
    """Gives whether there is more to do at once."""
    # No Celery client reads these, and they would make Redis grow with the size of a batch.
    unwanted = {job.record.id for job, _ in batch.jobs if job.record.in_batch}
    not_kept = unwanted | batch.transient
    return bool(
        await redis.script(
            "mark_archived",
            first=batch.ids[0] if batch.ids else None,
            count=len(batch.ids),
            kept=" ".join(job_id for job_id in batch.ids if job_id not in not_kept),
            unwanted=list(unwanted),
            failed=batch.failed,
            ttl_s=result_ttl_s,
        )
    )


async def is_behind(redis: Connection) -> bool:
    """Whether so many outcomes wait that the keeper archives them without a pause."""
    return bool(await redis.command("LLEN", keys.OUTCOMES) >= CHUNK)


async def forget_transient(redis: Connection, ids: Sequence[str]) -> None:
    """Delete those of these results that stay out of history, and so only wait to expire."""
    if ids:
        await redis.send(*(("PEXPIRE", keys.RESULT + job_id, 0, "XX") for job_id in ids))
