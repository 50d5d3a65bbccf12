"""A job's files on a replica's machine: references become paths, and paths become references."""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from celeriac import _values as values
from celeriac._jobs import JobFile, Record
from celeriac._queue.files import FileStore, new_job_file_id
from celeriac.errors import CeleriacError, ConfigError, InvalidInput
from celeriac_workers.replica.leftovers import folder_prefix

RETRY_STORE_S = 2.0

_MAX_NAME_BYTES = 200
_NO_STORE = "The job has files, and its worker has no CELERIAC_FILES_URL."
_making = threading.Lock()


def local_name(filename: str) -> str:
    """The end of a caller's name for a file, since many libraries go by the extension."""
    name = filename.replace("\\", "/").rpartition("/")[2]
    name = "".join(c if c.isalnum() or c in "._- " else "_" for c in name)
    name = name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip("-")
    return name if name.strip(". ") else "file"


class JobFolder:
    """A temporary folder for one job, which is made when it is first needed."""

    def __init__(self, store: FileStore | None, job: Record, replica_id: str) -> None:
        self.fetched: dict[Path, JobFile] = {}
        self._store = store
        self._owner = job.caller
        self._prefix = folder_prefix(replica_id)
        self._path: Path | None = None
        self._is_removed = False

    def subfolder(self, name: str) -> Path:
        with _making:
            self._path = self._path or Path(tempfile.mkdtemp(prefix=self._prefix))
        (self._path / name).mkdir(exist_ok=True)
        return self._path / name

    def fetch(self, value: Any, listed: Sequence[JobFile]) -> Any:
        """Gives the value with paths for its references. It blocks, so call it in a thread.

        An id that is not `listed`, as in a Celery client's input, can only be the job's caller's.
        """
        known = {file.id: file for file in listed}
        try:
            return values.with_files(
                value, cache(lambda id: self._fetch(known.get(id) or JobFile(id, self._owner)))
            )
        finally:
            if self._is_removed:
                self.remove()

    def remove(self) -> None:
        """Also ends a download."""
        self._is_removed = True
        if self._path:
            shutil.rmtree(self._path, ignore_errors=True)

    def _fetch(self, file: JobFile) -> Path:
        if self._store is None:
            raise ConfigError(_NO_STORE)
        try:
            store, name = self._store.locate(file.id)
            path = self.subfolder(secrets.token_hex(4)) / local_name(file.filename)
            if stored := store.local_path(file.owner, name):
                path.symlink_to(stored)
            else:
                self._download(store, file.owner, name, path)
        except FileNotFoundError:
            if not file.filename:
                raise InvalidInput(f"No file has the id {file.id!r:.80}.") from None
            message = f"The worker can't find the file {file.id}. Check its CELERIAC_FILES_URL."
            raise ConfigError(message) from None
        except OSError as error:
            raise ConfigError(f"The worker can't write to its TMPDIR: {error.strerror}.") from None
        self.fetched[path] = file
        return path

    def _download(self, store: FileStore, owner: str | None, name: str, path: Path) -> None:
        with path.open("wb") as copy, closing(store.read(owner, name)) as chunks:
            for chunk in chunks:
                if self._is_removed:
                    return
                copy.write(chunk)


class Paths(dict[Path, str]):
    """The paths in a value that is being encoded, each with the id that stands for it."""

    def __init__(self, job_id: str, stored: Mapping[Path, JobFile] | None = None) -> None:
        """Those that are `stored` already keep their ids."""
        self._job_id = job_id
        self._stored = stored or {}
        self._begun: set[str] = set()

    def convert(self, value: Any) -> Any:
        if not isinstance(value, Path):
            return value
        if value not in self:
            file = self._stored.get(value)
            self[value] = file.id if file else new_job_file_id(self._job_id)
        return values.file_reference(self[value])

    def store(self, store: FileStore | None, owner: str | None) -> list[JobFile]:
        """It blocks. After StoreUnavailable, it may be called again."""
        if store is None:
            raise ConfigError(_NO_STORE)
        files = []
        for path, file_id in self.items():
            try:
                if not path.is_file():
                    raise CeleriacError(f"The path {str(path)!r} is not a file.")
                files.append(self._stored.get(path) or self._add(store, owner, file_id, path))
            except OSError as error:
                raise CeleriacError(f"{str(path)!r} can't be read: {error.strerror}.") from None
        return files

    def _add(self, store: FileStore, owner: str | None, file_id: str, path: Path) -> JobFile:
        if file_id in self._begun:  # What the last try left is read-only.
            store.delete(owner, store.locate(file_id)[1])
        self._begun.add(file_id)
        return store.add(owner, file_id, path)
