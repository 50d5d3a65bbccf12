import pickle
import sys
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import NMF
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.estimators import find_row_mixer
from celeriac_workers.runtimes.merging import TRIAL_CALLS, may_merge
from celeriac_workers.runtimes.model_code import ModelCode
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

SHOPS = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome", None], "size": [1, 2, None, 5]})
SHAPING = """
def shape(rows):
    import factor
    return rows * factor.FACTOR
"""


def serve(estimator, **options):
    setup = Setup(Path(), options=options)
    return Estimator(estimator, ModelCode(), may_merge(setup, lambda: find_row_mixer(estimator)))


def shop_model(*city_steps, shops=SHOPS):
    columns = make_column_transformer(
        (make_pipeline(*city_steps), ["city"]), (SimpleImputer(), ["size"])
    )
    return make_pipeline(columns, LinearRegression()).fit(shops, [1, 2, 7, 20])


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

    outputs = serve(CLASSIFIER).predict([job.tolist() for job in jobs], {"method": method})

    for job, output in zip(jobs, outputs, strict=True):
        assert_allclose(output, getattr(CLASSIFIER, method)(job))


@pytest.mark.filterwarnings("error")
def test_lists_and_objects_in_any_key_order_share_a_batch() -> None:
    regressor = LinearRegression().fit(FRAME, Y)
    as_list, as_object = [5, 3, 1, 0.5], {"d": 0.5, "c": 1, "b": 3, "a": 5}
    [expected] = regressor.predict(pd.DataFrame([as_list], columns=FRAME.columns))

    outputs = serve(regressor).predict([[as_list], [as_object], [as_object, as_list]], {})

    assert_allclose(np.concatenate(outputs), [expected] * 4)


def test_a_pipeline_gets_named_columns_nulls_and_no_demand_for_those_it_drops() -> None:
    jobs = [[[7, "Rome", 60]], [{"area": None, "city": "Bern"}], [{"city": "Oslo", "area": 1.5}]]
    rows = pd.DataFrame({"city": ["Rome", "Bern", "Oslo"], "area": [60, np.nan, 1.5]})

    assert_allclose(np.concatenate(serve(PRICER).predict(jobs, {})), PRICER.predict(rows))


@pytest.mark.parametrize("training", [[[1]], pd.DataFrame({"zip": [1]})], ids=["array", "frame"])
def test_a_neighbour_does_not_turn_integers_into_floats(training: Any) -> None:
    to_text = FunctionTransformer(lambda rows: np.asarray(rows).astype(str)).fit(training)

    jobs = [[[1]], [[2.5]], [[2**63]], [[3]]]

    outputs = serve(to_text, independent_rows=True).predict(jobs, {})

    assert [output.item() for output in outputs] == ["1", "2.5", str(2**63), "3"]


def test_a_batch_is_one_call_once_the_model_has_passed_its_trial() -> None:
    sizes = []
    counting = FunctionTransformer(lambda rows: sizes.append(len(rows)) or rows)
    model = serve(counting, independent_rows=True)
    for _ in range(TRIAL_CALLS + 1):
        sizes.clear()
        model.predict([[[1]], [[2], [3]], [[4]]], {})

    assert sizes == [4]


def test_a_model_wrongly_declared_independent_answers_each_job_alone() -> None:
    model = serve(FunctionTransformer(lambda rows: rows - rows.mean()), independent_rows=True)

    for _ in range(TRIAL_CALLS + 1):
        outputs = model.predict([[[1], [3]], [[10], [20]]], {})
        assert [output.tolist() for output in outputs] == [[[-1], [1]], [[-5], [5]]]


def test_texts_come_as_strings_or_as_a_column_and_sparse_outputs_are_dense() -> None:
    vectorizer = TfidfVectorizer().fit(["good wine", "bad wine"])
    model = serve(vectorizer)

    for output in model.predict([["good", "wine"], [["good"], ["wine"]]], {}):
        assert_allclose(output, vectorizer.transform(["good", "wine"]).toarray())
    with pytest.raises(InvalidInput, match="strings"):
        model.predict([[1]], {})


def test_free_form_records_reach_a_dict_vectorizer() -> None:
    model = serve(DictVectorizer().fit([{"a": 1}, {"b": 1}]))

    assert model.predict([[{"b": 2}, {"a": 3}]], {})[0].tolist() == [[0, 2], [3, 0]]


def test_a_data_frame_comes_back_as_objects() -> None:
    scaler = StandardScaler().set_output(transform="pandas").fit(pd.DataFrame({"a": [0, 2]}))

    assert serve(scaler).predict([[[3]], [{"a": 1}]], {}) == [[{"a": 2}], [{"a": 0}]]


def test_probabilities_of_several_targets_are_given_by_row() -> None:
    tree = DecisionTreeClassifier().fit([[0], [1]], [[0, 1], [1, 0]])

    outputs = serve(tree).predict([[[0]], [[1]]], {"method": "predict_proba"})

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
    model = serve(LinearRegression().fit(FRAME, Y))

    assert model.rows(input) >= 1
    with pytest.raises(InvalidInput, match=message):
        model.predict([[[1, 2, 3, 4]], input], {})


@pytest.mark.parametrize(
    ("row", "message"), [({"city": "Lima", "area": 1}, "Lima"), ({"city": "Oslo"}, "area")]
)
def test_the_estimators_own_refusal_is_passed_on(row: dict[str, Any], message: str) -> None:
    with pytest.raises(InvalidInput, match=message):
        serve(PRICER).predict([[row]], {})


