"""Finds a column by its name, and with it a table's header and delimiter. Pure."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from celeriac._rows import BadFile

HEADER_WITHIN_LINES = 30
_TITLE_LINES = 2
_COLUMN_NAME = re.compile(r"\w[\w.-]*( [\w.()-]+){0,2}")
_DELIMITERS = ",;\t|"
# A header of one column shows no delimiter, so none may split its rows. Decoding never gives this.
_NO_DELIMITER = "\ud800"


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    """Where it ends, from 1."""
    delimiter: str
    names: list[str]
    is_confirmed: bool
    """Whether the next row has as many cells, and more than one."""

    @property
    def is_spaced(self) -> bool:
        """Typed as `a, b`, so that the spaces after delimiters are not data."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def matches(names: Sequence[str], column: str) -> list[int]:
    """Where `column` is. Case and the spaces around a name count only to break a tie."""
    wanted = _folded(column)
    loose = [index for index, name in enumerate(names) if _folded(name) == wanted]
    return [index for index in loose if names[index] == column] or loose


def find_header(top: list[str], column: str | None) -> Header:
    """The first row of these lines that names `column`. A table of one column needs no name."""
    rows = [row for delimiter in _DELIMITERS for row in _rows(top, delimiter)]
    rows.sort(key=lambda row: (row.line, -len(row.names)))
    found = [row for row in rows if column and matches(row.names, column)]
    if not rows:
        raise BadFile("It has no header row.")
    if not column and _heads_the_only_column(rows, top):
        found = rows[:1]
    if not found:
        likeliest = max(rows, key=lambda row: (row.is_confirmed and _filled(row) > 1, -row.line))
        hint = f" Line {likeliest.line} has: {listed(likeliest.names)}."
        if not column:
            doubt = " That may be a title, or data." if _filled(likeliest) == 1 else ""
            raise BadFile(f"Name the column to send, with --column.{hint}{doubt}")
        raise BadFile(f"No column is named {column!r}.{hint}")

    header = found[0]
    if _filled(header) == 1 or not header.is_confirmed:
        for rival in found:
            if rival.line > header.line and _filled(rival) > 1 and _shape(rival) != _shape(header):
                raise BadFile(
                    f"Lines {header.line} and {rival.line} could each be the header, as both name "
                    f"{column!r}. Remove the title, or put the row in quotes."
                )
    if len(header.names) == 1:
        return Header(header.line, _NO_DELIMITER, header.names, is_confirmed=False)
    return header


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name.strip()[:40]) for name in names[:20])


def _rows(lines: list[str], delimiter: str) -> Iterator[Header]:
    """Each row that is not blank, as the header that it would be."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows = []
    with suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((reader.line_num, cells))
    for (line, cells), (_, following) in zip(rows, [*rows[1:], (0, [])], strict=False):
        yield Header(line, delimiter, cells, len(cells) == len(following) > 1)


def _heads_the_only_column(rows: list[Header], top: list[str]) -> bool:
    """Whether the first row is one name, and not data, a comment, or a title over a table."""
    first = rows[0]
    following = top[first.line : -1][:_TITLE_LINES]
    is_set_apart = not all(line.strip(f'{_DELIMITERS}" \n') for line in following)
    if _filled(first) > 1 or not _COLUMN_NAME.fullmatch(first.names[0].strip()) or is_set_apart:
        return False
    below = [row for row in rows if row.line > first.line]
    counts = Counter(row.delimiter for row in below)
    shapes = Counter(_shape(row) for row in below if _filled(row) > 1)
    return all(n == 1 or 2 * n <= counts[delimiter] for (delimiter, _), n in shapes.items())


def _filled(row: Header) -> int:
    return sum(bool(name.strip()) for name in row.names)


def _shape(row: Header) -> tuple[str, int]:
    return row.delimiter, _filled(row)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().strip('"').casefold()
