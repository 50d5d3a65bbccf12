"""Batches and files in SQLite and PostgreSQL, and uploads in the file store."""

import asyncio
import os
import time

import pytest
from sqlalchemy import delete

from celeriac._queue.files import FileStore, UploadStore
from celeriac._sql import tables
from celeriac._sql.batches import (
    LEASE_S,
    MAX_RUNNING,
    Batch,
    Batches,
    LeaseLost,
    Part,
    new_batch_id,
)
from celeriac._sql.database import Database
from celeriac._sql.files import File, Files, new_file_id
from celeriac._sql.pages import Paging
from celeriac_workers.keeper.files import delete_expired
from tests.postgres import start_postgres


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def migrated(request, shared_stack):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{shared_stack.folder}/db" if is_sqlite else start_postgres(shared_stack).url
    database = Database(url)
    database.migrate()
    yield database
    database.engine.dispose()


@pytest.fixture
def database(migrated):
    with migrated.transaction() as connection:
        for table in (tables.batches, tables.batch_parts, tables.files):
            connection.execute(delete(table))
    return migrated


@pytest.fixture
def batches(database):
    return Batches(database)


def add(batches, **fields):
    usual = {"caller": None, "weight": 1, "max_queued": None, "endpoint": "", "metadata": b"null"}
    usual |= {"input_file_id": "", "input_owner": None, "keep_output_s": 1, "created_at": 0}
    usual |= {"input_size": 0}
    batches.add(batch := Batch(id=new_batch_id(), **usual | {"expires_at": 1000} | fields))
    return batch.id


def one_line(after, output):
    return Part(after, bytearray(output), completed=1)


def test_a_keeper_that_has_lost_its_lease_or_a_part_can_save_no_more(batches):
    batch_id = add(batches, status="in_progress")
    first = batches.save(batches.claim(now=0), one_line(0, b"1\n"), now=1)
    assert batches.claim(now=LEASE_S) is None

    second = batches.claim(now=1 + LEASE_S)
    for batch, part in ((first, one_line(1, b"late\n")), (second, one_line(2, b"skips\n"))):
        with pytest.raises(LeaseLost):
            batches.save(batch, part, now=8)
    for n in range(1, 20):
        batches.save(second, one_line(n, b"2\n"), now=8)

    assert b"".join(batches.content(batch_id, "output")) == b"1\n" + b"2\n" * 19
    made = File(new_file_id(), None, "", "batch_output", 2**32, 0, 1)
    batches.end(batches.finalize(second, now=9), "completed", None, {"output": made}, now=9)
    assert batches.get(batch_id, None).output_file_id == made.id
    assert (list(batches.content(batch_id, "output")), batches.claim(now=99)) == ([], None)


def test_a_cancel_during_validation_is_not_undone(batches):
    batch_id = add(batches)
    batch = batches.claim(now=0)

    batches.cancel(batch_id, now=1)
    batches.begin(batch, "model", b"{}", 5, now=2)
    batch = batches.finalize(batches.claim(now=2), now=3)

    assert (batch.status, batch.in_progress_at, batch.finalizing_at) == ("cancelling", None, None)


def test_a_callers_many_batches_hold_up_only_its_own_for_that_model(batches):
    running = {"status": "in_progress", "model": "a"}
    *oldest, _, canceled = (add(batches, **running) for _ in range(MAX_RUNNING + 2))
    others = [add(batches, **running | it) for it in ({"caller": "b"}, {"model": "b"})]
    overdue = add(batches, **running, expires_at=0)
    batches.cancel(canceled, now=0)

    claimed = [batch.id for batch in iter(lambda: batches.claim(now=0), None)]

    assert claimed == [*oldest, canceled, *others, overdue]
    assert [it.id for it in batches.page("b", Paging(5))] == others[:1]


def test_an_expired_file_goes_once_no_batch_reads_it(database, batches, tmp_path):
    files, store, now = Files(database), UploadStore(str(tmp_path)), time.time()
    live, expired, read, arriving, abandoned = ids = [new_file_id() for _ in range(5)]
    for file_id in ids:
        store.create("web", file_id).write_all([b"{}"])
    for file_id, expires_at in ((live, now + 60), (expired, now), (read, now)):
        files.add(File(file_id, "web", "", "batch", 2, 0, expires_at))
    for file_id in (live, read, abandoned):
        os.utime(tmp_path / "uploads/web" / file_id, (0, 0))
    batch_id = add(batches, input_file_id=read)

    def left():
        asyncio.run(delete_expired(store, database, retention_s=60))
        return {file_id for _, file_id in store.list()}

    assert left() == {live, read, arriving}
    assert [it.id for it in files.page("web", "", Paging(5))] == [live]
    batches.end(batches.claim(now=0), "failed", None, {}, now=0)
    assert (left(), batches.get(batch_id, None)) == ({live, arriving}, None)
    assert FileStore(str(tmp_path)).list() == []
