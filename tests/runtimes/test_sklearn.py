import pickle
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.merging import TRIAL_CALLS
from celeriac_workers.runtimes.sklearn import Estimator, import_skops, load

X, Y = load_iris(return_X_y=True)
FRAME = pd.DataFrame(X, columns=list("abcd"))
CLASSIFIER = LogisticRegression(max_iter=500).fit(X, Y)
HOUSES = pd.DataFrame(
    {"id": [1, 2, 3, 4], "city": ["Oslo", "Rome", "Oslo", "Bern"], "area": [50, 70, np.nan, 90]}
)
PRICER = make_pipeline(
    make_column_transformer((OneHotEncoder(), ["city"]), (SimpleImputer(), ["area"])),
    LinearRegression(),
).fit(HOUSES, [5, 6, 7, 9])


@pytest.mark.parametrize("name", ["model.joblib", "model.pickle", "model.pkl", "iris.skops"])
def test_each_format_loads_from_its_file_or_its_folder(tmp_path: Path, name: str) -> None:
    file = tmp_path / name
    tree = DecisionTreeClassifier().fit(X, Y)
    dump = {".joblib": joblib.dump, ".skops": import_skops().dump}.get(file.suffix)
    dump(tree, file) if dump else file.write_bytes(pickle.dumps(tree))

    for source in (file, tmp_path):
        assert_array_equal(load(Setup(source)).predict([X.tolist()], {})[0], Y)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no model file"),
        ({"a.pkl": b"", "b.pkl": b""}, r"several models \(a.pkl, b.pkl\)"),
        ({"model.pkl": b"version https://git-lfs"}, "Can't load .*model.pkl"),
        ({"model.pkl": pickle.dumps({})}, "holds a dict"),
    ],
)
def test_a_folder_without_one_estimator_says_what_it_has(
    tmp_path: Path, files: dict[str, bytes], message: str
) -> None:
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    with pytest.raises(ConfigError, match=message):
        load(Setup(tmp_path))


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_each_job_gets_its_own_rows(method: str) -> None:
    jobs = [X[:1], X[48:53], X[140:142]]

    outputs = Estimator(CLASSIFIER).predict([job.tolist() for job in jobs], {"method": method})

    for job, output in zip(jobs, outputs, strict=True):
        assert_allclose(output, getattr(CLASSIFIER, method)(job))


@pytest.mark.filterwarnings("error")
def test_lists_and_objects_in_any_key_order_share_a_batch() -> None:
    regressor = LinearRegression().fit(FRAME, Y)
    as_list, as_object = [5, 3, 1, 0.5], {"d": 0.5, "c": 1, "note": "", "b": 3, "a": 5}
    [expected] = regressor.predict(pd.DataFrame([as_list], columns=FRAME.columns))

    outputs = Estimator(regressor).predict([[as_list], [as_object], [as_object, as_list]], {})

    assert_allclose(np.concatenate(outputs), [expected] * 4)


def test_a_pipeline_gets_named_columns_nulls_and_no_demand_for_those_it_drops() -> None:
    jobs = [[[7, "Rome", 60]], [{"area": None, "city": "Bern"}], [{"city": "Oslo", "area": 1.5}]]
    rows = pd.DataFrame({"city": ["Rome", "Bern", "Oslo"], "area": [60, np.nan, 1.5]})

    assert_allclose(np.concatenate(Estimator(PRICER).predict(jobs, {})), PRICER.predict(rows))


@pytest.mark.parametrize("training", [[[1]], pd.DataFrame({"zip": [1]})], ids=["array", "frame"])
def test_a_neighbour_does_not_turn_integers_into_floats(training: Any) -> None:
    to_text = FunctionTransformer(lambda rows: np.asarray(rows).astype(str)).fit(training)

    outputs = Estimator(to_text).predict([[[1]], [[2.5]], [[3]]], {})

    assert [output.tolist() for output in outputs] == [[["1"]], [["2.5"]], [["3"]]]


def test_a_batch_is_one_call_once_the_model_has_passed_its_trial() -> None:
    sizes = []
    model = Estimator(FunctionTransformer(lambda rows: sizes.append(len(rows)) or rows))
    for _ in range(TRIAL_CALLS + 1):
        sizes.clear()
        model.predict([[[1]], [[2], [3]], [[4]]], {})

    assert sizes == [4]


