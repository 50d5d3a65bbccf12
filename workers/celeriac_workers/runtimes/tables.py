"""Inputs that are lists of rows, each row a list or an object keyed by column."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.merging import Layout, Part
from celeriac_workers.runtimes.tensors import ANY_SIZE, describe, to_array

FLOAT64 = np.dtype(np.float64)
INT64_RANGE = range(-(2**63), 2**63)


@dataclass(slots=True)
class Table:
    names: tuple[str, ...] | None
    rows: list[list[Any]]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Nulls:
    """How an estimator wants its missing values, which a column of nothing but nulls can't show."""

    text_columns: Collection[str] = ()
    takes_none: bool = False
    """It was fitted with None among its strings, where pandas has NaN."""

    def frame(self, names: Sequence[str], rows: list[list[Any]]) -> Any:
        import pandas

        if not self.takes_none and not any(None in row for row in rows):
            return pandas.DataFrame(rows, columns=list(names))
        columns = zip(names, zip(*rows, strict=True), strict=True)
        return pandas.DataFrame({name: self._column(name, cells) for name, cells in columns})

    def text(self, cells: Sequence[Any]) -> Any:
        import pandas

        if self.takes_none:
            return pandas.Series(cells, dtype=object)
        return pandas.Series(with_nans(cells), dtype=pandas.Series([""]).dtype)

    def _column(self, name: str, cells: Sequence[Any]) -> Any:
        types = {type(cell) for cell in cells if cell is not None and cell is not np.nan}
        is_text = types == {str} or (not types and name in self.text_columns)
        return self.text(cells) if is_text else with_nans(cells)


def with_nans(cells: Sequence[Any]) -> list[Any]:
    return [np.nan if cell is None else cell for cell in cells]


@dataclass(frozen=True)
class Columns:
    """What a model says about its columns, which may be nothing."""

    names: tuple[str, ...] | None = None
    count: int | None = None
    optional: Collection[str] = ()

    def read(self, input: Any) -> Table:
        """Bring a job's rows into the model's column order."""
        rows = require_rows(input, self.names or ())
        names = self._names_in(rows)
        count = self.count if names is None else len(names)
        if count is None:
            count = len(rows[0]) if isinstance(rows[0], list) else 1
        cells = [self._cells(row, number, names, count) for number, row in enumerate(rows, 1)]
        if self.names is None and self.count not in (None, count):
            raise InvalidInput(f"The rows have {count} columns; the model takes {self.count}.")
        return Table(names, cells, self._warnings(rows))

    def _warnings(self, rows: list[Any]) -> Sequence[str]:
        keys = {key for row in rows if isinstance(row, dict) for key in row}
        is_known = self.names is None or keys.issubset(self.names)
        return () if is_known else ("input_members_ignored",)

    def _names_in(self, rows: list[Any]) -> tuple[str, ...] | None:
        if not all(isinstance(row, dict) for row in rows):
            return self.names
        given = dict.fromkeys(name for row in rows for name in row)
        if self.names is None:
            return tuple(given)
        present = tuple(name for name in self.names if name in given or name not in self.optional)
        if not present:
            raise InvalidInput(f"The rows have none of the columns {list(self.names)}.")
        return present

    def _cells(self, row: Any, number: int, names: Sequence[str] | None, count: int) -> list[Any]:
        if isinstance(row, list):
            if len(row) != count:
                raise InvalidInput(f"Row {number} has {len(row)} values; expected {count}.")
            return row
        if not isinstance(row, dict):
            if count == 1:
                return [row]
            raise InvalidInput(
                f"Row {number} is {row!r:.60}, not a list or an object. "
                "A single row goes inside a list too: [[...]]."
            )
        if names is None:
            raise InvalidInput("The model names no columns, so lists and objects can't be mixed.")
        if missing := [name for name in names if name not in row and name not in self.optional]:
            raise InvalidInput(f"Row {number} lacks the columns {missing}.")
        return [row.get(name, np.nan) for name in names]

    def describe(self, dtype: Any) -> list[dict[str, Any]]:
        if self.names is None:
            return [describe("input-0", dtype, [ANY_SIZE, self.count or ANY_SIZE])]
        return [describe(name, dtype, [ANY_SIZE]) for name in self.names]


def require_rows(input: Any, names: Collection[str] = ()) -> list[Any]:
    if isinstance(input, dict) and all(isinstance(value, list) for value in input.values()):
        input = _rows_of_tensors(input, names)
    if not isinstance(input, list) or not input:
        raise InvalidInput(
            f"Expected a list of one or more rows, each a list or an object, not {input!r:.60}."
        )
    return input


