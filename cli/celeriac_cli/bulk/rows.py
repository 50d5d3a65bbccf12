"""Reads a file's rows as inputs, one at a time. Blank rows are skipped."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from celeriac._rows import MAX_LINE, NOT_UTF_8, BadFile, BadRow, decode_row, json_lines, text_lines
from celeriac_cli.bulk.columns import HEADER_WITHIN_LINES, Header, find_header, listed, matches

_FORMAT_OF = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_UNDECODED = re.compile("[\udc80-\udcff]")


class RowFile:
    """Iterates over inputs, with a `BadRow` in place of each that can't be read."""

    def __init__(self, path: Path, file_format: str | None, column: str | None) -> None:
        self.path, self._column = path, column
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
        if self._format == "text" and column:
            raise BadFile(f"{path}: A text file has no columns. For a table, add --format csv.")

    def __iter__(self) -> Iterator[Any]:
        try:
            if self._format == "csv":
                yield from _table_rows(self._lines(), self._column)
            elif self._format == "jsonl":
                yield from (_json_row(*line, self._column) for line in json_lines(self._lines()))
            else:
                yield from _text_rows(self._lines())
        except BadFile as error:
            raise BadFile(f"{self.path}: {error}") from None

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

    def _lines(self) -> Iterator[str]:
        return text_lines(self.path.open("rb"))


def _text_rows(lines: Iterator[str]) -> Iterator[str | BadRow]:
    for number, line in enumerate(lines, 1):
        if text := line.rstrip():
            yield _decoded(number, text)


def _json_row(number: int, text: str, column: str | None) -> Any:
    value = decode_row(number, text)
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


def _table_rows(lines: Iterator[str], column: str | None) -> Iterator[str | BadRow]:
    csv.field_size_limit(MAX_LINE)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    header = find_header(top, column)
    index, *others = matches(header.names, column or "")
    if others:
        raise BadFile(f"Columns {index + 1} and {others[0] + 1} are both named {column!r}.")

    reader = csv.reader(
        chain(top[header.line :], lines),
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
            yield BadRow(number, "has a quote that is not closed at the end of its cell")
            continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield _cell(number, cells, header, index)


def _cell(number: int, cells: list[str], header: Header, index: int) -> str | BadRow:
    width = len(header.names)
    if any(map(str.strip, cells[width:])):
        return BadRow(
            number,
            f"has {len(cells)} cells and the header has {width}; "
            f"a cell with {header.delimiter!r} in it needs quotes",
        )
    if index >= len(cells) or not cells[index].strip():
        return BadRow(number, f"has nothing under {header.names[index].strip()!r}")
    return _decoded(number, cells[index])


def _decoded(number: int, text: str) -> str | BadRow:
    return BadRow(number, NOT_UTF_8) if _UNDECODED.search(text) else text
