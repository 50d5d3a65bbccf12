"""The log of outcomes that the keeper copies to SQL."""

from dataclasses import dataclass

from celeriac.jobs import Ended, decode_entry
from celeriac.store import keys
from celeriac.store.connection import Store, reaching_redis
from celeriac.store.scripts import Call, call

_MAX_BYTES_AT_ONCE = 8 * 2**20


@dataclass(frozen=True)
class Unarchived:
    ids: list[str]
    jobs: list[tuple[Ended, bytes | None]]
    """Those that no Celery client has forgotten, each with its message if it failed."""
    failed: list[str]


def unarchived(store: Store) -> Unarchived:
    """The oldest outcomes in the log."""
    ids = store.run(
        call(
            "unarchived", lambda reply: [id.decode() for id in reply], max_bytes=_MAX_BYTES_AT_ONCE
        )
    )
    if not ids:
        return Unarchived([], [], [])
    with reaching_redis():
        stored = store.redis.mget([*map(keys.result, ids), *map(keys.message, ids)])
    jobs = [decode_entry(entry) if entry else None for entry in stored[: len(ids)]]
    messages = stored[len(ids) :]
    return Unarchived(
        ids,
        [(job, message) for job, message in zip(jobs, messages, strict=True) if job],
        [job_id for job_id, message in zip(ids, messages, strict=True) if message],
    )


def mark_archived(batch: Unarchived, result_ttl_s: float) -> Call[bool]:
    """Gives whether there is more to do at once."""
    return call("mark_archived", bool, ids=batch.ids, failed=batch.failed, ttl_s=result_ttl_s)
