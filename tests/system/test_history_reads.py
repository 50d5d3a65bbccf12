"""A filtered page of history reads about as many rows as it gives, however many there are."""

from itertools import product

import pytest
from sqlalchemy import event, text

from celeriac._sql.database import Database
from celeriac._sql.history import History
from tests.postgres import start_postgres

ROWS, LIMIT = 30_000, 10
# A planner that goes by how common a value is would walk through all the newer jobs for these.
FILL = """
WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < :rows)
INSERT INTO jobs (id, model, caller, status, finished_at, record, output, size)
SELECT 'job-' || n,
  CASE WHEN n % 997 = 0 THEN 'rare' WHEN n < :rows / 2 THEN 'old' ELSE 'new' END,
  CASE WHEN n % 991 = 0 THEN 'rare' WHEN n < :rows / 2 THEN 'old' ELSE 'new' END,
  CASE WHEN n % 983 = 0 THEN 'expired' WHEN n < :rows / 4 THEN 'failed' ELSE 'succeeded' END,
  n / 4, :record, :record, 1
FROM counted
"""
FILTERS = list(
    product(
        ("", "old", "new", "rare"),
        ("", "succeeded", "failed", "expired", "canceled"),
        (None, "old", "new", "rare"),
    )
)


def filled(url, rows):
    database = Database(url, timeout_s=600)
    database.migrate()
    record = b'{"id": "job", "model": "m", "level": 2, "size": 1}'
    with database.transaction() as connection:
        connection.execute(text(FILL), {"rows": rows, "record": record})
        if not database.is_sqlite:  # As autovacuum would.
            connection.execute(text("ANALYZE jobs"))
    return database


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, stack):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{stack.folder}/h" if is_sqlite else start_postgres(stack).url
    database = filled(url, ROWS)
    yield database
    database.engine.dispose()


def rows_read(database, statement, parameters):
    with database.transaction() as connection:
        if database.is_sqlite:
            rows = []  # SQLite counts instructions, of which a row takes at least five.
            connection.connection.set_progress_handler(lambda: rows.append(1), 5)
            connection.exec_driver_sql(statement, parameters).all()
            connection.connection.set_progress_handler(None, 0)
            return len(rows)
        explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}"
        nodes = [connection.exec_driver_sql(explain, parameters).scalar()[0]["Plan"]]
    for node in nodes:
        nodes += node.get("Plans", [])
    return max(node["Actual Rows"] + node.get("Rows Removed by Filter", 0) for node in nodes)


def test_no_mix_of_filters_reads_through_other_jobs(database):
    history, sent, costly = History(database), [], {}
    event.listen(database.engine, "before_cursor_execute", lambda *call: sent.append(call[2:4]))

    for filters in FILTERS:
        cursor = ""
        for _ in range(2):
            sent.clear()
            cursor = history.page(*filters, cursor or "", LIMIT).next
            if (count := rows_read(database, *sent[0])) > ROWS / 25:
                costly[filters] = count

    assert costly == {}
