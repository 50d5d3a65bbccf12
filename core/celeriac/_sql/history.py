"""The history of ended jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import Select, case, delete, desc, func, select, tuple_, union_all
from sqlalchemy.dialects import postgresql, sqlite

from celeriac._cursors import make_cursor, read_cursor
from celeriac._jobs import Ended, decode_record
from celeriac._sql.database import Database
from celeriac._sql.responses import Responses
from celeriac._sql.tables import jobs, responses

# What a row and its index entries take beyond their JSON, roughly.
_ROW_OVERHEAD_BYTES = 250
_MAX_INTEGER = 2**31 - 1
_ROWS_PER_DELETE = 5000
_MAX_PAGE_BYTES = 16 * 2**20
_STATUSES = ("succeeded", "failed", "canceled", "expired")


@dataclass(frozen=True)
class Page:
    jobs: list[Ended]
    next: str | None


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.responses = Responses(database)

    def add(self, ended: Sequence[tuple[Ended, bytes | None]]) -> None:
        """Archive jobs, each with its payload if it failed. A job that is there already stays."""
        insert = (sqlite if self._database.is_sqlite else postgresql).insert(jobs)
        with self._database.transaction() as connection:
            connection.execute(insert.on_conflict_do_nothing(), [_row(*pair) for pair in ended])

    def get(self, job_id: str) -> Ended | None:
        return self.get_many([job_id])[0]

    def get_many(self, ids: Sequence[str]) -> list[Ended | None]:
        query = select(jobs.c.id, jobs.c.record, jobs.c.output).where(jobs.c.id.in_(ids))
        with self._database.transaction() as connection:
            found = {row.id: _ended(row) for row in connection.execute(query)}
        return [found.get(job_id) for job_id in ids]

    def results(self, ids: Sequence[str]) -> list[Ended]:
        """Those of these jobs that are here, with their outputs for a Celery client too."""
        tagged = case((jobs.c.status == "succeeded", jobs.c.message)).label("tagged")
        query = select(jobs.c.record, jobs.c.output, tagged).where(jobs.c.id.in_(ids))
        with self._database.transaction() as connection:
            return [
                Ended(decode_record(row.record), msgspec.Raw(row.output), row.tagged or b"")
                for row in connection.execute(query)
            ]

    def message(self, job_id: str) -> bytes | None:
        with self._database.transaction() as connection:
            message: bytes | None = connection.scalar(
                select(jobs.c.message).where(jobs.c.id == job_id)
            )
        return message

    def page(self, model: str, status: str, caller: str | None, cursor: str, limit: int) -> Page:
        """Newest first. A page is cut short where its outputs are large."""
        order = (jobs.c.finished_at, jobs.c.id)
        before = read_cursor(cursor, tuple[float, str]) if cursor else None
        statuses = _STATUSES if (model or caller) and not status else [status]
        ranges = [
            self._newest(before, caller=caller, model=model, status=each).limit(limit + 1)
            for each in statuses
        ]
        merged = union_all(*(each.subquery().select() for each in ranges))
        merged = merged.order_by(desc("finished_at"), desc("id")).limit(limit + 1)
        with self._database.transaction() as connection:
            found = connection.execute(merged).all()
            ids, size = [], 0
            for row in found[:limit]:
                if size < _MAX_PAGE_BYTES:
                    ids.append(row.id)
                    size += row.size
            bodies = select(jobs.c.record, jobs.c.output).where(jobs.c.id.in_(ids))
            rows = connection.execute(bodies.order_by(*(column.desc() for column in order))).all()
        last = found[len(ids) - 1] if len(found) > len(ids) else None
        return Page(
            [_ended(row) for row in rows],
            make_cursor((last.finished_at, last.id)) if last else None,
        )

    def trim(self, ended_before: float, max_bytes: int) -> None:
        """Delete the oldest jobs until none is too old and the rest fit, a little at a time."""
        # A response's request goes with its job, so it counts as part of it.
        is_its_own = responses.c.job_id == jobs.c.id
        totals = (
            select(func.sum(jobs.c.size)),
            select(func.sum(responses.c.size)).join(jobs, is_its_own),
        )
        with self._database.transaction() as connection:
            excess = sum(int(connection.scalar(total) or 0) for total in totals) - max_bytes
        oldest = (
            select(
                jobs.c.id, jobs.c.finished_at, jobs.c.size, responses.c.size.label("request_size")
            )
            .outerjoin(responses, is_its_own)
            .order_by(jobs.c.finished_at, jobs.c.id)
        )
        while True:
            with self._database.transaction() as connection:
                old_ids = []
                for row in connection.execute(oldest.limit(_ROWS_PER_DELETE)).all():
                    if excess > 0 or row.finished_at < ended_before:
                        old_ids.append(row.id)
                        excess -= row.size + (row.request_size or 0)
                connection.execute(delete(jobs).where(jobs.c.id.in_(old_ids)))
            if len(old_ids) < _ROWS_PER_DELETE:
                return

    def _newest(self, before: tuple[float, str] | None, **filters: str | None) -> Select[Any]:
        """One range of the index that starts with the columns of the filters that are given."""
        order = (jobs.c.finished_at, jobs.c.id)
        query = select(*order, jobs.c.size)
        given = {name: value for name, value in filters.items() if value}
        if given and not self._database.is_sqlite:
            # With `=`, PostgreSQL may walk the index by time instead, through every newer job.
            first = jobs.c[next(iter(given))]
            query = query.where(first.in_([given.pop(first.name)] * 2)).order_by(desc(first))
        if before:
            query = query.where(jobs.c.finished_at <= before[0], tuple_(*order) < before)
        return query.filter_by(**given).order_by(*map(desc, order))


def _row(job: Ended, message: bytes | None) -> dict[str, Any]:
    record, output = msgspec.json.encode(job.record), bytes(job.output)
    message = message or job.tagged_output or None
    # Its files count too, so that the limit on history bounds the file store.
    kept_input = job.record.size if job.record.input_file and job.record.status == "failed" else 0
    size = len(record) + len(output) + len(message or b"") + kept_input + job.record.output_size
    size += sum(file.size for file in job.record.output_files)
    return {
        "id": job.record.id,
        "model": job.record.model,
        "caller": job.record.caller,
        "status": job.record.status,
        "finished_at": job.record.finished_at,
        "record": record,
        "output": output,
        "message": message,
        "size": min(_ROW_OVERHEAD_BYTES + size, _MAX_INTEGER),
    }


def _ended(row: Any) -> Ended:
    return Ended(decode_record(row.record), msgspec.Raw(row.output))