@pytest.mark.parametrize("params", [{"method": "fit"}, {"method": "transform"}, {"metod": ""}])
def test_only_the_models_own_methods_can_be_asked_for(params: dict[str, Any]) -> None:
    with pytest.raises(InvalidInput, match="method"):
        serve(CLASSIFIER).predict([X[:1].tolist()], params)


def test_the_signature_tells_columns_and_methods() -> None:
    model, named = serve(CLASSIFIER), serve(PRICER).signature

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


@pytest.mark.parametrize(
    "city_steps",
    [
        (SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")),
        (SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore")),
        (OneHotEncoder(handle_unknown="ignore"),),
    ],
    ids=["most frequent", "constant", "a category of its own"],
)
def test_a_lone_null_is_missing_as_it_is_beside_a_value(city_steps):
    estimator = shop_model(*city_steps)
    rows = [{"city": None, "size": 3}, {"city": "Rome", "size": None}, {"city": None, "size": None}]

    outputs = serve(estimator).predict([[row] for row in rows] + [rows], {})

    expected = estimator.predict(pd.DataFrame(rows))
    assert_allclose(np.concatenate(outputs), [*expected, *expected])


def test_an_estimator_fitted_with_none_gets_none():
    shops = SHOPS.assign(city=pd.Series(["Oslo", "Oslo", "Rome", None], dtype=object))
    estimator = shop_model(OneHotEncoder(handle_unknown="ignore"), shops=shops)
    rows = [{"city": "Oslo", "size": 2}, {"city": None, "size": 5}]

    outputs = serve(estimator).predict([rows, rows[1:]], {})

    assert_allclose(np.concatenate(outputs), estimator.predict(shops.iloc[[1, 3, 3]]))


def test_a_null_is_missing_in_an_array_of_strings_too():
    training = np.array([["a"], ["a"], ["b"], [np.nan]], dtype=object)
    imputer = SimpleImputer(strategy="most_frequent").fit(training)

    outputs = serve(imputer).predict([[[None]], [["b"], [None]]], {})

    assert [output.tolist() for output in outputs] == [[["a"]], [["b"], ["a"]]]


def test_a_lone_null_suits_a_model_fitted_on_categories():
    shops = pd.concat([SHOPS.astype({"city": "category"})] * 30)
    trees = HistGradientBoostingRegressor(max_iter=3, categorical_features="from_dtype")
    trees.fit(shops, [1, 2, 7, 20] * 30)

    (output,) = serve(trees).predict([[{"city": None, "size": 5}]], {})

    assert_allclose(output, trees.predict(shops.iloc[[3]]))


def test_a_column_that_the_model_does_not_know_is_reported_to_its_job():
    rows = [{"city": "Oslo", "area": 50}, {"city": "Oslo", "aera": 50}]

    known, misspelled = serve(PRICER).predict([rows[:1], rows], {})

    assert isinstance(known, np.ndarray)
    assert misspelled.warnings == ("input_members_ignored",)


def test_code_that_goes_by_its_batch_only_now_and_then_never_sees_another_job():
    model = serve(FunctionTransformer(lambda rows: rows / 255 if rows.max() > 1 else rows))
    for _ in range(TRIAL_CALLS + 2):
        model.predict([[[0.5]], [[0.25]]], {})

    assert [output.item() for output in model.predict([[[0.5]], [[255.0]]], {})] == [0.5, 1]


class Centering(StandardScaler):
    def transform(self, rows):
        return rows - rows.mean()


@pytest.mark.parametrize(
    ("estimator", "mixer"),
    [
        (PRICER, None),
        (RandomForestClassifier(2).fit(X, Y), None),
        (make_pipeline(FunctionTransformer(np.log1p), CLASSIFIER), None),
        (make_pipeline(NMF(2), CLASSIFIER), "NMF"),
        (DummyClassifier(strategy="uniform", random_state=0), "DummyClassifier"),
        (GridSearchCV(make_column_transformer((Centering(), [0])), {}), "Centering"),
    ],
)
def test_only_parts_that_are_known_to_keep_rows_apart_share_calls(estimator, mixer):
    assert find_row_mixer(estimator) == mixer


def save_with_code(folder, factor, file="model.joblib"):
    (folder / file).parent.mkdir(parents=True)
    (folder / "shaping.py").write_text(SHAPING)
    (folder / "factor.py").write_text(f"FACTOR = {factor}")
    ModelCode(folder).activate()
    import shaping

    joblib.dump(FunctionTransformer(shaping.shape), folder / file)
    ModelCode().activate()
    assert "shaping" not in sys.modules


def test_models_in_one_process_each_import_their_own_code_early_or_late(tmp_path):
    save_with_code(tmp_path / "twice", 2)
    save_with_code(tmp_path / "thrice", 3, "weights/model.joblib")

    models = [
        load(Setup(tmp_path / "twice")),
        load(Setup(tmp_path / "thrice" / "weights", folder=tmp_path / "thrice")),
    ]

    assert [model.predict([[[1]]], {})[0].item() for model in models * 2] == [2, 3, 2, 3]


@pytest.mark.parametrize(
    ("pickled", "remedy"),
    [(b"cshaping\nShape\n.", "put its code in"), (b"c__main__\nShape\n.", "Move it to a module")],
)
def test_a_model_without_its_code_says_where_to_put_it(tmp_path, pickled, remedy):
    (tmp_path / "model.pkl").write_bytes(pickled)

    with pytest.raises(ConfigError, match=remedy):
        load(Setup(tmp_path))
