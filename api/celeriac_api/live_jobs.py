"""Pages of the jobs that are queued or running. Ended jobs are listed from history."""

from celeriac._cursors import make_cursor, read_cursor
from celeriac._queue import lookup
from celeriac._queue.lookup import LEVELS_IN_ORDER, Live, Query
from celeriac._queue.producer import Producer

Page = tuple[list[Live], str | None]

_Place = tuple[str, int, float, str]
"""A model, a priority level, a job's score in that queue (see `lua/lib/fair.lua`), and its id."""


async def queued(
    producer: Producer, model: str, caller: str | None, cursor: str, limit: int
) -> Page:
    """Model by model, in the order in which they will run."""
    cluster, places = await producer.read_cluster(), list[_Place]()
    last = read_cursor(cursor, _Place) if cursor else ("", 0, 0, "")
    for name in sorted(cluster.specs.keys() & {model} if model else cluster.specs):
        for level in LEVELS_IN_ORDER if any(cluster.backlog(name).queued) else ():
            if (name, level) >= last[:2] and (room := limit + 1 - len(places)):
                after = last[2:] if (name, level) == last[:2] else None
                found = await lookup.waiting(producer.redis, name, level, caller, room, after)
                places += [(name, level, *each) for each in found]
    jobs = await _read(producer, [place[3] for place in places[:limit]], "queued")
    return jobs, make_cursor(places[limit - 1]) if len(places) > limit else None


async def running(
    producer: Producer, model: str, caller: str | None, cursor: str, limit: int
) -> Page:
    """Oldest first."""
    (last,) = read_cursor(cursor, tuple[str]) if cursor else ("",)
    ids = sorted(
        record.id
        for _, record, _ in await lookup.held(producer.redis, None)
        if record.id > last and model in ("", record.model) and caller in (None, record.caller)
    )
    jobs = await _read(producer, ids[:limit], "running")
    return jobs, make_cursor((ids[limit - 1],)) if len(ids) > limit else None


async def _read(producer: Producer, ids: list[str], status: str) -> list[Live]:
    found = await lookup.read_replicated(producer.redis, [Query(job_id) for job_id in ids])
    return [job for job in found if isinstance(job, Live) and job.record.status == status]
