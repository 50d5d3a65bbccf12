"""A file store that never answers: S3 as a silent socket, and a folder as a named pipe."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from celeriac._jobs import new_job_id
from celeriac._queue import files
from celeriac._queue.files import FileStore
from celeriac.errors import StoreUnavailable


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(files, "S3_SILENCE_S", 0.1)
    monkeypatch.setattr(files, "CALL_TIMEOUT_S", 1.0)
    monkeypatch.setattr(files, "_health", files._Health())


def test_every_call_to_a_silent_s3_ends_and_the_log_says_so_once(monkeypatch, caplog):
    job_id = new_job_id()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        store, pool = FileStore.at("s3://bucket/prefix"), ThreadPoolExecutor(6)
        with pytest.raises(StoreUnavailable):
            store.list()

        deleting = pool.submit(store.delete, None, job_id)
        for call in [
            pool.submit(store.read_whole, None, job_id),
            pool.submit(store.age_s, None, job_id),
            *(pool.submit(store.write, None, job_id, [bytes(n)]) for n in (1, 2**22, 2**24)),
        ]:
            assert isinstance(call.exception(timeout=30), StoreUnavailable)
        deleting.result(timeout=30)

    assert caplog.text.count("The file store is unavailable") == 1


def test_a_folder_that_hangs_takes_only_its_own_threads_and_recovers(tmp_path, caplog):
    store = FileStore(str(tmp_path))
    name = store.write(None, new_job_id(), [b"kept"])
    os.mkfifo(pipe := tmp_path / "jobs/-/pipe")

    async def run():
        try:
            hung = [store.call(store.read_whole, None, "pipe") for _ in range(100)]
            errors = await asyncio.gather(*hung, return_exceptions=True)
            assert set(map(type, errors)) == {StoreUnavailable}
            assert await asyncio.wait_for(asyncio.to_thread(lambda: "free"), 30) == "free"
        finally:
            writer = os.open(pipe, os.O_RDWR)
            pipe.unlink()
            os.close(writer)
        assert await store.call(store.read_whole, None, name) == b"kept"

    asyncio.run(run())
    assert caplog.text.count("The file store is unavailable") == 1
