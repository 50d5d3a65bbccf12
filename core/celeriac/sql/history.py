"""The history of ended jobs."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import delete, func, select, tuple_
from sqlalchemy.dialects import postgresql, sqlite

from celeriac.errors import InvalidRequest
from celeriac.jobs import Ended, decode_record
from celeriac.sql.database import Database
from celeriac.sql.tables import jobs

# What a row and its index entries take beyond their JSON, roughly.
_ROW_OVERHEAD_BYTES = 250
_ROWS_PER_DELETE = 5000
_MAX_PAGE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Page:
    jobs: list[Ended]
    next: str | None


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, ended: Sequence[tuple[Ended, bytes | None]]) -> None:
        """Archive jobs, each with its message if it failed. A job that is there already stays."""
        insert = (sqlite if self._database.is_sqlite else postgresql).insert(jobs)
        with self._database.transaction() as connection:
            connection.execute(insert.on_conflict_do_nothing(), [_row(*pair) for pair in ended])

    def get(self, job_id: str) -> Ended | None:
        with self._database.transaction() as connection:
            row = connection.execute(
                select(jobs.c.record, jobs.c.output).where(jobs.c.id == job_id)
            ).first()
        return _ended(row) if row else None

    def message(self, job_id: str) -> bytes | None:
        with self._database.transaction() as connection:
            message: bytes | None = connection.scalar(
                select(jobs.c.message).where(jobs.c.id == job_id)
            )
        return message

    def page(self, model: str, status: str, caller: str | None, cursor: str, limit: int) -> Page:
        """Newest first. A page is cut short where its outputs are large."""
        order = (jobs.c.finished_at, jobs.c.id)
        query = select(*order, jobs.c.size).order_by(*(column.desc() for column in order))
        filters = {"model": model, "status": status, "caller": caller}
        query = query.filter_by(**{column: value for column, value in filters.items() if value})
        if cursor:
            query = query.where(tuple_(*order) < _read_cursor(cursor))
        with self._database.transaction() as connection:
            found = connection.execute(query.limit(limit + 1)).all()
            ids, size = [], 0
            for row in found[:limit]:
                if size < _MAX_PAGE_BYTES:
                    ids.append(row.id)
                    size += row.size
            bodies = select(jobs.c.record, jobs.c.output).where(jobs.c.id.in_(ids))
            rows = connection.execute(bodies.order_by(*(column.desc() for column in order))).all()
        last = found[len(ids) - 1] if len(found) > len(ids) else None
        return Page(
            [_ended(row) for row in rows], _cursor(last.finished_at, last.id) if last else None
        )

    def trim(self, ended_before: float, max_bytes: int) -> None:
        """Delete the oldest jobs until none is too old and the rest fit, a little at a time."""
        with self._database.transaction() as connection:
            excess = int(connection.scalar(select(func.sum(jobs.c.size))) or 0) - max_bytes
        oldest = select(jobs.c.id, jobs.c.finished_at, jobs.c.size).order_by(
            jobs.c.finished_at, jobs.c.id
        )
        while True:
            with self._database.transaction() as connection:
                doomed = []
                for row in connection.execute(oldest.limit(_ROWS_PER_DELETE)).all():
                    if excess > 0 or row.finished_at < ended_before:
                        doomed.append(row.id)
                        excess -= row.size
                connection.execute(delete(jobs).where(jobs.c.id.in_(doomed)))
            if len(doomed) < _ROWS_PER_DELETE:
                return


def _row(job: Ended, message: bytes | None) -> dict[str, Any]:
    record, output = msgspec.json.encode(job.record), bytes(job.output)
    return {
        "id": job.record.id,
        "model": job.record.model,
        "caller": job.record.caller,
        "status": job.record.status,
        "finished_at": job.record.finished_at,
        "record": record,
        "output": output,
        "message": message,
        "size": _ROW_OVERHEAD_BYTES + len(record) + len(output) + len(message or b""),
    }


def _ended(row: Any) -> Ended:
    return Ended(decode_record(row.record), msgspec.Raw(row.output))


def _cursor(finished_at: float, job_id: str) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode((finished_at, job_id))).decode()


def _read_cursor(cursor: str) -> tuple[float, str]:
    try:
        finished_at, job_id = msgspec.json.decode(
            base64.urlsafe_b64decode(cursor), type=tuple[float, str]
        )
        if job_id.isprintable():
            return finished_at, job_id
    except ValueError:
        pass
    raise InvalidRequest("cursor must be the `next` of an earlier page.")
