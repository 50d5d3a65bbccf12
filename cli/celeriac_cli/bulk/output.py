"""The output file, which is also the record of how far a run has come."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from celeriac._rows import BadFile
from celeriac_cli.bulk.formats import Csv, JsonLines, Line
from celeriac_cli.bulk.rows import RowFile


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
    def __init__(self, path: Path, file: BinaryIO, is_new: bool, source: RowFile) -> None:
        self.path, self._file, self._is_new = path, file, is_new
        self._run_file = path.with_name(f".{path.name}.run")
        self._format = (Csv if path.suffix.lower() == ".csv" else JsonLines)(source.keep)
        self._kept = source.kept()
        self.counts = Counts()

    def pass_finished(self, digests: Iterator[str]) -> None:
        """Checks each row against the next of `digests`, and cuts off a torn last one."""
        size = self._pass_header()
        for record, is_whole in self._format.records(self._file):
            row = self.counts.rows + 1
            if not is_whole and _is_torn(record, self._format.start_of(row)):
                self._file.truncate(size)
                return
            try:
                line, has_kept = self._format.decode(record, next(self._kept))
            except (ValueError, RecursionError):
                line, has_kept = None, False
            if line is None or line.row != row or not is_whole:
                raise self._refusal(f"Its line {row} is not one that bulk wrote there")
            if line.digest != next(digests, None):
                raise self._refusal(f"Its row {row} is from another input, model or params")
            if not has_kept:
                raise self._refusal(f"Its row {row} has other kept columns than --keep gives")
            self.counts.add(line)
            size += len(record)

    def begin(self) -> tuple[str, bool]:
        """Gives the run's id, and whether an earlier command began that run."""
        if not self._is_new and self._run_file.exists():
            return self._run_file.read_bytes().hex()[:32], True
        run_id = uuid.uuid4().bytes
        self._run_file.write_bytes(run_id)
        return run_id.hex(), False

    def write(self, line: Line) -> None:
        self._file.write(self._format.encode(line, next(self._kept)))
        self._file.flush()
        self.counts.add(line)

    def finish(self) -> None:
        self._run_file.unlink(missing_ok=True)

    def _pass_header(self) -> int:
        header = self._format.header
        self._file.seek(0)
        if (found := self._file.read(len(header))) != header:
            if not _is_torn(found, header) or self._file.read(1).strip(b"\0"):
                raise self._refusal("Its header is not the one that this command writes")
            self._file.truncate(0)
            self._file.write(header)
            self._file.flush()
        return len(header)

    def _refusal(self, cause: str) -> BadFile:
        return BadFile(f"{self.path} can't be resumed. {cause}. Pick another --output.")


@contextmanager
def open_output(path: Path, source: RowFile) -> Iterator[Output]:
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
        yield Output(path, file, is_new, source)


def _is_torn(text: bytes, start: bytes) -> bool:
    # After a power cut, a file may end in zeros where data was due.
    return start.startswith(text.rstrip(b"\0")[: len(start)])
