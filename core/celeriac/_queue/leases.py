"""Replicas' leases, and what becomes of the jobs of a replica that has gone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec

from celeriac._cluster import ReplicaInfo
from celeriac._jobs import JobError, Record
from celeriac._queue import lookup
from celeriac._queue.connection import Connection
from celeriac._queue.settlements import Outcome, requeued

LEASE_S = 6.0
RENEW_EVERY_S = 1.0

# A crash may be bad luck, so a job gets three. A job that hangs alone would hang again.
_MAX_STRIKES = {"model_crashed": 3, "model_timeout": 1}
# A pipeline's replica can usually name the run that killed it, and the others are too many to
# try one by one. They are tried so only after this many attempts.
_PIPELINE_ATTEMPTS_TOGETHER = 4
# Workers are lost for reasons of their own. But a job can take its whole machine down, so one that
# keeps meeting lost workers is first run alone, and in the end failed.
LOSSES_TOGETHER = 5
MAX_LOSSES = 10
_MAX_ATTEMPTS = 25
_LOST = JobError("model_crashed", f"The worker that ran this job was lost {MAX_LOSSES} times.")


@dataclass(frozen=True)
class Exit:
    """How a replica ended."""

    replica: str
    how: Literal["stopped", "crashed", "lost"]
    error: JobError | None = None
    culprit: str | None = None
    """The job whose call alone was running."""
    is_pipeline: bool = False


def judge(record: Record, exit: Exit, held: int) -> JobError | None:
    """Note an exit in the record of one of its `held` jobs. Gives an error to fail it with."""
    if exit.how == "lost":
        record.losses += 1
        record.suspect |= record.losses >= LOSSES_TOGETHER
        return _LOST if record.losses >= MAX_LOSSES else None
    if exit.error is None:
        return None
    record.suspect |= not exit.is_pipeline or record.attempts >= _PIPELINE_ATTEMPTS_TOGETHER
    crashed_alone = exit.error.code == "model_crashed" and held == record.batch_size == 1
    if crashed_alone or record.id == exit.culprit:
        record.strikes += 1
        if record.strikes >= _MAX_STRIKES[exit.error.code]:
            return exit.error
    return exit.error if record.attempts >= _MAX_ATTEMPTS else None


async def renew(redis: Connection, replicas: Iterable[ReplicaInfo], announce: bool) -> bool:
    """Gives False if the worker should register its models again.

    It should if a replica was unknown, as when Redis has lost its data, or if another worker has
    removed a model that this one serves.
    """
    infos = {info.id: info for info in replicas}
    encoded = {replica: msgspec.json.encode(info).decode() for replica, info in infos.items()}
    unknown, removed = await redis.script(
        "renew", lease_s=LEASE_S, replicas=encoded, announce=announce
    )
    served = {model.encode() for info in infos.values() for model in info.models}
    return not unknown and served.isdisjoint(removed)


async def release(redis: Connection, exit: Exit) -> list[Record]:
    """End a lease and put its jobs back at the front. Gives those that fail instead."""
    failed = []
    while await redis.script(
        "release",
        replica=exit.replica,
        if_expired=exit.how == "lost",
        is_restart=exit.how != "stopped",
    ):
        held = await lookup.held(redis, [exit.replica])
        back = []
        # Each goes in front of the one before, so the newest goes first.
        for _, record, token in sorted(held, key=lambda job: job[1].created_at, reverse=True):
            if error := judge(record, exit, len(held)):
                await lookup.interrupt_ids(redis, [record.id], Outcome("failed", error))
                failed.append(msgspec.structs.replace(record, error=error))
            else:
                back.append(requeued(record, token))
        jobs, records = [job for job, _ in back], [record for _, record in back]
        await redis.script("exchange", *records, replica=exit.replica, jobs=jobs)
    return failed
