"""A replica's side of a job's files, on a mock of S3."""

import subprocess
import sys
import tempfile
import threading

import pytest

from celeriac._jobs import JobFile, Record, new_job_id
from celeriac._queue.files import FileStore, Writer
from celeriac._queue.settlements import Outcome
from celeriac._sql.files import new_file_id
from celeriac.errors import StoreUnavailable
from celeriac_workers.replica.held_files import HeldFiles
from celeriac_workers.replica.job_files import JobFolder, Paths
from celeriac_workers.replica.leftovers import FolderLock
from celeriac_workers.runtimes.base import Request
from tests.harness import eventually
from tests.test_sources import cache, s3  # noqa: F401


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def uploaded(store, chunks, owner="web"):
    uploads, file_id = store.locate(new_file_id())
    uploads.create(owner, file_id).write_all(chunks)
    return JobFile(file_id, owner, "talk.mp3")


def begin(files, file_id, listed=()):
    job = Record(new_job_id(), "m", 2, 0, caller="web", input_files=list(listed))
    files.fetch(job, Request(job.id, {"$file": file_id}, {}))
    return job


def next_fetched(files):
    return eventually(lambda: list(files.transferred(0, wait_s=0)))[0]


def test_a_file_comes_from_s3_and_goes_back_and_its_copy_is_removed(s3, temporary):  # noqa: F811
    store, chunks = FileStore(f"s3://{s3.name}/files"), [bytes([n]) * 2**20 for n in range(9)]
    files, file = HeldFiles(store, "replica"), uploaded(store, chunks)
    job = begin(files, file.id, [file])

    path = next_fetched(files)[1].input
    assert (path.name, path.is_symlink(), path.read_bytes()) == (
        "talk.mp3",
        False,
        b"".join(chunks),
    )
    files.outputs[job.id] = paths = Paths(job.id)
    file_id = paths.convert(path)["$file"]
    assert files.conclude([(job, Outcome("succeeded"))]) == []
    ((_, outcome),) = files.conclude([(job, next_fetched(files)[1])])

    assert [(it.id, it.size) for it in outcome.files] == [(file_id, 9 * 2**20)]
    assert store.read_whole("web", store.locate(file_id)[1]) == b"".join(chunks)
    assert list(temporary.glob("celeriac-*")) == []


def test_a_slow_download_holds_up_no_other_job_and_ends_with_its_own(
    tmp_path, temporary, monkeypatch
):
    store = FileStore(str(tmp_path))
    slow, quick = uploaded(store, [b"slow"]), uploaded(store, [b"quick"])
    begun, ended = threading.Event(), threading.Event()

    def read(self, owner, name):
        yield b"first"
        try:
            while name == slow.id:
                begun.set()
                yield b""
        finally:
            if name == slow.id:
                ended.set()

    monkeypatch.setattr(FileStore, "local_path", lambda *_: None)
    monkeypatch.setattr(FileStore, "read", read)
    files = HeldFiles(store, "replica")
    dropped, other = begin(files, slow.id), begin(files, quick.id)

    assert next_fetched(files)[0] == other.id
    assert begun.wait(60)
    files.remove(dropped.id)
    files.remove(other.id)
    assert ended.wait(60)
    eventually(lambda: not list(temporary.iterdir()))


def test_a_file_that_cannot_be_fetched_fails_or_defers_its_job_with_the_cause(tmp_path, temporary):
    store = FileStore(str(tmp_path / "store"))
    own, others = uploaded(store, [b"own"]), uploaded(store, [b"secret"], owner="other")

    def outcome(store, file_id, listed=()):
        begin(files := HeldFiles(store, "replica"), file_id, listed)
        return next_fetched(files)[1]

    # A Celery client's ids have passed no gateway.
    assert outcome(store, own.id).input.read_bytes() == b"own"
    for file_id in (others.id, f"../other/{others.id}", __file__):
        assert outcome(store, file_id).error.code == "invalid_input"
    for wrong in (None, FileStore(str(tmp_path / "elsewhere"))):
        assert "CELERIAC_FILES_URL" in outcome(wrong, own.id, [own]).error.message
    assert outcome(FileStore(__file__), own.id, [own]).status == "deferred"


def test_an_output_that_the_store_took_only_a_part_of_is_stored_whole_later(tmp_path, monkeypatch):
    store, paths = FileStore(str(tmp_path / "store")), Paths(new_job_id())
    (made := tmp_path / "made").write_bytes(b"whole")
    paths.convert(made)

    def fail(*_):
        raise StoreUnavailable

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(Writer, "write", fail)
        paths.store(store, "web")
    (file,) = paths.store(store, "web")

    assert store.read_whole("web", store.locate(file.id)[1]) == b"whole"


def test_a_killed_workers_folders_go_when_a_replica_starts_and_a_live_ones_stay(temporary):
    job = Record(new_job_id(), "m", 2, 0)
    live = FolderLock("live")
    killed = (
        f"import os, tempfile; tempfile.tempdir = {str(temporary)!r}\n"
        "from celeriac_workers.replica.leftovers import FolderLock\n"
        "lock = FolderLock('dead'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
    kept, left = (JobFolder(None, job, name).subfolder("output") for name in ("live", "dead"))

    FolderLock("next").release()

    assert (kept.exists(), left.exists()) == (True, False)
    live.release()
    assert list(temporary.iterdir()) == []
