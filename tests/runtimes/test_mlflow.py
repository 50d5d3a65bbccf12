import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.mlflow import Pyfunc, load
from celeriac_workers.runtimes.sklearn import import_skops

# isort: split
# After the runtime, which turns MLflow's telemetry off.
import mlflow.pyfunc
import mlflow.sklearn
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import Array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Serve = Callable[..., Pyfunc]

WINES = pd.DataFrame({"pH": [3.1, 3.5, 3.3, 2.9], "alcohol": [9.0, 12.5, 11.0, 10.0]})
QUALITY = np.array([4.0, 7.0, 5.0, 6.0])
PEOPLE = [ColSpec("string", "name"), ColSpec("long", "age"), ColSpec("double", "height")]


@pytest.fixture
def serve(tmp_path: Path) -> Serve:
    """Save a function of (input, params) as a Python model, and load it."""

    def serve(function: Any, inputs: Any = None, params: Any = None) -> Pyfunc:
        class Model(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return function(model_input, params)

        signature = inputs and ModelSignature(Schema(inputs), params=params)
        mlflow.pyfunc.save_model(
            tmp_path, python_model=Model(), signature=signature, pip_requirements=[]
        )
        return load(Setup(tmp_path))

    return serve


def save_wine(folder: Path, features: Any, signed: bool = True, format: str = "pickle") -> None:
    mlflow.sklearn.save_model(
        LinearRegression().fit(features, QUALITY),
        folder,
        signature=infer_signature(features, QUALITY) if signed else None,
        serialization_format=format,
        pip_requirements=[],
    )


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("features", [WINES, WINES.astype("float32"), WINES.to_numpy()])
def test_an_estimator_answers_as_pyfunc_does(tmp_path: Path, features: Any, signed: bool) -> None:
    save_wine(tmp_path, features, signed)
    rows = [[3.1, 9], [3.5, 12.5], [3.3, 11], [2.9, 10]]
    if isinstance(features, pd.DataFrame):
        rows[1] = {"alcohol": 12.5, "pH": 3.5}
    model = load(Setup(tmp_path))

    outputs = model.predict([rows[:1], rows[1:]], {})

    expected = mlflow.pyfunc.load_model(tmp_path).predict(features)
    assert [len(output) for output in outputs] == [1, 3]
    assert_allclose(np.concatenate(outputs), expected, rtol=1e-6)
    with pytest.raises(InvalidInput, match="NaN"):
        model.predict([[[3.1, None]]], {})


def test_the_signature_is_the_models(tmp_path: Path) -> None:
    save_wine(tmp_path, WINES)

    assert load(Setup(tmp_path / "MLmodel")).signature == {
        "inputs": [{"name": name, "datatype": "FP64", "shape": [-1]} for name in WINES],
        "outputs": [{"name": "output-1", "datatype": "FP64", "shape": [-1]}],
        "layout": "columns",
    }


def test_columns_arrive_in_the_signatures_order_and_types(serve: Serve) -> None:
    model = serve(lambda frame, _: frame.astype(str).agg(" ".join, axis=1), PEOPLE)

    outputs = model.predict([[["Ann", 30, 2]], [{"height": 1.5, "age": 8.0, "name": "Bo"}]], {})

    assert [output.tolist() for output in outputs] == [["Ann 30 2.0"], ["Bo 8 1.5"]]


def test_an_optional_column_is_not_lent_to_a_neighbour(serve: Serve) -> None:
    columns = [ColSpec("double", "a"), ColSpec("double", "b", required=False)]
    model = serve(lambda frame, _: frame, columns)

    outputs = model.predict([[{"a": 1}], [{"a": 2, "b": 3}], [{"a": 4}]], {})

    assert outputs == [[{"a": 1}], [{"a": 2, "b": 3}], [{"a": 4}]]


def test_dates_and_arrays_are_converted(serve: Serve) -> None:
    columns = [ColSpec("datetime", "day"), ColSpec(Array("double"), "sales")]
    model = serve(lambda frame, _: frame.day.dt.year + frame.sales.map(sum), columns)

    outputs = model.predict([[["2020-02-29", [1, 2]]], [["2021-01-01T08:00:00", [0.5]]]], {})

    assert_allclose(outputs, [[2023], [2021.5]])
    with pytest.raises(InvalidInput, match="ISO 8601 dates in column 'day'"):
        model.predict([[["01/02/2024", []]]], {})


def test_dates_come_back_as_iso_strings(serve: Serve) -> None:
    model = serve(lambda frame, _: frame + pd.Timedelta(days=1), [ColSpec("datetime", "day")])

    outputs = model.predict([["2020-02-28"], [None]], {})

    assert outputs == [[{"day": "2020-02-29T00:00:00"}], [{"day": None}]]


def test_one_unnamed_column_takes_bare_values(serve: Serve) -> None:
    model = serve(lambda frame, _: frame[0].str.upper().tolist(), [ColSpec("string")])

    assert model.predict([["a", "b"], [["c"]]], {}) == [["A", "B"], ["C"]]


def test_named_tensors_come_and_go_as_objects(serve: Serve) -> None:
    tensors = [
        TensorSpec(np.dtype("float32"), (-1, 2), "x"),
        TensorSpec(np.dtype("int32"), (-1,), "by"),
    ]
    model = serve(lambda arrays, _: {"y": arrays["x"].sum(axis=1) * arrays["by"]}, tensors)
    jobs = [{"x": [[1, 2]], "by": [2]}, {"by": [1, 3], "x": [[3, 4], [5, 6]]}]

    assert [output["y"].tolist() for output in model.predict(jobs, {})] == [[6], [7, 33]]
    assert [model.rows(job) for job in jobs] == [1, 2]
    assert model.signature["layout"] == "tensors"


def test_without_a_signature_lists_make_an_array_and_objects_a_frame(serve: Serve) -> None:
    model = serve(lambda data, _: [type(data).__name__] * len(data))

    assert model.predict([[[1]], [{"a": 1}], ["a"]], {}) == [["ndarray"], ["DataFrame"], ["list"]]


def test_without_a_signature_deeper_lists_make_a_numeric_tensor(serve: Serve) -> None:
    model = serve(lambda images, _: [f"{images.dtype}{images.shape[1:]}"] * len(images))

    outputs = model.predict([[[[1, 2]]], [[[0.5, 1, 2]]]], {})

    assert outputs == [["int64(1, 2)"], ["float64(1, 3)"]]


def test_a_model_with_type_hints_gets_the_list_itself(tmp_path: Path) -> None:
    class Lengths(mlflow.pyfunc.PythonModel):
        def predict(self, model_input: list[list[str]], params=None) -> list[int]:
            return [len(words) for words in model_input]

    mlflow.pyfunc.save_model(tmp_path, python_model=Lengths(), pip_requirements=[])
    model = load(Setup(tmp_path))

    assert model.predict([[["a"], ["b", "c"]], [[]]], {}) == [[1, 2], [0]]
    with pytest.raises(InvalidInput, match="str"):
        model.predict([[[1]]], {})


def test_one_answer_for_all_rows_is_given_to_each_job_for_its_own(serve: Serve) -> None:
    model = serve(lambda rows, _: {"total": int(rows.sum())})

    assert model.predict([[[1], [2]], [[10]]], {}) == [{"total": 3}, {"total": 10}]


def test_params_reach_predict_with_their_defaults(serve: Serve) -> None:
    schema = ParamSchema([ParamSpec("scale", "double", 1.0)])
    model = serve(lambda frame, params: frame.height * params["scale"], PEOPLE, schema)
    job = [["Ann", 30, 2]]

    assert_allclose(model.predict([job], {}), [[2]])
    assert_allclose(model.predict([job], {"scale": 100}), [[200]])
    with pytest.raises(InvalidInput, match="scale"):
        model.predict([job], {"scale": "big"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"name": "Ann", "age": 30}, r"Row 1 lacks the columns \['height'\]"),
        (["Ann", 30.5, 2], "whole numbers in column 'age', not 30.5"),
        (["Ann", 30, "tall"], "numbers in column 'height', not 'tall'"),
        ([7, 30, 2], "^Incompatible input types for column name"),
    ],
)
def test_bad_rows_are_explained(serve: Serve, row: Any, message: str) -> None:
    with pytest.raises(InvalidInput, match=message):
        serve(lambda frame, _: frame, PEOPLE).predict([[["Bo", 8, 1.5]], [row]], {})