def _rows_of_tensors(tensors: dict[str, list[Any]], names: Collection[str]) -> list[Any]:
    """The other protocols name what they send. A lone list that is no column holds the rows."""
    if len(tensors) == 1 and tensors.keys().isdisjoint(names):
        return next(iter(tensors.values()))
    if len({len(cells) for cells in tensors.values()}) > 1:
        lengths = {name: len(cells) for name, cells in tensors.items()}
        raise InvalidInput(f"The columns differ in length: {lengths!s:.200}.")
    columns = (
        [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
        for cells in tensors.values()
    )
    return [dict(zip(tensors, row, strict=True)) for row in zip(*columns, strict=True)]


def types_by_column(columns: Iterable[Sequence[Any]]) -> tuple[frozenset[type], ...]:
    """All that NumPy and pandas go by when they choose dtypes."""
    return tuple(frozenset(map(type, column)) for column in columns)


def has_huge_integers(rows: list[list[Any]]) -> bool:
    """One of those turns the other integers of its column into floats or objects."""
    return any(type(cell) is int and cell not in INT64_RANGE for row in rows for cell in row)


def joined_rows(parts: list[Part]) -> list[list[Any]]:
    return [row for part in parts for row in part.data.rows]


class TableLayout(Layout):
    def __init__(self, columns: Columns) -> None:
        self.name = "rows" if columns.names is None else "columns"
        self.columns = columns


class Numbers(TableLayout):
    """One array of doubles, for models that would make that of anything else."""

    def read(self, input: Any) -> Part:
        table = self.columns.read(input)
        return Part(table, len(table.rows), len(table.rows[0]), table.warnings)

    def join(self, parts: list[Part]) -> Any:
        array = to_array(joined_rows(parts), FLOAT64, "the rows")
        if array.ndim != 2:
            raise InvalidInput("Expected numbers in the rows, not lists.")
        return array


class Inferred(TableLayout):
    """A data frame where the columns have names, else an array, typed as the job alone would be."""

    def __init__(self, columns: Columns, nulls: Nulls) -> None:
        super().__init__(columns)
        self._nulls = nulls

    def read(self, input: Any) -> Part:
        rows = require_rows(input, self.columns.names or ())
        if self.columns.count is None and not any(isinstance(row, dict | list) for row in rows):
            return Verbatim().read(rows)
        table = self.columns.read(rows)
        types = types_by_column(zip(*table.rows, strict=True))
        is_tensor = table.names is None and any(list in column for column in types)
        kind = None if is_tensor or has_huge_integers(table.rows) else (table.names, types)
        return Part(table, len(rows), kind, table.warnings)

    def join(self, parts: list[Part]) -> Any:
        if not isinstance(parts[0].data, Table):
            return Verbatim().join(parts)
        names, rows = parts[0].data.names, joined_rows(parts)
        if names is not None:
            return self._nulls.frame(names, rows)
        types = {type(cell) for row in rows for cell in row}
        if types <= {bool, int, float, list}:
            try:
                return np.array(rows)
            except ValueError:
                raise InvalidInput("The lists in the rows differ in length.") from None
        if self._nulls.takes_none:
            return np.array(rows, dtype=object)
        is_numeric = types <= {bool, int, float, type(None)} and not self._nulls.text_columns
        return np.array(list(map(with_nans, rows)), dtype=FLOAT64 if is_numeric else object)


class Verbatim(Layout):
    """The list as it came, for models of texts or of free-form records."""

    def read(self, input: Any) -> Part:
        rows = require_rows(input)
        return Part(rows, len(rows), frozenset(map(type, rows)))

    def join(self, parts: list[Part]) -> Any:
        return [row for part in parts for row in part.data]


def plain(output: Any) -> Any:
    """Replace pandas and SciPy containers by ones that can be sliced by row and encoded."""
    if isinstance(output, np.ndarray | np.generic):
        # At any finer resolution, NumPy hands dates over as integers.
        return output.astype("datetime64[us]") if output.dtype.kind == "M" else output
    if isinstance(output, dict):
        return {name: plain(value) for name, value in output.items()}
    if isinstance(output, list):
        return [plain(item) for item in output]
    if hasattr(output, "model_dump"):
        return plain(output.model_dump())
    if isinstance(output, datetime):
        return None if output != output else output.isoformat()  # NaT differs from itself.
    if hasattr(output, "columns"):
        return plain(output.to_dict("records"))
    if hasattr(output, "to_numpy"):
        return plain(output.to_numpy())
    return output.toarray() if hasattr(output, "toarray") else output
