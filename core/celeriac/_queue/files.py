"""The file store: a folder or an S3 prefix, for files and for what is too large for Redis.

A file lies under its owner, the name of an API key. A job's file has a name that starts with the
job's id, and the keeper deletes it once no job refers to it. An upload has its own id for a name.
Callers know a job's file by an id too, which is its name after "file-".
"""

import asyncio
import hashlib
import logging
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from celeriac._jobs import JobFile
from celeriac._logs import Outage
from celeriac.errors import ConfigError, StoreUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_OUTPUT_IN_REDIS_BYTES = 16 * 2**20
"""High, because a Celery client can read only what is in Redis."""

CALL_TIMEOUT_S = 30.0
S3_SILENCE_S = 5.0

_THREADS = 16
_RECOVERED_AFTER_S = 10  # A full disk fails only some calls, and that is one outage.
_READ_BYTES = 2**20
_ID_PREFIX = "file-"
_ANONYMOUS = "-"  # No key's name starts so.
_PART_BYTES = 5 * 2**20  # The least that S3 takes, since each is held in memory. It takes 10,000.


class FileStore:
    """Its calls block. They raise FileNotFoundError for a missing file, or StoreUnavailable."""

    NAME = re.compile(r"[0-9a-f-]{36}\.[0-9a-f]{16}")
    _FOLDER = "jobs"

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_local = not url.startswith("s3://")
        self._root = url.removeprefix("s3://").rstrip("/")

    @classmethod
    def at(cls, url: str | None) -> Self | None:
        store = cls(url) if url else None
        if store and not store._is_local:
            store._storage  # noqa: B018 - A missing library should stop a role as it starts.
        return store

    @property
    def buffer_bytes(self) -> int:
        """How much of a file is in memory while it is written."""
        return _READ_BYTES if self._is_local else _PART_BYTES

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Make a call to the store from an event loop, and give up after CALL_TIMEOUT_S.

        Nothing can interrupt a call to a folder whose server is away. So the store has threads of
        its own, and it is only those that such calls can use up.
        """
        threads, free = self._threads

        def on_end(ended: asyncio.Future[T]) -> None:
            free.release()
            ended.exception()  # Its caller may have given up.

        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                await free.acquire()  # In the pool's own queue, `args` would outlast the timeout.
                running = asyncio.get_running_loop().run_in_executor(threads, function, *args)
                running.add_done_callback(on_end)
                return await asyncio.shield(running)
        except TimeoutError:
            raise _health.failed(TimeoutError(f"No answer came in {CALL_TIMEOUT_S:g} s.")) from None

    async def stream(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Chunks that come from `read`, for an event loop."""
        while (chunk := await self.call(next, chunks, None)) is not None:
            yield chunk

    def write(self, owner: str | None, job_id: str, chunks: Iterable[bytes]) -> str:
        """Gives the file's name. It is new each time, so a late writer can't change a result."""
        name = _new_name(job_id)
        self.create(owner, name).write_all(chunks)
        return name

    def add(self, owner: str | None, file_id: str, source: Path) -> JobFile:
        """Copy a local file in, under a `new_job_file_id`. An OSError is about `source`."""
        if not job_of_file(file_id):  # A Celery client may choose its task's id.
            raise ConfigError("Only a job whose id is a UUID can have files.")
        with source.open("rb") as file:
            writer = self.create(owner, file_id.removeprefix(_ID_PREFIX))
            writer.write_all(iter(lambda: file.read(_READ_BYTES), b""))
        filename = source.name.encode(errors="replace").decode()
        return JobFile(file_id, owner, filename, writer.size, writer.digest)

    def locate(self, file_id: str) -> tuple["FileStore", str]:
        """The store that an id belongs to, and its name there. No other text becomes a path."""
        if UploadStore.NAME.fullmatch(file_id):
            return self._uploads, file_id
        if job_of_file(file_id):
            return self, file_id.removeprefix(_ID_PREFIX)
        raise FileNotFoundError

    def local_path(self, owner: str | None, name: str) -> Path | None:
        """None on S3."""
        if not self._is_local:
            return None
        with _reaching_store():
            return Path(self._path(owner, name)).resolve(strict=True)

    def create(self, owner: str | None, name: str) -> "Writer":
        with _reaching_store(missing_is_outage=True):
            file = self._storage.open(self._path(owner, name), "wb", block_size=_PART_BYTES)
        return Writer(file, self._is_local)

    def read(self, owner: str | None, name: str) -> Generator[bytes, None, None]:
        with (
            _reaching_store(),
            self._storage.open(self._path(owner, name), block_size=4 * _READ_BYTES) as file,
        ):
            while chunk := file.read(_READ_BYTES):
                yield chunk
        _health.worked()

    def read_whole(self, owner: str | None, name: str) -> bytes:
        return b"".join(self.read(owner, name))

    def age_s(self, owner: str | None, name: str) -> float | None:
        """None if there is no such file."""
        with suppress(FileNotFoundError), _reaching_store():
            return time.time() - float(self._storage.modified(self._path(owner, name)).timestamp())
        return None

    def delete(self, owner: str | None, name: str) -> None:
        """What can't be deleted now is left to the keeper's next round."""
        with suppress(FileNotFoundError, StoreUnavailable), _reaching_store():
            self._storage.rm_file(self._path(owner, name))

    def list(self) -> list[tuple[str | None, str]]:
        """Each file's owner and name. Others' files in the same place are left out."""
        with _reaching_store(missing_is_outage=True):
            found = self._storage.find(f"{self._root}/{self._FOLDER}")
        _health.worked()
        paths = [path.split("/")[-2:] for path in found]
        return [
            (None if owner == _ANONYMOUS else owner, name)
            for owner, name in paths
            if self.NAME.fullmatch(name)
        ]

    @cached_property
    def _uploads(self) -> "UploadStore":
        return UploadStore(self._url)

    @cached_property
    def _threads(self) -> tuple[ThreadPoolExecutor, asyncio.Semaphore]:
        return ThreadPoolExecutor(_THREADS, "file-store"), asyncio.Semaphore(_THREADS)

    def _path(self, owner: str | None, name: str) -> str:
        return f"{self._root}/{self._FOLDER}/{owner or _ANONYMOUS}/{name}"

    @cached_property
    def _storage(self) -> Any:
        import fsspec

        if self._is_local:
            return fsspec.filesystem("file", auto_mkdir=True)
        try:
            storage = fsspec.filesystem(
                "s3",
                use_listings_cache=False,
                skip_instance_cache=True,
                config_kwargs={
                    "connect_timeout": S3_SILENCE_S,
                    "read_timeout": S3_SILENCE_S,
                    "retries": {"mode": "standard", "total_max_attempts": 2},
                },
            )
        except ImportError as error:
            raise ConfigError(
                "CELERIAC_FILES_URL needs the S3 library: pip install '.[s3]'"
            ) from error
        storage.retries = 2  # s3fs repeats what botocore has given up on.
        # The read timeout starts only once a request's body has been sent.
        storage.call_s3 = partial(storage.call_s3, timeout=CALL_TIMEOUT_S)
        return storage


