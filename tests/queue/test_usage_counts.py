"""Every ended job is counted once, on SQLite and on PostgreSQL."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from unittest.mock import patch

import pytest
from sqlalchemy import delete, func, select, text

from celeriac._jobs import Ended, Record, Usage
from celeriac._queue import archive, keys
from celeriac._queue.settlements import Outcome
from celeriac._settings import Settings
from celeriac._sql import tables
from celeriac._sql.database import Database
from celeriac._sql.history import History
from celeriac._sql.usage import UsageTable
from celeriac._usage import DailyUsage, JobUsage, SharedTime, usage_of
from celeriac_workers.keeper.archiver import Archiver
from tests.postgres import start_postgres
from tests.queue.parts import MODEL, on_a_queue

DAY_S = 86400
FIRST, SECOND = date(1970, 1, 1), date(1970, 1, 2)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def _migrated(request, shared_stack):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{shared_stack.folder}/h" if is_sqlite else start_postgres(shared_stack).url
    database = Database(url)
    database.migrate()
    yield database
    database.engine.dispose()


@pytest.fixture
def database(_migrated):
    with _migrated.transaction() as connection:
        for table in (tables.usage, tables.counted_jobs, tables.jobs):
            connection.execute(delete(table))
    return _migrated


def used(n, caller="web", model="m", at=0.0):
    return JobUsage(f"job-{n}", model, caller, at, 3, 2**31, 0.5)


def rows(database, model="", caller=None, days=(date.min, date.max)):
    table, found, cursor = UsageTable(database), [], ""
    while cursor is not None:
        page = table.page(model, caller, days, cursor, limit=2)
        found, cursor = found + page.usage, page.next
    return found


def test_sums_are_by_day_key_and_model_and_can_be_narrowed(database):
    UsageTable(database).add([used(1), used(2, caller=None), used(3, at=DAY_S)])
    UsageTable(database).add([used(4, at=DAY_S - 0.001), used(5, model="n")])

    everything = [
        DailyUsage(FIRST, None, "m", 1, 3, 2**31, 0.5),
        DailyUsage(FIRST, "web", "m", 2, 6, 2**32, 1.0),
        DailyUsage(FIRST, "web", "n", 1, 3, 2**31, 0.5),
        DailyUsage(SECOND, "web", "m", 1, 3, 2**31, 0.5),
    ]
    assert rows(database) == everything
    assert rows(database, caller="web") == everything[1:]
    assert rows(database, model="n") == everything[2:3]
    assert rows(database, days=(SECOND, SECOND)) == everything[3:]


def test_keepers_that_count_the_same_jobs_at_once_count_each_once(database):
    batches = [[used(n) for n in range(start, start + 30)] * 2 for start in range(0, 80, 10)]

    with ThreadPoolExecutor(4) as keepers:
        list(keepers.map(UsageTable(database).add, batches * 2))

    assert [row.jobs for row in rows(database)] == [100]


def test_only_the_latest_ids_are_remembered(database, monkeypatch):
    monkeypatch.setattr("celeriac._sql.usage.REMEMBERED_JOBS", 5)
    for n in (*range(9), 4):
        UsageTable(database).add([used(n)])

    with database.transaction() as connection:
        assert connection.scalar(select(func.count()).select_from(tables.counted_jobs)) == 5
    assert rows(database)[0].jobs == 9


def test_the_migration_counts_the_history_that_is_there(database):
    ran = {"status": "succeeded", "started_at": 1, "finished_at": 5, "batch_size": 2}
    records = [
        Record("a", "m", 2, 1, caller="web", usage=Usage(3, 2), **ran),
        Record("b", "m", 2, 1, caller="web", **ran),
        Record("c", "m", 2, 1, status="canceled", finished_at=DAY_S),
    ]
    History(database).add([(Ended(record), None) for record in records])
    with database.transaction() as connection:
        for table in (tables.usage, tables.counted_jobs):
            table.drop(connection)
        connection.execute(text("UPDATE alembic_version SET version_num = '4'"))

    database.migrate()
    UsageTable(database).add(list(map(usage_of, records)))  # Redis may still list them.

    assert rows(database) == [
        DailyUsage(FIRST, "web", "m", 2, 3, 2, 4.0),
        DailyUsage(SECOND, None, "m", 1, 0, 0, 0),
    ]


def test_each_moment_is_divided_among_the_jobs_that_run_in_it():
    shared = SharedTime()
    shared.join("long", 10)
    shared.join("short", 12)
    short_s = shared.leave("short", 16)

    assert (short_s, shared.leave("long", 17)) == (2, 2 + 2 + 1)
    shared.join("later", 100)
    assert shared.leave("later", 101) == 1


@on_a_queue
async def test_usage_without_history_stops_piling_up_only_where_no_keeper_runs(queue):
    replica, redis = await queue.replica(), queue.stack.redis

    async def logged_of_three():
        redis.delete(keys.OUTCOMES)
        redis.rpush(keys.OUTCOMES, *["earlier"] * 9_999)
        await queue.submit_many(3)
        for job in (await replica.exchange(MODEL, 8, 0)).jobs:
            replica.finish(job.record.id, Outcome("succeeded"), ttl_s=60)
        await replica.settle(queue.redis)
        return redis.llen(keys.OUTCOMES) - 9_999

    assert await logged_of_three() == 1
    await archive.mark_archived(queue.redis, await archive.unarchived(queue.redis), 60)
    assert await logged_of_three() == 3


@on_a_queue
async def test_a_job_counts_once_with_or_without_history_and_after_its_keeper_died(queue):
    database, redis = Database(f"sqlite:///{queue.folder}/h"), queue.stack.redis
    database.migrate()
    replica, jobs = await queue.replica(), await queue.submit_many(4, caller="web")
    kept, private, also_kept, canceled = (job.record.id for job in jobs)
    await queue.producer.cancel(canceled)
    started = time.monotonic()
    await replica.exchange(MODEL, 8, 0)
    await asyncio.sleep(0.06)
    for job_id, ttl_s in ((kept, None), (private, 0.001), (also_kept, None)):
        replica.finish(job_id, Outcome("succeeded", usage=Usage(3, 2)), ttl_s)
    held_s = time.monotonic() - started
    await replica.settle(queue.redis)
    log = redis.lrange(keys.OUTCOMES, 0, -1)

    def keeper():
        return Archiver(Settings(retention_s=0.001), queue.redis, database)

    with patch.object(archive, "mark_archived", side_effect=SystemExit), pytest.raises(SystemExit):
        await keeper().tick()
    assert [bool(job) for job in History(database).get_many([kept, private])] == [True, False]
    await keeper().tick()
    assert not redis.exists(keys.OUTCOMES, keys.RESULT + private)
    assert History(database).get(kept) is None
    redis.rpush(keys.OUTCOMES, *log)  # As on a replica that took over before it heard of that.
    await keeper().tick()

    days = rows(database)
    totals = [sum(getattr(it, name) for it in days) for name in ("jobs", "output_tokens", "run_s")]
    assert totals[:2] == [4, 6] and 0.059 < totals[2] <= held_s
