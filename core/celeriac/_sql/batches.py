"""OpenAI's batches. A keeper works on one under a lease, which each of its writes must prove."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, case, delete, func, insert, or_, select, update

from celeriac._jobs import new_job_id
from celeriac._sql.database import Database
from celeriac._sql.files import File
from celeriac._sql.pages import Paging, owned_by, page_of
from celeriac._sql.tables import batch_parts, batches, files

LEASE_S = 6.0
MAX_RUNNING = 4
"""Of one caller's batches for one model. More would only lengthen the model's queue."""

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending
Kind = Literal["output", "error"]

_PARTS_AT_ONCE = 8
_UNDER_WAY = ("validating", "in_progress")


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    caller: str | None
    weight: int
    max_queued: int | None
    endpoint: str
    input_file_id: str
    input_owner: str | None
    input_size: int
    metadata: bytes
    """JSON, as are `spec` and `errors`."""
    keep_output_s: float
    created_at: float
    expires_at: float

    status: Status = "validating"
    model: str | None = None
    spec: bytes | None = None
    """The model's spec at validation, so that a line gives the same jobs whenever it is read."""
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    errors: bytes | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: float | None = None
    finalizing_at: float | None = None
    cancelling_at: float | None = None
    ended_at: float | None = None

    lease: str | None = None
    lease_ends_at: float = 0

    @property
    def done(self) -> int:
        """Results are saved in order, so these are the first lines."""
        return self.completed + self.failed


@dataclass
class Part:
    """The results of the next lines, as JSON Lines."""

    after: int
    """The count of lines before them."""
    output: bytearray = field(default_factory=bytearray)
    error: bytearray = field(default_factory=bytearray)
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def end(self) -> int:
        return self.after + self.completed + self.failed


class LeaseLost(Exception):
    pass


def new_batch_id() -> str:
    return "batch_" + new_job_id().replace("-", "")


class Batches:
    """A `caller` of None stands for all callers."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, batch: Batch) -> None:
        with self._database.transaction() as connection:
            connection.execute(insert(batches), msgspec.structs.asdict(batch))

    def get(self, batch_id: str, caller: str | None) -> Batch | None:
        return next(iter(self._all(owned_by(batches, caller).filter_by(id=batch_id))), None)

    def page(self, caller: str | None, paging: Paging) -> list[Batch]:
        return self._all(page_of(batches, caller, paging))

    def cancel(self, batch_id: str, now: float) -> None:
        """One that has no line left to run stays as it is."""
        running = update(batches).where(batches.c.id == batch_id, batches.c.status.in_(_UNDER_WAY))
        with self._database.transaction() as connection:
            connection.execute(running.values(status="cancelling", cancelling_at=now))

    def trim(self, ended_before: float) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(batches).where(batches.c.ended_at < ended_before))

    def claim(self, now: float) -> Batch | None:
        """The oldest batch that has work to do and no keeper."""
        turn = func.row_number().over(
            partition_by=(batches.c.caller, batches.c.model), order_by=batches.c.id
        )
        live = select(batches, turn.label("turn")).where(batches.c.ended_at.is_(None)).subquery()
        is_ending = or_(live.c.status.not_in(_UNDER_WAY), live.c.expires_at <= now)
        due = select(live.c.id).where(
            live.c.lease_ends_at <= now, or_(live.c.turn <= MAX_RUNNING, is_ending)
        )
        # Read apart, so that an idle keeper takes no write lock.
        with self._database.transaction() as connection:
            batch_id = connection.scalar(due.order_by(live.c.id).limit(1))
        if batch_id is None:
            return None
        unheld = update(batches).where(
            batches.c.id == batch_id, batches.c.lease_ends_at <= now, batches.c.ended_at.is_(None)
        )
        taken = unheld.values(lease=secrets.token_hex(16), lease_ends_at=now + LEASE_S)
        return next(iter(self._all(taken.returning(batches))), None)

    def begin(self, batch: Batch, model: str, spec: bytes, total: int, now: float) -> None:
        """Ends the validation and the lease, since the batch must now wait for its turn."""
        values = _advance("validating", status="in_progress", in_progress_at=now)
        values |= {"model": model, "spec": spec, "total": total, "lease": None, "lease_ends_at": 0}
        with self._database.transaction() as connection:
            _update(connection, batch, values)

    def save(self, batch: Batch, part: Part, now: float) -> Batch:
        """Adds results, renews the lease, and gives the batch as it now is."""
        sums = ("completed", "failed", "input_tokens", "output_tokens")
        values = {name: batches.c[name] + getattr(part, name) for name in sums}
        with self._database.transaction() as connection:
            batch = _update(connection, batch, values | {"lease_ends_at": now + LEASE_S})
            if batch.done != part.end:  # An earlier part was not saved.
                raise LeaseLost
            if part.completed or part.failed:
                key = {"batch_id": batch.id, "lines": part.end}
                content = {"output": bytes(part.output), "error": bytes(part.error)}
                connection.execute(insert(batch_parts), key | content)
        return batch

    def finalize(self, batch: Batch, now: float) -> Batch:
        """From here on it can't be canceled."""
        values = _advance("in_progress", status="finalizing", finalizing_at=now)
        with self._database.transaction() as connection:
            return _update(connection, batch, values)

    def content(self, batch_id: str, kind: Kind) -> Iterator[bytes]:
        lines = batch_parts.c.lines
        parts = select(lines, batch_parts.c[kind]).filter_by(batch_id=batch_id).order_by(lines)
        after = 0
        while True:
            with self._database.transaction() as connection:
                rows = connection.execute(parts.where(lines > after).limit(_PARTS_AT_ONCE)).all()
            if not rows:
                return
            after = rows[-1].lines
            yield from (content for _, content in rows)

    def end(
        self, batch: Batch, status: Ending, errors: bytes | None, made: dict[Kind, File], now: float
    ) -> None:
        values = {"status": status, "errors": errors, "ended_at": now, "lease": None}
        file_ids = {f"{kind}_file_id": file.id for kind, file in made.items()}
        with self._database.transaction() as connection:
            _update(connection, batch, {**values, **file_ids})
            for file in made.values():
                connection.execute(insert(files), msgspec.structs.asdict(file))
            connection.execute(delete(batch_parts).filter_by(batch_id=batch.id))

    def _all(self, statement: Any) -> list[Batch]:
        with self._database.transaction() as connection:
            return [Batch(**row) for row in connection.execute(statement).mappings()]


def _advance(status_before: Status, **values: Any) -> dict[str, Any]:
    """These values, unless a cancel has changed the status meanwhile."""
    return {
        name: case((batches.c.status == status_before, value), else_=batches.c[name])
        for name, value in values.items()
    }


def _update(connection: Connection, batch: Batch, values: dict[str, Any]) -> Batch:
    held = update(batches).filter_by(id=batch.id, lease=batch.lease)
    row = connection.execute(held.values(values).returning(batches)).mappings().first()
    if row is None:
        raise LeaseLost
    return Batch(**row)
