"""A job's way into its queue: its payload's place, its deadline's allowance, and the script."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from celeriac._admission import Limit, allowance, refusal
from celeriac._cluster import Cluster, ModelSpec
from celeriac._eta import Backlog
from celeriac._jobs import Record
from celeriac._queue.coalescer import Coalescer
from celeriac._queue.connection import PART_BYTES, Connection
from celeriac._queue.files import FileStore
from celeriac._queue.lookup import Live, Place
from celeriac._queue.settlements import pack_record
from celeriac._queue.submissions import EnqueueRequest, Submission, prepare
from celeriac.errors import (
    CeleriacError,
    IdempotencyConflict,
    JobFailed,
    QuotaExceeded,
    StoreUnavailable,
    UnknownModel,
)

# Every script that reads a job copies what is stored with its record.
_MAX_INLINE_BYTES = 16 * 1024


class EnqueueResult(Place):
    result: (
        Literal["accepted", "replayed", "conflict", "unknown_model", "orphan", "upload_lost"]
        | Limit
    ) = "accepted"
    id: str = ""
    """The earlier job, for `replayed`."""


class _Pending(NamedTuple):
    record: Record
    request: EnqueueRequest
    blob: bytes


_decode_results = msgspec.msgpack.Decoder(list[EnqueueResult | int]).decode
_decode_backlogs = msgspec.msgpack.Decoder(list[Backlog]).decode


class Enqueuer:
    def __init__(
        self,
        redis: Connection,
        files: FileStore | None,
        cluster: Callable[[], Cluster],
        uploads: Connection | None = None,
    ) -> None:
        """`uploads` is a connection for large payloads, so that other jobs don't wait for them."""
        self._redis = redis
        self._uploads = uploads or redis
        self._files = files
        self._cluster = cluster
        self._send = Coalescer(self._send_all)

    async def enqueue(
        self, job_id: str, submission: Submission, spec: ModelSpec, reply_to: str | None
    ) -> Live | str:
        """Gives the new job, or the id of the one that the same submission made before."""
        supply, now = self._cluster().supply(spec.name), self._redis.now()
        cost = supply.cost if supply else None
        record, request, payload = prepare(job_id, submission, spec, cost, now)
        record.reply_to, record.takes_file = reply_to, bool(submission.takes_file and self._files)
        if len(payload) > _MAX_INLINE_BYTES:
            if not await self._store_apart(record, request, payload):
                backlog = self._cluster().backlog(spec.name)
                refused = EnqueueResult(backlog.ahead_of(record.level), backlog, "redis_memory")
                raise self._error(refused, record, request, spec)
            payload = b""
        result = await self._send(_Pending(record, request, pack_record(record) + payload))
        if isinstance(result, int):  # A caller that waits has no use for the backlog.
            return Live(record, Place(result), now)
        if result.result == "accepted":
            return Live(record, result, now)
        if self._files and record.input_file:
            with suppress(StoreUnavailable):
                await self._files.call(self._files.delete, record.caller, record.input_file)
        if result.result == "replayed":
            return result.id
        raise self._error(result, record, request, spec)

    async def _store_apart(self, record: Record, request: EnqueueRequest, payload: bytes) -> bool:
        if self._files and len(payload) > PART_BYTES:
            with suppress(StoreUnavailable):  # Redis takes it then.
                record.input_file = await self._files.call(
                    self._files.write, record.caller, record.id, [payload]
                )
                return True
        record.stored, request.upload = True, await self._uploads.upload(payload, is_input=True)
        return request.upload is not None

    async def _send_all(self, jobs: list[_Pending]) -> list[EnqueueResult | int]:
        if timed := [job for job in jobs if job.record.deadline_at and not job.record.parent]:
            await self._judge_deadlines(timed)
        _, requests, blobs = zip(*jobs, strict=True)
        if self._redis.lacks_replica:  # So that a refused job is not stored all the same.
            await self._redis.check_replica()
        socket = self._redis.next_socket
        results = await self._redis.script("enqueue", *blobs, requests=requests)
        await self._redis.await_stored(socket)
        return _decode_results(results)

    async def _judge_deadlines(self, jobs: list[_Pending]) -> None:
        """Work out how much load each deadline can bear. The script then enforces that number."""
        models = list({job.record.model for job in jobs})
        reply = await self._redis.script("backlogs", models=models)
        backlogs = dict(zip(models, _decode_backlogs(reply), strict=True))
        for record, request, _ in jobs:
            if record.deadline_s and (supply := self._cluster().supply(record.model)):
                backlog = backlogs[record.model]
                allowed = allowance(supply, backlog, record.deadline_s, record.demand, record.level)
                request.max_load, request.is_tight = allowed.max_load, allowed.is_tight

    def _error(
        self, refused: EnqueueResult, record: Record, request: EnqueueRequest, spec: ModelSpec
    ) -> CeleriacError:
        match refused.result:
            case "conflict":
                return IdempotencyConflict()
            case "unknown_model":
                return UnknownModel(spec.name)
            case "orphan":
                return JobFailed("canceled", "The run that this step belongs to has ended.")
            case "upload_lost":
                return StoreUnavailable()
        error = refusal(
            "max_jobs" if refused.result == "quota" else refused.result,
            spec,
            self._cluster().supply(spec.name),
            refused.backlog,
            refused.position,
            record.deadline_s,
            record.demand,
            record.level,
            self._cluster().is_paused(spec.name),
        )
        if refused.result != "quota":
            return error
        message = f"The key {record.caller} has queued its quota of {request.max_queued} jobs."
        return QuotaExceeded(message, error.retry_after_s, "quota", error.eta_s)
