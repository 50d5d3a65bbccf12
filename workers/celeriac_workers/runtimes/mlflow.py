"""MLflow models of any flavor, through pyfunc and by their signature."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes import sklearn
from celeriac_workers.runtimes.base import Params, Setup
from celeriac_workers.runtimes.merging import Layout, MergingPredictor, Part
from celeriac_workers.runtimes.tables import (
    Columns,
    Inferred,
    Numbers,
    TableLayout,
    Verbatim,
    joined_rows,
    plain,
    types_by_column,
)
from celeriac_workers.runtimes.tensors import (
    ANY_SIZE,
    NamedTensors,
    OneTensor,
    Tensor,
    describe,
    to_array,
)

# MLflow reads this as it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.types.schema import Array, DataType

NUMBERS = (DataType.integer, DataType.long, DataType.float, DataType.double)
SKLEARN = "mlflow.sklearn"


class TypedColumns(TableLayout):
    """A data frame with the columns of a signature, its numbers cast to their declared types."""

    def __init__(self, schema: Any) -> None:
        named = schema.has_input_names()
        names = tuple(schema.input_names()) if named else None
        optional = frozenset(schema.optional_input_names() if named else ())
        super().__init__(Columns(names, len(schema.inputs), optional))
        self._types = dict(zip(schema.input_names(), schema.input_types(), strict=True))

    def read(self, input: Any) -> Part:
        table = self.columns.read(input)
        if self.columns.names is None:
            table.names = None  # Unnamed columns go by position, whatever the job calls them.
        columns = self._by_name(table.names, table.rows)
        uncast = (cells for name, cells in columns.items() if self._types[name] not in NUMBERS)
        return Part(table, len(table.rows), (table.names, types_by_column(uncast)))

    def join(self, parts: list[Part]) -> Any:
        columns = self._by_name(parts[0].data.names, joined_rows(parts))
        return pandas.DataFrame(
            {
                name: _cast(list(cells), self._types[name], f"column {name!r}")
                for name, cells in columns.items()
            }
        )

    def _by_name(self, names: Any, rows: list[list[Any]]) -> dict[Any, tuple[Any, ...]]:
        return dict(zip(names or self._types, zip(*rows, strict=True), strict=True))


def _cast(cells: Any, type: Any, what: str) -> Any:
    """JSON has one kind of number, and MLflow refuses 1 where it expects 1.0."""
    if type in NUMBERS:
        array = to_array(cells, type.to_numpy(), what)
        if array.ndim != 1:
            raise InvalidInput(f"Expected numbers in {what}, not lists.")
        return array
    if type == DataType.datetime:
        try:
            return pandas.to_datetime(cells, format="ISO8601")
        except (ValueError, TypeError):
            raise InvalidInput(f"Expected ISO 8601 dates in {what}, not {cells!r:.60}.") from None
    if isinstance(type, Array):
        return [
            list(_cast(cell, type.dtype, what)) if isinstance(cell, list) else cell
            for cell in cells
        ]
    return cells


class Pyfunc(MergingPredictor):
    can_break_process = False

    def __init__(self, model: Any, layout: Layout) -> None:
        self._model = model
        inputs = _describe(model.metadata.get_input_schema(), "input-0")
        outputs = _describe(model.metadata.get_output_schema(), "output-1")
        super().__init__(layout, inputs, outputs)

    def call(self, data: Any, params: Params) -> Any:
        try:
            return plain(self._model.predict(data, params=params or None))
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            # What comes before the cause is a copy of the whole input and the whole schema.
            raise InvalidInput(error.message.rpartition("'. Error: ")[2]) from error
        except ValueError as error:
            if self._model.loader_module != SKLEARN:
                raise
            raise InvalidInput(str(error).strip()) from error


class BareEstimator(Pyfunc):
    """Skips pyfunc and its data frames, which cost many times what a small estimator does."""

    def __init__(self, model: Any, layout: Layout) -> None:
        super().__init__(model, layout)
        self.signature["inputs"] = self.signature["inputs"] or sklearn.describe_inputs(layout)
        self._estimator = model.get_raw_model()
        self._method = model.metadata.flavors[pyfunc.FLAVOR_NAME].get("predict_fn", "predict")

    def call(self, data: Any, params: Params) -> Any:
        return sklearn.call_estimator(self._estimator, self._method, data)


def load(setup: Setup) -> Pyfunc:
    folder = setup.source.parent if setup.source.name == "MLmodel" else setup.source
    if not (folder / "MLmodel").is_file():
        raise ConfigError(f"{folder} is not an MLflow model's folder: it has no MLmodel file.")
    if any(folder.rglob("*.skops")):
        sklearn.import_skops()
    _claim_module_names(folder / "code")
    try:
        model = pyfunc.load_model(folder.absolute().as_uri())
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The model needs {error.name}: pip install -r {folder / 'requirements.txt'}"
        ) from error
    except Exception as error:
        raise ConfigError(f"Can't load {folder}: {type(error).__name__}: {error}") from error
    if model.loader_module == SKLEARN and (layout := _bare_layout(model)):
        return BareEstimator(model, layout)
    return Pyfunc(model, _layout(model))


def _claim_module_names(code: Path) -> None:
    """Keep a model from being given the same-named modules of another one in this process."""
    names = {path.stem for path in code.glob("*")}
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if any((folder / "MLmodel").is_file() for folder in file.parents):
            del sys.modules[name]


def _layout(model: Any) -> Layout:
    schema = model.metadata.get_input_schema()
    if schema is None:
        return Inferred(Columns())
    if model.metadata.to_dict().get("is_signature_from_type_hint"):
        return Verbatim()  # Such a model takes a list, and checks it against its hints.
    if not schema.is_tensor_spec():
        return TypedColumns(schema)
    tensors = [Tensor(spec.name, spec.type, spec.shape) for spec in schema.inputs]
    return NamedTensors(tensors) if schema.has_input_names() else OneTensor(tensors[0])


def _bare_layout(model: Any) -> Layout | None:
    """A layout that leaves pyfunc nothing to check or convert, if there is one."""
    schema = model.metadata.get_input_schema()
    own = sklearn.layout_for(model.get_raw_model())
    if schema is None:
        return own
    if schema.is_tensor_spec():
        return None if schema.has_input_names() else _layout(model)
    columns = TypedColumns(schema).columns
    if (
        isinstance(own, Numbers)
        and own.columns.names in (None, columns.names)
        and all(spec.type == DataType.double and spec.required for spec in schema.inputs)
    ):
        return Numbers(columns)
    return None


def _describe(schema: Any, unnamed: str) -> list[dict[str, Any]]:
    if schema is None:
        return []
    if schema.is_tensor_spec():
        return [describe(spec.name or unnamed, spec.type, spec.shape) for spec in schema.inputs]
    dtypes = [
        spec.type.to_numpy() if spec.type in (*NUMBERS, DataType.boolean) else np.dtype(object)
        for spec in schema.inputs
    ]
    if not schema.has_input_names():
        return [describe(unnamed, np.result_type(*dtypes), [ANY_SIZE, len(dtypes)])]
    return [
        describe(name, dtype, [ANY_SIZE])
        for name, dtype in zip(schema.input_names(), dtypes, strict=True)
    ]