def test_a_model_whose_rows_affect_each_other_answers_each_job_alone() -> None:
    model = Estimator(FunctionTransformer(lambda rows: rows - rows.mean()))

    for _ in range(TRIAL_CALLS + 1):
        outputs = model.predict([[[1], [3]], [[10], [20]]], {})
        assert [output.tolist() for output in outputs] == [[[-1], [1]], [[-5], [5]]]


def test_texts_come_as_strings_or_as_a_column_and_sparse_outputs_are_dense() -> None:
    vectorizer = TfidfVectorizer().fit(["good wine", "bad wine"])
    model = Estimator(vectorizer)

    for output in model.predict([["good", "wine"], [["good"], ["wine"]]], {}):
        assert_allclose(output, vectorizer.transform(["good", "wine"]).toarray())
    with pytest.raises(InvalidInput, match="strings"):
        model.predict([[1]], {})


def test_free_form_records_reach_a_dict_vectorizer() -> None:
    model = Estimator(DictVectorizer().fit([{"a": 1}, {"b": 1}]))

    assert model.predict([[{"b": 2}, {"a": 3}]], {})[0].tolist() == [[0, 2], [3, 0]]


def test_a_data_frame_comes_back_as_objects() -> None:
    scaler = StandardScaler().set_output(transform="pandas").fit(pd.DataFrame({"a": [0, 2]}))

    assert Estimator(scaler).predict([[[3]], [{"a": 1}]], {}) == [[{"a": 2}], [{"a": 0}]]


def test_probabilities_of_several_targets_are_given_by_row() -> None:
    tree = DecisionTreeClassifier().fit([[0], [1]], [[0, 1], [1, 0]])

    outputs = Estimator(tree).predict([[[0]], [[1]]], {"method": "predict_proba"})

    assert_array_equal(outputs, [[[[1, 0], [0, 1]]], [[[0, 1], [1, 0]]]])


@pytest.mark.parametrize(
    ("input", "message"),
    [
        ("text", "Expected a list of one or more rows"),
        ([], "Expected a list of one or more rows"),
        ([1, 2, 3, 4], "A single row goes inside a list too"),
        ([[1, 2, 3, 4], [1, 2]], "Row 2 has 2 values; expected 4"),
        ([{"a": 1, "b": 2, "c": 3}], r"Row 1 lacks the columns \['d'\]"),
        ([[1, 2, 3, "4"]], "Expected numbers in the rows, not '4'"),
        ([[[1], [2], [3], [4]]], "not lists"),
        ([[1, 2, 3, None]], "contains NaN"),
    ],
)
def test_bad_rows_are_explained(input: Any, message: str) -> None:
    model = Estimator(LinearRegression().fit(FRAME, Y))

    assert model.rows(input) >= 1
    with pytest.raises(InvalidInput, match=message):
        model.predict([[[1, 2, 3, 4]], input], {})


@pytest.mark.parametrize(
    ("row", "message"), [({"city": "Lima", "area": 1}, "Lima"), ({"city": "Oslo"}, "area")]
)
def test_the_estimators_own_refusal_is_passed_on(row: dict[str, Any], message: str) -> None:
    with pytest.raises(InvalidInput, match=message):
        Estimator(PRICER).predict([[row]], {})


@pytest.mark.parametrize("params", [{"method": "fit"}, {"method": "transform"}, {"metod": ""}])
def test_only_the_models_own_methods_can_be_asked_for(params: dict[str, Any]) -> None:
    with pytest.raises(InvalidInput, match="method"):
        Estimator(CLASSIFIER).predict([X[:1].tolist()], params)


def test_the_signature_tells_columns_and_methods() -> None:
    model, named = Estimator(CLASSIFIER), Estimator(PRICER).signature

    assert model.rows(X.tolist()) == 150
    assert model.signature == {
        "inputs": [{"name": "input-0", "datatype": "FP64", "shape": [-1, 4]}],
        "outputs": [
            {"name": "predict", "datatype": "INT64", "shape": [-1]},
            {"name": "predict_proba", "datatype": "FP64", "shape": [-1, 3]},
        ],
        "layout": "rows",
    }
    assert named["layout"] == "columns"
    assert [column["name"] for column in named["inputs"]] == ["id", "city", "area"]
