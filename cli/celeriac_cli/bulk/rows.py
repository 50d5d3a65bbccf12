"""Reads a file's rows as inputs, one at a time. Blank rows are skipped."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from celeriac._rows import MAX_LINE, NOT_UTF_8, BadFile, BadRow, decode_row, json_lines, text_lines
from celeriac_cli.bulk.columns import HEADER_WITHIN_LINES, Header, find_header, listed, matches
from celeriac_cli.bulk.formats import Kept

_FORMAT_OF = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_UNDECODED = re.compile("[\udc80-\udcff]")


class RowFile:
    """Iterates over inputs, with a `BadRow` in place of each that can't be read."""

    def __init__(
        self, path: Path, file_format: str | None, column: str | None, keep: Sequence[str] = ()
    ) -> None:
        self.path, self._column, self.keep = path, column, keep
        self.only_column: str | None = None
        """The header of a table that was read with no column named."""
        self._format = file_format or _FORMAT_OF.get(path.suffix.lower())
        if not path.exists():
            raise BadFile(f"{path}: There is no such file.")
        if not path.is_file():
            raise BadFile(f"{path}: The input is read twice, so it must be a regular file.")
        if self._format is None:
            raise BadFile(
                f"{path}: Its extension is not one of {', '.join(_FORMAT_OF)}. "
                "If it is such a file, say which with --format."
            )
        if self._format == "text" and (column or keep):
            raise BadFile(f"{path}: A text file has no columns. For a table, add --format csv.")

    def __iter__(self) -> Iterator[Any]:
        return (input for input, _ in self._rows())

    def kept(self) -> Iterator[Kept]:
        """Each row's values in the `keep` columns, with None for what it lacks. It never ends."""
        if self.keep:
            yield from (kept for _, kept in self._rows())
        yield from repeat([None] * len(self.keep))

    def count(self) -> int:
        """Reads the whole file, so that a fault in it shows before any job is sent."""
        total, first_bad, has_good = 0, None, False
        for row in self:
            total += 1
            if isinstance(row, BadRow):
                first_bad = first_bad or row
            else:
                has_good = True
        if first_bad and not has_good:
            raise BadFile(f"{self.path}: No row can be read. {first_bad}")
        return total

    def _rows(self) -> Iterator[tuple[Any, Kept]]:
        lines = text_lines(self.path.open("rb"))
        try:
            if self._format == "csv":
                csv.field_size_limit(MAX_LINE)
                top = list(islice(lines, HEADER_WITHIN_LINES))
                header = find_header(top, self._column)
                self.only_column = None if self._column else header.names[0]
                sent = _index(header, self._column) if self._column else 0
                kept = [_index(header, name) for name in self.keep]
                yield from _table_rows(chain(top[header.line :], lines), header, sent, kept)
            elif self._format == "jsonl":
                yield from _json_rows(lines, self._column, self.keep)
            else:
                yield from zip(_text_rows(lines), repeat(()))
        except BadFile as error:
            raise BadFile(f"{self.path}: {error}") from None


def _text_rows(lines: Iterator[str]) -> Iterator[str | BadRow]:
    for number, line in enumerate(lines, 1):
        if text := line.rstrip():
            yield _decoded(number, text)


def _json_rows(
    lines: Iterator[str], column: str | None, keep: Sequence[str]
) -> Iterator[tuple[Any, Kept]]:
    """A row may lack a kept member. If every row does, its name is taken to be wrong."""
    missing, number = dict.fromkeys(keep), 0
    for number, text in json_lines(lines):
        value = decode_row(number, text)
        members = [_member(number, value, name) for name in keep]
        for name, member in zip(keep, members, strict=True):
            if not isinstance(member, BadRow):
                missing.pop(name, None)
        kept = [None if isinstance(member, BadRow) else member for member in members]
        yield _member(number, value, column), kept
    if missing and number:
        raise BadFile(f"No row has a member named {listed(list(missing))} to keep.")


def _member(number: int, value: Any, column: str | None) -> Any:
    if isinstance(value, BadRow) or not column:
        return value
    if not isinstance(value, dict):
        return BadRow(number, f"is not an object, so it has no {column!r}")
    if column in value:
        return value[column]
    names = list(value)
    found = matches(names, column)
    if len(found) == 1:
        return value[names[found[0]]]
    count = "several members" if found else "no member"
    return BadRow(number, f"has {count} named {column!r}, among {listed(names) or 'none'}")


def _index(header: Header, column: str) -> int:
    found = matches(header.names, column)
    if not found:
        raise BadFile(
            f"No column is named {column!r}. Line {header.line} has: {listed(header.names)}."
        )
    if len(found) > 1:
        raise BadFile(f"Columns {found[0] + 1} and {found[1] + 1} are both named {column!r}.")
    return found[0]


def _table_rows(
    lines: Iterator[str], header: Header, sent: int, kept: list[int]
) -> Iterator[tuple[str | BadRow, Kept]]:
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            if header.line + reader.line_num > number:
                raise BadFile(
                    f"A quote on line {number} is not closed at the end of its cell, so the rows "
                    'after it can\'t be told apart. Inside a quoted cell, write a quote as "".'
                ) from None
            cause = "has a quote that is not closed at the end of its cell"
            yield BadRow(number, cause), [None] * len(kept)
            continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield _table_row(number, cells, header, sent, kept)


def _table_row(
    number: int, cells: list[str], header: Header, sent: int, kept: list[int]
) -> tuple[str | BadRow, Kept]:
    width = len(header.names)
    if any(map(str.strip, cells[width:])):
        cause = (
            f"has {len(cells)} cells and the header has {width}; "
            f"a cell with {header.delimiter!r} in it needs quotes"
        )
        return BadRow(number, cause), [None] * len(kept)
    cells += [""] * (width - len(cells))
    values = [None if _UNDECODED.search(cells[index]) else cells[index] for index in kept]
    if not cells[sent].strip():
        return BadRow(number, f"has nothing under {header.names[sent].strip()!r}"), values
    return BadRow(number, NOT_UTF_8) if None in values else _decoded(number, cells[sent]), values


def _decoded(number: int, text: str) -> str | BadRow:
    return BadRow(number, NOT_UTF_8) if _UNDECODED.search(text) else text
