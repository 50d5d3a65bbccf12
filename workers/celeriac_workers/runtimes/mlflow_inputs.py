"""Gives an MLflow model its input as MLflow's own server would parse it.

That server truncates 30.5 for an integer and takes "false" for true, so such values are refused
before it sees them.
"""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas
from mlflow.exceptions import MlflowException
from mlflow.types.schema import Array, DataType
from mlflow.utils import proto_json_utils

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.merging import Layout, Part
from celeriac_workers.runtimes.tables import (
    Columns,
    Nulls,
    TableLayout,
    joined_rows,
    require_rows,
    types_by_column,
)
from celeriac_workers.runtimes.tensors import to_array

NUMBERS = (DataType.integer, DataType.long, DataType.float, DataType.double)

_server: Any = proto_json_utils  # Its functions have no types.


class TypedColumns(TableLayout):
    """A data frame with the columns of a signature."""

    def __init__(self, schema: Any, nulls: Nulls | None = None) -> None:
        """`nulls` is for an estimator, whose imputers would miss the None of a lone null."""
        named = schema.has_input_names()
        names = tuple(schema.input_names()) if named else None
        optional = frozenset(schema.optional_input_names() if named else ())
        super().__init__(Columns(names, len(schema.inputs), optional))
        self._schema = schema
        self._nulls = nulls
        self._types = dict(zip(schema.input_names(), schema.input_types(), strict=True))

    def read(self, input: Any) -> Part:
        table = self.columns.read(input)
        if self.columns.names is None:
            table.names = None  # Unnamed columns go by position, whatever the job calls them.
        columns = self._by_name(table.names, table.rows)
        uncast = (cells for name, cells in columns.items() if self._types[name] not in NUMBERS)
        return Part(table, len(table.rows), (table.names, types_by_column(uncast)), table.warnings)

    def join(self, parts: list[Part]) -> Any:
        columns = self._by_name(parts[0].data.names, joined_rows(parts))
        checked = [
            _checked(cells, self._types[name], f"column {name!r}")
            for name, cells in columns.items()
        ]
        split = {"columns": list(columns), "data": list(map(list, zip(*checked, strict=True)))}
        with _as_invalid_input():
            frame = _server.dataframe_from_parsed_json(split, "split", self._schema)
        for name, cells in columns.items():
            if self._nulls and self._types[name] == DataType.string and None in cells:
                frame[name] = self._nulls.text(cells)
        return frame

    def _by_name(self, names: Any, rows: list[list[Any]]) -> dict[Any, tuple[Any, ...]]:
        return dict(zip(names or self._types, zip(*rows, strict=True), strict=True))


class NoSignature(Layout):
    """Without a signature, objects are the server's `dataframe_records`, and lists its `inputs`."""

    def read(self, input: Any) -> Part:
        rows = require_rows(input)
        with _as_invalid_input():
            if all(isinstance(row, dict) for row in rows):
                frame = _server.dataframe_from_parsed_json(rows, "records")
                return Part(frame, len(rows), tuple(frame.dtypes.items()))
            array = np.array(rows, dtype=object)
            # NumPy's own type for bytes would drop the zeros at their ends.
            if bytes not in map(type, array.flat):
                array = _server.parse_tf_serving_input({"inputs": rows})
        return Part(array, len(rows), (array.dtype.str, array.shape[1:]))

    def join(self, parts: list[Part]) -> Any:
        data = [part.data for part in parts]
        if isinstance(data[0], np.ndarray):
            return np.concatenate(data)
        return pandas.concat(data, ignore_index=True).copy()


def _checked(cells: Sequence[Any], type: Any, what: str) -> Sequence[Any]:
    if type in NUMBERS:
        array = to_array(list(cells), type.to_numpy(), what)
        if array.ndim != 1:
            raise InvalidInput(f"Expected numbers in {what}, not lists.")
        return list(array)
    if type == DataType.datetime:
        # The server guesses the format from the first row, which may be another job's.
        try:
            return list(pandas.to_datetime(list(cells), format="ISO8601"))
        except (ValueError, TypeError):
            raise InvalidInput(f"Expected ISO 8601 dates in {what}, not {cells!r:.60}.") from None
    if type == DataType.binary:
        return [base64.b64encode(it).decode() if isinstance(it, bytes) else it for it in cells]
    if isinstance(type, Array):
        return [
            _checked_array(it, type.dtype, what) if isinstance(it, list) else it for it in cells
        ]
    if type == DataType.boolean:
        _require(cells, bool, "true or false", what)
    if type == DataType.string:
        _require(cells, str, "strings", what)
    return cells


def _checked_array(items: list[Any], type: Any, what: str) -> Any:
    """JSON has one kind of number, and in an array MLflow refuses 1 where it expects 1.0."""
    checked = items if type == DataType.binary else _checked(items, type, what)
    # MLflow would turn a list of these back into the 64-bit numbers that it then refuses.
    return np.array(checked) if type in (DataType.integer, DataType.float) else list(checked)


def _require(cells: Sequence[Any], kind: type, expected: str, what: str) -> None:
    for cell in cells:
        # NaN stands for an optional column that a row leaves out.
        if not isinstance(cell, kind | None) and cell is not np.nan:
            raise InvalidInput(f"Expected {expected} in {what}, not {cell!r:.60}.")


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise InvalidInput(error.message) from error