def test_a_bug_in_the_model_is_not_blamed_on_the_input(serve: Serve) -> None:
    with pytest.raises(ValueError, match="invalid literal"):
        serve(lambda rows, _: int("bug")).predict([[[1]]], {})


def test_models_in_one_process_keep_their_own_code(tmp_path: Path) -> None:
    for version in ("one", "two"):
        code = tmp_path / "shared_loader.py"
        code.write_text(
            "class _load_pyfunc:\n"
            "    def __init__(self, path): pass\n"
            f"    def predict(self, rows): return [{version!r}]\n"
        )
        mlflow.pyfunc.save_model(
            tmp_path / version, loader_module=code.stem, code_paths=[code], pip_requirements=[]
        )

    models = [load(Setup(tmp_path / version)) for version in ("one", "two")]

    assert [model.predict([[[1]]], {}) for model in models] == [[["one"]], [["two"]]]


def test_a_missing_dependency_gives_the_install_line(tmp_path: Path) -> None:
    mlflow.pyfunc.save_model(tmp_path, loader_module="absent_library", pip_requirements=[])

    with pytest.raises(ConfigError, match=r"needs absent_library: pip install -r .*requirements"):
        load(Setup(tmp_path))


def test_another_kind_of_folder_is_told_apart(tmp_path: Path) -> None:
    with pytest.raises(ConfigError, match="no MLmodel file"):
        load(Setup(tmp_path))


def test_serving_loads_no_torch(tmp_path: Path) -> None:
    import_skops()
    save_wine(tmp_path, WINES, format="skops")
    script = """
import pathlib, sys
from celeriac_workers.runtimes import base, mlflow
mlflow.load(base.Setup(pathlib.Path(sys.argv[1]))).predict([[[3, 9]]], {})
print("torch" in sys.modules)
"""

    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)

    assert printed == "False\n"
