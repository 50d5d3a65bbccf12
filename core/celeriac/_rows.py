"""Reads a user's file a line at a time, for `bulk` and for batches. A bad row spoils no other."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

from celeriac.errors import CeleriacError

# Well past the gateway's limit, where a row fails alone. This one only bounds memory.
MAX_LINE = 64 * 2**20
NOT_UTF_8 = "is not UTF-8 text; save the file as UTF-8"


class BadFile(CeleriacError):
    """Nothing can safely be done with this file."""

    code = "bad_file"


@dataclass(frozen=True, slots=True)
class BadRow:
    """Stands where a row's input would. The rows around it are unharmed."""

    line: int
    cause: str

    def __str__(self) -> str:
        return f"Line {self.line} {self.cause}."


def text_lines(binary: BinaryIO) -> Iterator[str]:
    # Bytes that are not UTF-8 are kept as surrogates, so that they spoil only their own row.
    with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            # UTF-16 and spreadsheets' own formats would otherwise pass as rows of nonsense.
            if number == 1 and (line[0] == "\udcff" or "\0" in line.rstrip("\0\n")):
                raise BadFile(f"It {NOT_UTF_8}.")
            if len(line) == MAX_LINE:
                raise BadFile(f"Line {number} is past the limit of {MAX_LINE:,} characters.")
            yield line


def json_lines(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            if is_first and text in ("[", "{", "[{"):
                raise BadFile("It is JSON over many lines, and JSON Lines has one value a line.")
            is_first = False
            yield number, text


def decode_row(number: int, text: str) -> Any:
    """Gives the line's value, or a `BadRow`."""
    try:
        return msgspec.json.decode(text)
    except UnicodeError:
        return BadRow(number, NOT_UTF_8)
    except (ValueError, RecursionError) as error:
        return BadRow(number, f"can't be read: {error}")
