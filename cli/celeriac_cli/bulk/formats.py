"""A row's result as JSON Lines or as CSV, written and read back. Pure."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from celeriac._jobs import JobError

Kept = Sequence[Any]
"""A row's values in the columns that `--keep` names."""

_COLUMNS = ("status", "output", "details", "error", "warnings", "job", "digest")
# A spreadsheet runs a cell that starts so. A negative number is harmless, and stays as it is.
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)'*([\t\r]|\s*[-=+@\uff0b\uff0d\uff1d\uff20])")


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


class JsonLines:
    header = b""

    def __init__(self, keep: Sequence[str]) -> None:
        self._names = _names(keep)

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Each row's bytes, and whether they are complete."""
        return ((text, text.endswith(b"\n")) for text in lines)

    def start_of(self, row: int) -> bytes:
        return b'{"row"'

    def encode(self, line: Line, kept: Kept) -> bytes:
        members = msgspec.json.encode(line)
        if kept:
            more = msgspec.json.encode(dict(zip(self._names, kept, strict=True)))
            members = members[:-1] + b"," + more[1:]
        return members + b"\n"

    def decode(self, record: bytes, kept: Kept) -> tuple[Line, bool]:
        """Gives the line, and whether it has these kept values. Raises ValueError."""
        members = msgspec.json.decode(record, type=dict[str, msgspec.Raw])
        others = members.keys() - Line.__struct_fields__
        found = {name: msgspec.json.decode(members[name]) for name in others}
        wanted = dict(zip(self._names, kept, strict=True))
        return msgspec.json.decode(record, type=Line), found == wanted


class Csv:
    def __init__(self, keep: Sequence[str]) -> None:
        # Excel takes a file for UTF-8 only by this mark.
        self.header = "\ufeff".encode() + _record(["row", *_names(keep), *_COLUMNS])

    def records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        parts, quotes = [], 0
        for text in lines:
            parts.append(text)
            quotes += text.count(b'"')
            if quotes % 2 == 0 and text.endswith(b"\n"):
                yield b"".join(parts), True
                parts.clear()
        if parts:
            yield b"".join(parts), False

    def start_of(self, row: int) -> bytes:
        return b"%d," % row

    def encode(self, line: Line, kept: Kept) -> bytes:
        output, details = msgspec.json.decode(line.output or b"null"), None
        if isinstance(output, dict) and isinstance(output.get("text"), str):
            output, details = output.pop("text"), output or None
        error = line.error and f"{line.error.code}: {line.error.message}"
        result = (line.status, output, details, error, " ".join(line.warnings), line.job)
        return _record([line.row, *kept, *result, line.digest])

    def decode(self, record: bytes, kept: Kept) -> tuple[Line, bool]:
        csv.field_size_limit(2**31 - 1)
        try:
            row, *found, status, _, _, error, _, _, digest = next(csv.reader([record.decode()]))
        except csv.Error as mistake:
            raise ValueError from mistake
        code, _, message = error.partition(": ")
        failure = JobError(code, message) if error else None
        line = Line(row=int(row), status=status, error=failure, digest=digest)
        return line, found == list(map(_cell, kept))


def _names(keep: Sequence[str]) -> list[str]:
    """A kept column can't have the name of a result's."""
    names: list[str] = []
    for name in keep:
        while name in ("row", *_COLUMNS, *names):
            name = f"input_{name}"
        names.append(name)
    return names


def _record(values: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, values))
    return text.getvalue().encode()


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else msgspec.json.encode(value).decode()
    return f"'{value}" if _FORMULA.match(value) else value
