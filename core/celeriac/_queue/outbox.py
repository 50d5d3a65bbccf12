"""Work that follows an outcome. It is posted atomically with the outcome and done at least once."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from celeriac._queue.connection import Connection
from celeriac._queue.lookup import CHUNK

Outbox = Literal["webhooks", "continuations"]


@dataclass(frozen=True, slots=True)
class Entry:
    outbox: Outbox
    job_id: str
    key: bytes
    """Holds the job's result entry, and for a continuation a newline and its Celery message."""
    tries: int


async def take(redis: Connection, outbox: Outbox, limit: int, hold_s: float) -> list[Entry]:
    socket = redis.next_socket
    reply = await redis.script("outbox_take", outbox=outbox, limit=limit, hold_s=hold_s)
    if reply:
        await redis.await_replica(socket)
    return [Entry(outbox, job_id.decode(), key, tries) for job_id, key, tries in reply]


async def hold(redis: Connection, outbox: Outbox, held: Collection[str], hold_s: float) -> None:
    """Keep taken jobs from falling due. One that leaves `held` meanwhile is let be."""
    ids = list(held)
    for start in range(0, len(ids), CHUNK):
        some = [job_id for job_id in ids[start : start + CHUNK] if job_id in held]
        await redis.script("outbox_hold", outbox=outbox, ids=some, hold_s=hold_s)


async def close(redis: Connection, entry: Entry) -> None:
    await redis.script("outbox_close", outbox=entry.outbox, id=entry.job_id)


async def postpone(redis: Connection, entry: Entry, delay_s: float, tries: int) -> None:
    await redis.script(
        "outbox_close", outbox=entry.outbox, id=entry.job_id, retry_in_s=delay_s, tries=tries
    )
