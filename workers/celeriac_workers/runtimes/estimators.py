"""What a fitted scikit-learn estimator shows of itself: its parts, and what they were fitted on."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder

from celeriac_workers.runtimes.tables import Nulls

ROW_WISE_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
# Their iterations, or their shortcuts, go by all the rows of a call.
ROW_MIXERS = ("NMF", "MiniBatchNMF", "IterativeImputer", "PatchExtractor")
RANDOM_STRATEGIES = ("stratified", "uniform")


def parts_of(estimator: Any) -> Iterator[Any]:
    """The estimator and all those inside it."""
    waiting, seen = [estimator], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, str | int | float | type):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting.extend(value.values())
        elif isinstance(value, list | tuple):
            waiting.extend(value)
        elif isinstance(value, np.ndarray):
            waiting.extend(value.flat if value.dtype == object else ())
        elif value is estimator or hasattr(type(value), "fit") or hasattr(type(value), "predict"):
            yield value
            waiting.extend(getattr(value, "__dict__", {}).values())


def find_row_mixer(estimator: Any) -> str | None:
    """The first part through which one row might change another, if there is one."""
    return next((type(it).__name__ for it in parts_of(estimator) if not _is_row_wise(it)), None)


def _is_row_wise(part: Any) -> bool:
    kind = type(part)
    if kind.__module__.partition(".")[0] not in ROW_WISE_LIBRARIES or kind.__name__ in ROW_MIXERS:
        return False
    if isinstance(part, FunctionTransformer):
        return all(it is None or isinstance(it, np.ufunc) for it in (part.func, part.inverse_func))
    # These functions get all the rows at once, where a tokenizer or a metric gets one.
    if any(isinstance(getattr(part, name, None), FunctionType) for name in ("kernel", "weights")):
        return False
    return kind.__name__ != "DummyClassifier" or part.strategy not in RANDOM_STRATEGIES


def nulls_for(estimator: Any) -> Nulls:
    """Encoders and imputers remember which columns held strings, and what stood for a gap."""
    text_columns, takes_none = set(), False
    for part in parts_of(estimator):
        if not isinstance(part, SimpleImputer | OneHotEncoder | OrdinalEncoder | TargetEncoder):
            continue
        fitted = vars(part)
        columns = fitted.get("categories_") or [[it] for it in fitted.get("statistics_", ())]
        names = fitted.get("feature_names_in_", range(len(columns)))
        for name, values in zip(names, columns, strict=False):
            if any(isinstance(value, str) for value in values):
                text_columns.add(str(name))
        takes_none |= fitted.get("missing_values", np.nan) is None
        takes_none |= any(value is None for values in columns for value in values)
    return Nulls(frozenset(text_columns), takes_none)
