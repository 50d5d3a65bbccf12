"""Removes the jobs' temporary folders that replicas leave behind when they are killed."""

import fcntl
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO


def folder_prefix(replica_id: str) -> str:
    return f"celeriac-{replica_id}-"


class FolderLock:
    """A worker holds one for each replica. A lock that is free is that of a worker that died."""

    def __init__(self, replica_id: str) -> None:
        temporary = Path(tempfile.gettempdir())
        for path in temporary.glob(".celeriac-*.lock"):
            # It may be in use, or another user's.
            with suppress(OSError), path.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_folders(file)
        self._file = (temporary / f".celeriac-{replica_id}.lock").open("x")
        with suppress(OSError):  # Where a file system has no locks, nobody else gets this one.
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        """Call it once the replica has ended."""
        with self._file:
            _remove_folders(self._file)


def _remove_folders(lock_file: IO[str]) -> None:
    lock = Path(lock_file.name)
    prefix = folder_prefix(lock.stem.removeprefix(".celeriac-"))
    for folder in lock.parent.glob("celeriac-*"):
        if folder.name.startswith(prefix):
            shutil.rmtree(folder, ignore_errors=True)
    lock.unlink(missing_ok=True)
