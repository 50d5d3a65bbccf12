"""The callers' side of the store: admit, read and cancel."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from celeriac.eta import Backlog
from celeriac.jobs import Ended, Record, decode_entry, decode_record
from celeriac.store.scripts import Call, call, ignore

Limit = Literal["max_jobs", "max_bytes", "redis_memory", "deadline", "running_deadlines", "quota"]


class Idempotency(msgspec.Struct):
    key: str
    request: str


class Ticket(msgspec.Struct, omit_defaults=True):
    """A job at the door. `max_load` and `is_tight` are its `admission.Allowance`."""

    job: Record
    message: str
    deadline_s: float | None = None
    max_load: int | None = None
    is_tight: bool = False
    max_queued: int | None = None
    idempotency: Idempotency | None = None


class Verdict(msgspec.Struct):
    result: Literal["accepted", "replayed", "conflict", "unknown_model", "orphan"] | Limit
    id: str = ""
    """The earlier job, for `replayed`."""
    position: int = 0


class Admissions(msgspec.Struct):
    now: float
    verdicts: list[Verdict]
    backlogs: list[tuple[str, Backlog]]
    """By model, with the accepted jobs in them. Steps bring none."""


class Query(msgspec.Struct, omit_defaults=True):
    id: str
    cancel: bool = False
    listener: str | None = None
    caller: str | None = None
    """Another caller's live job is left alone, and not found."""
    parent: str | None = None
    """A run keeps its steps' results, even those that have left the result backend."""


class Place(msgspec.Struct):
    now: float
    position: int
    backlog: Backlog


class Live(msgspec.Struct):
    """A job that is queued or running, and where it stood when it was read."""

    record: Record
    place: Place


_decode_admissions = msgspec.msgpack.Decoder(Admissions).decode
_decode_backlogs = msgspec.msgpack.Decoder(list[Backlog]).decode
_decode_place = msgspec.msgpack.Decoder(Place).decode


def admit(tickets: Sequence[Ticket]) -> Call[Admissions]:
    return call("admit", _decode_admissions, tickets=tickets)


def backlogs(models: Sequence[str]) -> Call[list[Backlog]]:
    return call("backlogs", _decode_backlogs, models=models)


def read(queries: Sequence[Query]) -> Call[list[Live | Ended | None]]:
    return call("read", lambda reply: [_found(item) for item in reply], queries=queries)


def revoke(ids: Sequence[str]) -> Call[None]:
    return call("revoke", ignore, ids=ids)


def cancel_backlog(model: str) -> Call[tuple[int, bool]]:
    """Cancel a chunk of waiting jobs. Gives their number, and whether more are left."""
    return call("cancel_backlog", lambda reply: (reply[0], bool(reply[1])), model=model)


def copy_api_keys(text: bytes) -> Call[None]:
    return call("copy_api_keys", ignore, keys=text.decode())


def _found(item: Any) -> Live | Ended | None:
    if isinstance(item, list):
        return Live(decode_record(item[0]), _decode_place(item[1]))
    return decode_entry(item) if item else None
