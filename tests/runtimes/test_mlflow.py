import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.mlflow import BareEstimator, Pyfunc, load
from celeriac_workers.runtimes.sklearn import import_skops

# isort: split
# After the runtime, which turns MLflow's telemetry off.
import mlflow.pyfunc
import mlflow.sklearn
from mlflow.models import ModelSignature, infer_signature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import Array, Map, Object, Property

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Serve = Callable[..., Pyfunc]

WINES = pd.DataFrame({"pH": [3.1, 3.5, 3.3, 2.9], "alcohol": [9.0, 12.5, 11.0, 10.0]})
QUALITY = np.array([4.0, 7.0, 5.0, 6.0])
PEOPLE = [ColSpec("string", "name"), ColSpec("long", "age"), ColSpec("double", "height")]


@pytest.fixture
def serve(tmp_path: Path) -> Serve:
    """Save a function of (input, params) as a Python model, and load it."""

    def serve(function: Any, inputs: Any = None, params: Any = None, **options: Any) -> Pyfunc:
        class Model(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return function(model_input, params)

        signature = inputs and ModelSignature(Schema(inputs), params=params)
        mlflow.pyfunc.save_model(
            tmp_path, python_model=Model(), signature=signature, pip_requirements=[]
        )
        return load(Setup(tmp_path, options=options))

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
    is_cast = signed and np.asarray(features).dtype == np.float32
    assert isinstance(model, BareEstimator) != is_cast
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
    model = serve(lambda frame, _: frame, columns, independent_rows=True)

    outputs = model.predict([[{"a": 1}], [{"a": 2, "b": 3}], [{"a": 4}]], {})

    assert outputs == [[{"a": 1}], [{"a": 2, "b": 3}], [{"a": 4}]]


def test_dates_and_arrays_are_converted(serve: Serve) -> None:
    columns = [ColSpec("datetime", "day"), ColSpec(Array("double"), "sales")]
    model = serve(
        lambda frame, _: frame.day.dt.year + frame.sales.map(sum), columns, independent_rows=True
    )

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
    model = serve(lambda rows, _: {"total": int(rows.sum())}, independent_rows=True)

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
        ([7, 30, 2], "strings in column 'name', not 7"),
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


def as_seen(data, params):
    """Each row's values with their types, as the model got them."""
    if isinstance(data, pd.DataFrame):
        return [repr((data.dtypes.to_dict(), row)) for row in data.to_dict("records")]
    array = data["x"] if isinstance(data, dict) else data
    return [repr((array.dtype, row)) for row in array]


EVERY_TYPE = [
    ColSpec("binary", "photo"),
    ColSpec("boolean", "member"),
    ColSpec("datetime", "day"),
    ColSpec("float", "height"),
    ColSpec("integer", "age"),
    ColSpec("string", "city"),
    ColSpec(Array("double"), "sales"),
    ColSpec(Map("long"), "counts"),
    ColSpec(Object([Property("zip", "string")]), "address"),
    ColSpec("string", "note", required=False),
]
RECORD = {
    "photo": "iVBORw==",
    "member": True,
    "day": "2020-02-29",
    "height": 2,
    "age": 30,
    "city": "Oslo",
    "sales": [1.5, 2.0],
    "counts": {"a": 1},
    "address": {"zip": "0150"},
}
NULLS = RECORD | {"member": None, "day": None, "height": None, "city": None}
FLOATS = np.dtype("float32")


@pytest.mark.parametrize(
    ("signature", "member", "jobs"),
    [
        (
            EVERY_TYPE,
            "dataframe_records",
            [[RECORD], [NULLS], [RECORD | {"age": 8.0}], [RECORD | {"note": "a"}, NULLS]],
        ),
        ([ColSpec("string"), ColSpec("float")], "dataframe_records", [[["a", 1]], [["b", 0.1]]]),
        ([TensorSpec(FLOATS, (-1, 2))], "inputs", [[[1, 2]], [[0.1, None], [3, 4]]]),
        ([TensorSpec(FLOATS, (-1,), "x")], "inputs", [{"x": [1]}, {"x": [0.1, 2]}]),
        (None, "inputs", [[1, 2], [3], [0.5], ["a"], ["bc"], [["a", 1]], [[1, None]], [[True]]]),
        (
            None,
            "dataframe_records",
            [[{"a": 1}], [{"a": 2}], [{"a": None}], [{"a": 1}, {"b": "c"}]],
        ),
    ],
    ids=["columns", "unnamed columns", "tensor", "named tensor", "lists", "objects"],
)
def test_jobs_that_share_a_call_arrive_as_each_would_from_mlflows_server(
    serve, tmp_path, signature, member, jobs
):
    outputs = serve(as_seen, signature, independent_rows=True).predict(jobs, {})

    model = mlflow.pyfunc.load_model(tmp_path)
    schema = model.metadata.get_input_schema()
    answers = [
        scoring_server.invocations(json.dumps({member: job}), "application/json", model, schema)
        for job in jobs
    ]
    assert outputs == [json.loads(answer.response)["predictions"] for answer in answers]


def test_bytes_are_taken_for_a_binary_column_and_narrow_numbers_in_arrays(serve):
    columns = [ColSpec("binary", "photo"), ColSpec(Array("float"), "sales")]
    model = serve(lambda frame, _: [(frame.photo[0], sum(frame.sales[0]))], columns)

    assert model.predict([[[b"\x89PNG", [1, 2]]]], {}) == [[(b"\x89PNG", 3)]]


def test_a_word_is_not_taken_for_true(serve):
    with pytest.raises(InvalidInput, match="true or false in column 'member'"):
        serve(as_seen, [ColSpec("boolean", "member")]).predict([["false"]], {})


@pytest.mark.parametrize("signed", [True, False])
def test_an_estimators_imputer_fills_a_lone_null(tmp_path, signed):
    shops = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome", None], "size": [1.0, 2, 3, 5]})
    city = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((city, ["city"]), remainder="passthrough")
    estimator = make_pipeline(columns, LinearRegression()).fit(shops, [1, 2, 7, 20])
    signature = infer_signature(shops) if signed else None
    mlflow.sklearn.save_model(
        estimator, tmp_path, signature=signature, serialization_format="pickle", pip_requirements=[]
    )

    (output,) = load(Setup(tmp_path)).predict([[{"city": None, "size": 5}]], {})

    assert_allclose(output, estimator.predict(shops)[3:])


def test_a_python_model_never_sees_another_jobs_rows_unless_it_is_declared_safe(serve):
    model = serve(lambda frame, _: frame.fillna(frame.mean()).a, [ColSpec("double", "a")])
    for _ in range(10):
        model.predict([[1], [2]], {})

    assert_allclose(model.predict([[1, None], [100]], {})[0], [1, 1])


def test_a_param_that_mlflow_drops_gives_a_warning(serve, tmp_path):
    schema = ParamSchema([ParamSpec("scale", "double", 1.0)])
    model = serve(lambda frame, params: frame.height * params["scale"], PEOPLE, schema)
    save_wine(tmp_path / "wine", WINES)
    estimator = load(Setup(tmp_path / "wine"))

    (scaled,) = model.predict([[["Ann", 30, 2]]], {"scale": 3.0, "trace": "a1"})
    (labels,) = estimator.predict([[[3, 9]]], {"method": "predict_proba"})

    assert scaled.warnings == labels.warnings == ("params_ignored",)
    assert list(scaled.output) == [6]
    assert list(labels.output) == list(estimator.predict([[[3, 9]]], {})[0])


def test_without_a_signature_bytes_arrive_whole(serve):
    model = serve(lambda photos, _: [len(photo) for photo in photos])

    assert model.predict([[b"\x89PNG\0\0"]], {}) == [[6]]
