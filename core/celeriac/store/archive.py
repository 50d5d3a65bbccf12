"""The log of outcomes that the keeper copies to SQL."""

from collections.abc import Sequence

from celeriac.jobs import Ended, decode_entry
from celeriac.store import keys
from celeriac.store.connection import Store, reaching_redis
from celeriac.store.scripts import Call, call

_MAX_BYTES_AT_ONCE = 8 * 2**20


def unarchived(store: Store) -> tuple[list[str], list[tuple[Ended, bytes | None]]]:
    """The oldest ids in the log, and those of their jobs that no Celery client has forgotten."""
    ids = store.run(
        call(
            "unarchived", lambda reply: [id.decode() for id in reply], max_bytes=_MAX_BYTES_AT_ONCE
        )
    )
    if not ids:
        return [], []
    with reaching_redis():
        stored = store.redis.mget([*map(keys.result, ids), *map(keys.message, ids)])
    jobs = [decode_entry(entry) if entry else None for entry in stored[: len(ids)]]
    return ids, [
        (job, message) for job, message in zip(jobs, stored[len(ids) :], strict=True) if job
    ]


def mark_archived(ids: Sequence[str], result_ttl_s: float) -> Call[bool]:
    """Gives whether there is more to do at once."""
    return call("mark_archived", bool, ids=ids, ttl_s=result_ttl_s)
