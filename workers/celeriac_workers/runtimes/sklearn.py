"""scikit-learn estimators and pipelines, saved with joblib, pickle or skops."""

import sys
import warnings
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Params, Setup
from celeriac_workers.runtimes.estimators import find_row_mixer, nulls_for
from celeriac_workers.runtimes.merging import Layout, MergingPredictor, Part, may_merge
from celeriac_workers.runtimes.model_code import ModelCode
from celeriac_workers.runtimes.model_files import find_model_file
from celeriac_workers.runtimes.tables import (
    Columns,
    Inferred,
    Numbers,
    TableLayout,
    Verbatim,
    plain,
)
from celeriac_workers.runtimes.tensors import ANY_SIZE, describe

FILES = [
    f"{stem}.{suffix}" for stem in ("model", "*") for suffix in ("joblib", "pickle", "pkl", "skops")
]
METHODS = ("predict", "predict_proba", "transform")

# Estimators from these modules begin by making an array of floats. Handing them a data frame
# would cost several times what the prediction does.
NUMERIC_MODULES = (
    "sklearn.cluster.",
    "sklearn.decomposition.",
    "sklearn.discriminant_analysis",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "sklearn.linear_model.",
    "sklearn.neighbors.",
    "sklearn.neural_network.",
    "sklearn.preprocessing._data",
    "sklearn.svm.",
    "sklearn.tree.",
)


class Estimator(MergingPredictor):
    can_break_process = False
    param_names = ("method",)

    def __init__(self, estimator: Any, code: ModelCode, merges: bool) -> None:
        self._estimator = estimator
        self._code = code
        self._methods = [method for method in METHODS if hasattr(estimator, method)]
        layout = layout_for(estimator)
        outputs = [_describe_output(estimator, method) for method in self._methods]
        super().__init__(layout, describe_inputs(layout), outputs, merges)

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        # A misspelt `method` would give labels for probabilities.
        if unknown := sorted(params.keys() - self.param_names):
            raise InvalidInput(f"Unknown params {unknown!s:.200}; the only one is 'method'.")
        return super().predict(inputs, params)

    def call(self, data: Any, params: Params) -> Any:
        method = params.get("method", self._methods[0])
        if method not in self._methods:
            raise InvalidInput(f"This model's methods are {self._methods}, not {method!r}.")
        self._code.activate()
        return call_estimator(self._estimator, method, data)


def load(setup: Setup) -> Estimator:
    file = find_model_file(setup.source, FILES)
    code = ModelCode(file.parent, setup.folder)
    code.activate()
    try:
        estimator = _read(file)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}{_remedy(error)}"
        raise ConfigError(f"Can't load {file}: {cause}") from error
    if not any(hasattr(estimator, method) for method in METHODS):
        raise ConfigError(f"{file} holds a {type(estimator).__name__}, which is not an estimator.")
    return Estimator(estimator, code, may_merge(setup, lambda: find_row_mixer(estimator)))


def _remedy(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return ". Install it, or put its code in the model's folder."
    if isinstance(error, AttributeError) and "__main__" in str(error):
        return (
            ". The script that saved the model defined that itself. Move it to a module in the "
            "model's folder, import it from there, and save the model again."
        )
    return ""


def _read(file: Path) -> Any:
    if file.suffix != ".skops":
        return joblib.load(file)  # Reads plain pickles too.
    skops = import_skops()
    # A model repository is trusted: its pickles and Python files run code too.
    return skops.load(file, trusted=skops.get_untrusted_types(file=file))


def import_skops() -> Any:
    """Import skops without torch, which its walk through all of scikit-learn would load."""
    adapter = "sklearn.externals.array_api_compat.torch"
    sys.modules.setdefault(adapter, None)  # type: ignore[arg-type]
    try:
        import skops.io
    finally:
        if sys.modules[adapter] is None:
            del sys.modules[adapter]
    return skops.io


def call_estimator(estimator: Any, method: str, data: Any) -> Any:
    try:
        output = getattr(estimator, method)(data)
    except NotFittedError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidInput(str(error).strip()) from error
    return by_row(method, output)


def by_row(method: str, output: Any) -> Any:
    if method == "predict_proba" and isinstance(output, list):
        # A classifier of several targets gives one array per target.
        return [list(row) for row in zip(*output, strict=True)]
    return plain(output)


def layout_for(estimator: Any) -> Layout:
    steps = _steps(estimator)
    if type(steps[0]).__module__.startswith("sklearn.feature_extraction."):
        return _Texts() if hasattr(steps[0], "analyzer") else Verbatim()
    fitted = getattr(estimator, "feature_names_in_", None)
    names = None if fitted is None else tuple(map(str, fitted))
    count = getattr(estimator, "n_features_in_", None)
    if all(type(step).__module__.startswith(NUMERIC_MODULES) for step in steps):
        # The columns are put in order by name before the estimator sees them.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return Numbers(Columns(names, count))
    # Only the estimator knows which of its columns it drops.
    return Inferred(Columns(names, count, optional=frozenset(names or ())), nulls_for(estimator))


class _Texts(Verbatim):
    def join(self, parts: list[Part]) -> Any:
        # Open Inference clients send texts as a column: [["one"], ["two"]].
        rows = super().join(parts)
        texts = [row[0] if isinstance(row, list) and len(row) == 1 else row for row in rows]
        if not all(isinstance(text, str | bytes) for text in texts):
            raise InvalidInput("Expected a list of strings.")
        return texts


def _steps(estimator: Any) -> list[Any]:
    if isinstance(estimator, Pipeline):
        return [leaf for _, step in estimator.steps for leaf in _steps(step)]
    if hasattr(estimator, "best_estimator_"):
        return _steps(estimator.best_estimator_)
    return [estimator]


def describe_inputs(layout: Layout) -> list[dict[str, Any]]:
    """An estimator records no types, so columns that may hold strings are called FP64 too."""
    if isinstance(layout, TableLayout):
        return layout.columns.describe(np.float64)
    return [describe("input-0", object, [ANY_SIZE])]


def _describe_output(estimator: Any, method: str) -> dict[str, Any]:
    classes = getattr(estimator, "classes_", None)
    if method == "predict":
        dtype = classes.dtype if isinstance(classes, np.ndarray) else np.float64
        return describe(method, dtype, [ANY_SIZE])
    if method == "predict_proba" and isinstance(classes, np.ndarray):
        return describe(method, np.float64, [ANY_SIZE, len(classes)])
    return describe(method, np.float64, [ANY_SIZE, ANY_SIZE])