class UploadStore(FileStore):
    """The content of the files of `/v1/files`. A caller and an id find it, with no database."""

    NAME = re.compile(r"file-[0-9a-f]{32}")
    _FOLDER = "uploads"


class Writer:
    """Each call blocks only for the store, so a slow sender need not hold a thread."""

    def __init__(self, file: Any, is_local: bool) -> None:
        self.size = 0
        self._file = file
        self._is_local = is_local
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def write(self, chunk: bytes) -> None:
        with _reaching_store(missing_is_outage=True):
            self._file.write(chunk)
        self._hash.update(chunk)
        self.size += len(chunk)

    def close(self) -> None:
        with _reaching_store(missing_is_outage=True), self._file:
            if self._is_local:
                self._file.flush()
                os.fsync(self._file.fileno())
                # Models get a link to it, and other jobs may need it as it is.
                with suppress(OSError):  # Some network file systems have no modes.
                    os.fchmod(self._file.fileno(), os.fstat(self._file.fileno()).st_mode & 0o444)
        _health.worked()

    def write_all(self, chunks: Iterable[bytes]) -> None:
        with closing(self):
            for chunk in chunks:
                self.write(chunk)


class _Health:
    """Logs an outage once for all of a process's calls."""

    def __init__(self) -> None:
        self._outage = Outage(log, "The file store")
        self._failed_at = 0.0

    def failed(self, cause: Exception) -> StoreUnavailable:
        self._outage.begin(cause)
        self._failed_at = time.monotonic()
        return StoreUnavailable("The file store")

    def worked(self) -> None:
        """For calls that surely reach the store. Opening a file on S3 does not."""
        if time.monotonic() - self._failed_at > _RECOVERED_AFTER_S:
            self._outage.end()


_health = _Health()


def job_of(name: str) -> str:
    return name.partition(".")[0]


def file_id_of(name: str) -> str:
    return _ID_PREFIX + name


def new_job_file_id(job_id: str) -> str:
    return file_id_of(_new_name(job_id))


def job_of_file(file_id: str) -> str | None:
    """The job that made a file. None for an upload's id, and for what is no id."""
    prefix, name = file_id[: len(_ID_PREFIX)], file_id[len(_ID_PREFIX) :]
    return job_of(name) if prefix == _ID_PREFIX and FileStore.NAME.fullmatch(name) else None


def _new_name(job_id: str) -> str:
    return f"{job_id}.{secrets.token_hex(8)}"


@contextmanager
def _reaching_store(missing_is_outage: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # S3's libraries have many kinds of their own.
        if isinstance(error, FileNotFoundError) and not missing_is_outage:
            raise
        raise _health.failed(error) from error
