"""Cheap, bounded readings of jobs' states, for a monitor that polls."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from celeriac._jobs import Record, Status, decode_entry
from celeriac._queue.connection import Connection
from celeriac._queue.lookup import live_record, pairs

_IDS_AT_ONCE = 100
_STATUS = re.compile(rb'\{"status": ?"(\w+)"')
_STATUSES: dict[bytes, Status] = {
    b"SUCCESS": "succeeded",
    b"FAILURE": "failed",
    b"REVOKED": "canceled",
}


class JobState(NamedTuple):
    record: Record
    """It has only an id and a status if the result is large, or if no replica saw the job."""
    worker: str = ""
    """Of a running job."""


async def read(redis: Connection, ids: Sequence[str]) -> list[JobState | None]:
    states: list[JobState | None] = []
    for start in range(0, len(ids), _IDS_AT_ONCE):
        chunk = ids[start : start + _IDS_AT_ONCE]
        states += map(_state, chunk, await redis.script("states", ids=chunk))
    return states


async def queue_heads(redis: Connection, each: int, total: int) -> dict[str, str]:
    """The ids of the next jobs at each priority of each model, with their models."""
    flat = await redis.script("queue_heads", each=each, total=total)
    return {job_id.decode(): model.decode() for job_id, model in pairs(flat)}


def _state(job_id: str, reply: Any) -> JobState | None:
    if isinstance(reply, list):
        packed, token, worker = reply
        return JobState(live_record(packed, token), worker.decode())
    if ended := decode_entry(reply):
        return JobState(ended.record)
    if (match := _STATUS.match(reply)) and match[1] in _STATUSES:
        return JobState(Record(job_id, "", 0, 0, _STATUSES[match[1]]))
    return None
