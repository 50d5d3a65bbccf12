"""MLflow models of any flavor, through pyfunc and by their signature."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes import estimators, sklearn
from celeriac_workers.runtimes.base import Params, Setup
from celeriac_workers.runtimes.merging import Layout, MergingPredictor, may_merge
from celeriac_workers.runtimes.model_code import ModelCode
from celeriac_workers.runtimes.tables import Numbers, Verbatim, plain
from celeriac_workers.runtimes.tensors import ANY_SIZE, NamedTensors, OneTensor, Tensor, describe

# MLflow reads this as it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.types.schema import DataType

from celeriac_workers.runtimes.mlflow_inputs import NUMBERS, NoSignature, TypedColumns

SKLEARN = "mlflow.sklearn"
BOOSTERS = ("mlflow.xgboost", "mlflow.lightgbm", "mlflow.catboost")


class Pyfunc(MergingPredictor):
    can_break_process = False

    def __init__(self, model: Any, layout: Layout, code: ModelCode, merges: bool) -> None:
        self._model = model
        self._code = code
        self._is_estimator = model.loader_module == SKLEARN
        self._method = model.metadata.flavors[pyfunc.FLAVOR_NAME].get("predict_fn", "predict")
        # MLflow drops the params that a signature lacks, and gives an estimator none at all.
        schema = None if self._is_estimator else model.metadata.get_params_schema()
        self.param_names = [param.name for param in schema.params] if schema else []
        inputs = _describe(model.metadata.get_input_schema(), "input-0")
        if self._is_estimator and not inputs:
            inputs = sklearn.describe_inputs(layout)
        outputs = _describe(model.metadata.get_output_schema(), "output-1")
        super().__init__(layout, inputs, outputs, merges)

    def call(self, data: Any, params: Params) -> Any:
        self._code.activate()
        return self._run(data, params)

    def _run(self, data: Any, params: Params) -> Any:
        try:
            output = self._model.predict(data, params=params or None)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            # What comes before the cause is a copy of the whole input and the whole schema.
            raise InvalidInput(error.message.rpartition("'. Error: ")[2]) from error
        except (ValueError, TypeError, KeyError) as error:
            if not self._is_estimator:
                raise
            raise InvalidInput(str(error).strip()) from error
        return sklearn.by_row(self._method, output) if self._is_estimator else plain(output)


class BareEstimator(Pyfunc):
    """Skips pyfunc and its data frames, which cost many times what a small estimator does."""

    def _run(self, data: Any, params: Params) -> Any:
        return sklearn.call_estimator(self._model.get_raw_model(), self._method, data)


def load(setup: Setup) -> Pyfunc:
    folder = setup.source.parent if setup.source.name == "MLmodel" else setup.source
    if not (folder / "MLmodel").is_file():
        raise ConfigError(f"{folder} is not an MLflow model's folder: it has no MLmodel file.")
    code = ModelCode(folder / "code", folder, setup.folder)
    code.activate()
    model = _read(folder)
    merges = may_merge(setup, lambda: _find_row_mixer(model))
    whole = Pyfunc(model, _layout(model), code, merges)
    if model.loader_module == SKLEARN and (layout := _bare_layout(model)):
        bare = BareEstimator(model, layout, code, merges)
        if _answer_alike(bare, whole, getattr(model.get_raw_model(), "n_features_in_", 1)):
            return bare
    return whole


def _read(folder: Path) -> Any:
    if any(folder.rglob("*.skops")):
        sklearn.import_skops()
    try:
        return pyfunc.load_model(folder.absolute().as_uri())
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The model needs {error.name}: pip install -r {folder / 'requirements.txt'}, or put "
            "its code in the model's folder."
        ) from error
    except Exception as error:
        raise ConfigError(f"Can't load {folder}: {type(error).__name__}: {error}") from error


def _find_row_mixer(model: Any) -> str | None:
    if model.loader_module == SKLEARN:
        return estimators.find_row_mixer(model.get_raw_model())
    return None if model.loader_module in BOOSTERS else f"the code of {model.loader_module}"


def _layout(model: Any) -> Layout:
    schema = model.metadata.get_input_schema()
    estimator = model.get_raw_model() if model.loader_module == SKLEARN else None
    if schema is None:
        # An estimator knows its columns, where the server would guess.
        return NoSignature() if estimator is None else sklearn.layout_for(estimator)
    if model.metadata.to_dict().get("is_signature_from_type_hint"):
        return Verbatim()  # Such a model takes a list, and checks it against its hints.
    if not schema.is_tensor_spec():
        return TypedColumns(schema, None if estimator is None else estimators.nulls_for(estimator))
    tensors = [Tensor(spec.name, spec.type, spec.shape) for spec in schema.inputs]
    return NamedTensors(tensors) if schema.has_input_names() else OneTensor(tensors[0])


def _bare_layout(model: Any) -> Layout | None:
    """A layout that leaves pyfunc nothing to check or convert, if there is one."""
    schema = model.metadata.get_input_schema()
    own = sklearn.layout_for(model.get_raw_model())
    if schema is None:
        return own if isinstance(own, Numbers) else None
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


def _answer_alike(bare: Pyfunc, whole: Pyfunc, column_count: int) -> bool:
    rows = np.random.default_rng(0).integers(1, 10, (4, column_count)).tolist()
    try:
        (fast,), (slow,) = (model.predict([rows], {}) for model in (bare, whole))
        is_float = np.asarray(slow).dtype.kind == "f"
        return bool(np.allclose(fast, slow, rtol=1e-6) if is_float else np.array_equal(fast, slow))
    except Exception:  # The estimator takes no such rows, so there is nothing to go by.
        return False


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
