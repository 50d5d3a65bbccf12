"""Usage by day, API key and model. It is kept for good, whatever becomes of the jobs."""

from collections.abc import Sequence
from datetime import date

import msgspec
from sqlalchemy import delete, select, tuple_
from sqlalchemy.dialects import postgresql, sqlite

from celeriac._cursors import make_cursor, read_cursor
from celeriac._sql.database import Database
from celeriac._sql.tables import counted_jobs, usage
from celeriac._usage import DailyUsage, JobUsage, sum_by_day

REMEMBERED_JOBS = 1_000_000
"""A job that is reported again within this many others is not counted again."""

_KEY = tuple(usage.primary_key)
_SUMS = [column for column in usage.columns if not column.primary_key]


class UsagePage(msgspec.Struct):
    """Pass `next` as `cursor` for the page after."""

    usage: list[DailyUsage]
    next: str | None


class UsageTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        insert = (sqlite if database.is_sqlite else postgresql).insert
        self._remember = insert(counted_jobs).on_conflict_do_nothing().returning(counted_jobs)
        add = insert(usage)
        self._add = add.on_conflict_do_update(
            index_elements=_KEY, set_={it.name: it + add.excluded[it.name] for it in _SUMS}
        )

    def add(self, jobs: Sequence[JobUsage]) -> None:
        """Count those that are new. Their ids are noted in the same transaction as the sums."""
        by_id = {job.id: job for job in jobs}
        with self._database.transaction() as connection:
            new = connection.execute(self._remember, [{"id": it} for it in by_id]).all()
            if not new:
                return
            sums = sum_by_day(by_id[job_id] for _, job_id in new)
            rows = [msgspec.structs.asdict(it) | {"caller": it.caller or ""} for it in sums]
            connection.execute(self._add, rows)
            forgotten = max(number for number, _ in new) - REMEMBERED_JOBS
            connection.execute(delete(counted_jobs).where(counted_jobs.c.number <= forgotten))

    def page(
        self, model: str, caller: str | None, days: tuple[date, date], cursor: str, limit: int
    ) -> UsagePage:
        """Oldest first. `days` are the first and the last."""
        query = select(usage).where(usage.c.day.between(*days)).order_by(*_KEY)
        filters = {"model": model, "caller": caller}
        query = query.filter_by(**{column: value for column, value in filters.items() if value})
        if cursor:
            query = query.where(tuple_(*_KEY) > read_cursor(cursor, tuple[date, str, str]))
        with self._database.transaction() as connection:
            found = connection.execute(query.limit(limit + 1)).all()
        rows = [DailyUsage(**row._mapping) for row in found[:limit]]
        for row in rows:
            row.caller, row.run_s = row.caller or None, round(row.run_s, 6)
        return UsagePage(rows, make_cursor(found[limit - 1][:3]) if len(found) > limit else None)
