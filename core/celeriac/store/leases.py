"""The workers' side of the store: claim, settle, and the leases that they happen under."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from celeriac.fleet import ReplicaInfo
from celeriac.jobs import JobError, Record, Usage, decode_record
from celeriac.store.scripts import Call, call, ignore

LEASE_S = 6.0
RENEW_EVERY_S = 1.0


class Outcome(msgspec.Struct, omit_defaults=True):
    id: str
    status: Literal["succeeded", "failed", "expired", "deferred"]
    output: str | None = None
    """JSON text."""
    error: JobError | None = None
    batch_size: int | None = None
    model_version: str | None = None
    warnings: Sequence[str] | None = None
    usage: Usage | None = None
    until_at: float | None = None
    """When a deferred job is due."""
    ends_canvas: bool = False
    """Whether a stock client's message is known to have no chain, chord or link after it."""


@dataclass(slots=True)
class Claim:
    now: float
    more: bool
    """Whether the model's queue has messages left."""
    dropped: list[str]
    """Held jobs that were canceled or have expired."""
    jobs: list[tuple[Record, bytes]]


def exchange(
    replica: str,
    outcomes: Sequence[Outcome],
    model: str,
    room: int,
    holding: int,
    overdraft: int = 0,
) -> Call[Claim]:
    """Settle `outcomes`, then claim up to `room` jobs of `model` to join `holding` others.

    Up to `overdraft` runs that other pipelines are waiting for are claimed beyond that.
    """
    return call(
        "exchange",
        _claim,
        replica=replica,
        outcomes=outcomes,
        model=model,
        room=room,
        overdraft=overdraft,
        holding=holding,
    )


def settle(replica: str, outcomes: Sequence[Outcome]) -> Call[None]:
    return call("settle", ignore, replica=replica, outcomes=outcomes)


def renew(replicas: Iterable[ReplicaInfo], announce: bool) -> Call[bool]:
    """Extend leases. Gives False if the worker should register its models again."""
    entries = [{"id": info.id, "info": msgspec.json.encode(info).decode()} for info in replicas]
    return call("renew", bool, lease_s=LEASE_S, replicas=entries, announce=announce)


def release(replica: str, blame: JobError | None, culprit: str | None) -> Call[list[Record]]:
    return call("release", _records, replica=replica, blame=blame, culprit=culprit)


def disown(replica: str, known: Iterable[str]) -> Call[None]:
    return call("disown", ignore, replica=replica, known=list(known))


def held(replicas: Sequence[str]) -> Call[list[Record]]:
    return call("held", _records, replicas=replicas)


def _claim(reply: Any) -> Claim:
    (seconds, microseconds), more, dropped, jobs = reply
    pairs = [(decode_record(jobs[i]), jobs[i + 1]) for i in range(0, len(jobs), 2)]
    now = int(seconds) + int(microseconds) / 1e6
    return Claim(now, bool(more), [id.decode() for id in dropped], pairs)


def _records(reply: Any) -> list[Record]:
    return [decode_record(record) for record in reply if record]
