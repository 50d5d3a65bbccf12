"""The file store, in a folder and on a mock of S3, and the files' lifetimes."""

import os

import pytest

from celeriac._jobs import new_job_id
from celeriac._queue import archive
from celeriac._queue.files import MAX_OUTPUT_IN_REDIS_BYTES, FileStore, _Health
from celeriac._queue.settlements import Outcome
from celeriac._settings import load_settings
from celeriac._sql.database import Database
from celeriac._sql.history import History
from celeriac.errors import ConfigError, StoreUnavailable
from celeriac_workers.keeper.files import delete_unused_files
from celeriac_workers.replica.outcomes import failed, open_job
from tests.queue.parts import MODEL, on_a_queue
from tests.test_sources import cache, s3  # noqa: F401

LARGE_INPUT = "i" * 2**21
LARGE_OUTPUT = Outcome("succeeded", output=b'"' + b"o" * MAX_OUTPUT_IN_REDIS_BYTES + b'"')


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_file_is_written_and_read_in_chunks_and_only_under_its_owner(kind, request, tmp_path):
    url = f"s3://{request.getfixturevalue('s3').name}/files/" if kind == "s3" else str(tmp_path)
    files, chunks = FileStore(url), [bytes([n]) * 2**20 for n in range(7)]
    assert files.list() == []

    name = files.write("web", new_job_id(), iter(chunks))

    assert list(files.read("web", name)) == chunks
    assert (files.list(), files.age_s("web", name) < 60) == ([("web", name)], True)
    with pytest.raises(FileNotFoundError):
        files.read_whole("other", name)
    files.delete("web", name)
    assert (files.list(), files.age_s("web", name)) == ([], None)


def test_a_store_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(StoreUnavailable, match="file store"):
        FileStore(str(tmp_path / "file")).write(None, new_job_id(), [b""])
    with pytest.raises(ConfigError, match=r"CELERIAC_FILES_URL.*a folder or start with s3://"):
        load_settings(files_url="gs://bucket")


@on_a_queue
async def test_files_go_when_their_jobs_no_longer_need_them(queue):
    database = Database(f"sqlite:///{queue.folder}/history.db")
    database.migrate()
    files, history, replica = queue.files, History(database), await queue.replica()
    jobs = [await queue.submit(LARGE_INPUT, takes_file=True) for _ in range(3)]
    succeeded, broken, waiting = (job.record.id for job in jobs)
    young, old = (files.write(None, new_job_id(), [b"never queued"]) for _ in range(2))
    os.utime(queue.folder / "jobs" / "-" / old, (0, 0))
    (queue.folder / "jobs" / "-" / "notes.txt").touch()
    await replica.exchange(MODEL, 2, 0)
    replica.finish(succeeded, LARGE_OUTPUT)
    replica.finish(broken, failed("model_error", ""))
    await replica.settle(queue.redis)
    output = (await queue.producer.find(succeeded)).record.output_file

    async def left():
        await delete_unused_files(queue.redis, files, database)
        return {name for _, name in files.list()}

    needed = {output, jobs[1].record.input_file, jobs[2].record.input_file, young}
    assert await left() == needed
    history.add((await archive.unarchived(queue.redis)).jobs)
    queue.stack.redis.delete(*queue.stack.redis.keys("celery-task-meta-*"))
    assert await left() == needed
    history.trim(ended_before=0, max_bytes=2**20)
    for name in needed - {young}:
        os.utime(queue.folder / "jobs" / "-" / name, (0, 0))
    assert {name[:36] for name in await left()} == {waiting, young[:36]}
    assert (queue.folder / "jobs" / "-" / "notes.txt").exists()


@on_a_queue
async def test_while_the_store_is_broken_new_values_go_through_redis_and_stored_ones_wait(queue):
    stored, replica = await queue.submit(LARGE_INPUT), await queue.replica()
    (queue.folder / "jobs").rename(queue.folder / "away")
    (queue.folder / "jobs").touch()
    job_id = (await queue.submit(LARGE_INPUT, takes_file=True)).record.id

    waits, runs = (open_job(job, {}, 0) for job in (await replica.exchange(MODEL, 2, 0)).jobs)
    replica.finish(job_id, LARGE_OUTPUT)
    await replica.settle(queue.redis)

    assert (stored.record.input_file is not None, waits.status) == (True, "deferred")
    assert runs.input == LARGE_INPUT
    assert bytes((await queue.producer.find(job_id)).output) == LARGE_OUTPUT.output


def test_a_replica_logs_an_outage_of_the_store_once(empty_stack, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("celeriac._queue.files._health", _Health())

    @on_a_queue
    async def claim_during_an_outage(queue):
        await queue.submit(LARGE_INPUT)
        (queue.folder / "jobs").rename(queue.folder / "away")
        (queue.folder / "jobs").touch()
        await (await queue.replica()).exchange(MODEL, 1, 0)

    claim_during_an_outage(empty_stack, tmp_path)

    assert caplog.text.count("The file store is unavailable") == 1


@on_a_queue
async def test_a_worker_without_the_store_fails_the_job_and_names_the_setting(queue):
    await queue.submit(LARGE_INPUT)
    queue.files = None

    (job,) = (await (await queue.replica()).exchange(MODEL, 1, 0)).jobs

    assert "CELERIAC_FILES_URL" in open_job(job, {}, 0).error.message
