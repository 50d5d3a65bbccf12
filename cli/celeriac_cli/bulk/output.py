"""The output file, which is also the record of how far a run has come."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from celeriac._jobs import JobError
from celeriac._rows import BadFile

_LINE_START = b'{"row"'


class Line(msgspec.Struct, omit_defaults=True, kw_only=True):
    row: int
    status: str
    output: msgspec.Raw = msgspec.Raw()
    error: JobError | None = None
    warnings: list[str] = []
    job: str | None = None
    """The id of a job that did not succeed."""
    digest: str
    """Of the model, the params and the row's input: it ties the line to what it answers."""


@dataclass(slots=True)
class Counts:
    rows: int = 0
    failed: int = 0
    first_failure: Line | None = None

    def add(self, line: Line) -> None:
        self.rows += 1
        if line.error:
            self.failed += 1
            self.first_failure = self.first_failure or line


class Output:
    def __init__(self, path: Path, file: BinaryIO, is_new: bool) -> None:
        self.path, self._file, self._is_new = path, file, is_new
        self._run_file = path.with_name(f".{path.name}.run")
        self.counts = Counts()

    def pass_finished(self, digests: Iterator[str]) -> None:
        """Checks each line against the next of `digests`, and cuts off a torn last one."""
        decode, size = msgspec.json.Decoder(Line).decode, 0
        self._file.seek(0)
        for text in self._file:
            row = self.counts.rows + 1
            if not text.endswith(b"\n") and _is_torn(text):
                self._file.truncate(size)
                return
            try:
                line = decode(text)
            except (ValueError, RecursionError):
                line = None
            if line is None or line.row != row or not text.endswith(b"\n"):
                raise self._refusal(f"Its line {row} is not one that bulk wrote there")
            if line.digest != next(digests, None):
                raise self._refusal(f"Its row {row} is from another input, model or params")
            self.counts.add(line)
            size += len(text)

    def begin(self) -> tuple[str, bool]:
        """Gives the run's id, and whether an earlier command began that run."""
        if not self._is_new and self._run_file.exists():
            return self._run_file.read_bytes().hex()[:32], True
        run_id = uuid.uuid4().bytes
        self._run_file.write_bytes(run_id)
        return run_id.hex(), False

    def write(self, line: Line) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")
        self._file.flush()
        self.counts.add(line)

    def finish(self) -> None:
        self._run_file.unlink(missing_ok=True)

    def _refusal(self, cause: str) -> BadFile:
        return BadFile(f"{self.path} can't be resumed. {cause}. Pick another --output.")


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise BadFile(f"{path}: The output is read back to resume, so it must be a regular file.")
    with path.open("a+b") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadFile(f"{path}: Another bulk run is writing to it.") from None
        yield Output(path, file, is_new)


def _is_torn(text: bytes) -> bool:
    # After a power cut, a file may end in zeros where data was due.
    return _LINE_START.startswith(text.rstrip(b"\0")[: len(_LINE_START)])
