"""An MLServer repository as it is, with an ONNX model beside it, through every protocol."""

import json

import joblib
import mlflow.sklearn
import numpy as np
import onnx
import pandas
import pytest
import tritonclient.http as triton
from mlflow.models import infer_signature
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import ElasticNet, LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.harness import eventually
from tests.protocols.clients import infer, tensor, triton_client, triton_input

SKLEARN, MLFLOW = "mlserver_sklearn.SKLearnModel", "mlserver_mlflow.MLflowRuntime"
X, Y = load_iris(return_X_y=True)
IRIS = LogisticRegression(max_iter=500).fit(X, Y)
FLOWERS = X[[0, 60, 140]]
WINE = {
    "fixed acidity": 7.4,
    "volatile acidity": 0.7,
    "citric acid": 0,
    "residual sugar": 1.9,
    "chlorides": 0.076,
    "free sulfur dioxide": 11,
    "total sulfur dioxide": 34,
    "density": 0.9978,
    "pH": 3.51,
    "sulphates": 0.56,
    "alcohol": 9.4,
}
WINES = pandas.DataFrame(np.random.default_rng(0).normal(size=(50, 11)), columns=list(WINE))
TASTER = ElasticNet(alpha=0.01).fit(WINES, WINES @ np.arange(11))
FLATS = pandas.DataFrame({"town": ["Bath", "York", "York"], "rooms": [1, 2, 4]})
PRICER = make_pipeline(
    make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough"),
    LinearRegression(),
).fit(FLATS, [10, 15, 25])
GRAPH = """<ir_version: 10, opset_import: ["" : 21]>
graph (float[N, 2] x, int32[N] n) => (float[N, 2] twice, int32[N] minus)
{ twice = Add(x, x) minus = Neg(n) }"""


def add_settings(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model-settings.json").write_text(json.dumps(settings))


def add_estimator(folder, estimator, **settings):
    add_settings(folder, implementation=SKLEARN, **settings)
    joblib.dump(estimator, folder / "model.joblib")


@pytest.fixture(scope="module")
def api(shared_stack):
    root = shared_stack.repository
    add_estimator(root / "sklearn", IRIS)
    add_estimator(root / "odds", IRIS, parameters={"extra": {"predict_fn": "predict_proba"}})
    add_estimator(root / "pricer", PRICER)
    for version in (2, 9, 10):
        constant = DummyRegressor().fit([[0]], [version])
        add_estimator(root / f"c/{version}", constant, name="c", parameters={"version": version})
    run = root / "mlruns/0/5f1c/artifacts/model"
    signature = infer_signature(WINES, TASTER.predict(WINES))
    mlflow.sklearn.save_model(
        TASTER, run, signature=signature, pip_requirements=[], serialization_format="cloudpickle"
    )
    add_settings(run, name="wine", implementation=MLFLOW)
    for name in ("graph", "lazy"):
        folder = shared_stack.add_model(
            name, runtime="onnx", source=".", group="graphs", preload=name != "lazy"
        )
        onnx.save(onnx.parser.parse_model(GRAPH), folder / "model.onnx")
    api = shared_stack.serve().api
    eventually(lambda: api.get("/v2/health/ready").status_code == 200, 120)
    return api


@pytest.fixture
def client(api):
    with triton_client(api) as client:
        yield client


def test_the_iris_request_is_answered_as_mlserver_does_without_a_content_type(api):
    row = [10.1, 13.5, 1.4, 0.2]
    inputs = [{"name": "args", "shape": [1, 4], "datatype": "FP32", "data": row}]

    answer = api.post("/v2/models/sklearn/infer", content=json.dumps({"id": "a", "inputs": inputs}))

    assert (answer.json()["id"], answer.json()["model_name"]) == ("a", "sklearn")
    assert answer.json()["outputs"] == [
        {
            "name": "predict",
            "shape": [1, 1],
            "datatype": "INT64",
            "parameters": {"content_type": "np"},
            "data": IRIS.predict([row]).tolist(),
        }
    ]


@pytest.mark.parametrize("shape", [[1], [1, 1]])
def test_the_wine_request_reaches_a_model_in_an_mlruns_tree(api, shape):
    columns = [tensor(name, [value], shape=shape) for name, value in reversed(WINE.items())]

    (output,) = infer(api, "wine", *columns).values()

    assert (output["name"], output["datatype"], output["shape"]) == ("output-1", "FP64", [1, 1])
    assert_allclose(output["data"], TASTER.predict(pandas.DataFrame([WINE])))


def test_a_model_with_columns_also_takes_them_as_one_matrix(api):
    outputs = infer(api, "wine", tensor("any", WINES[:2].to_numpy().tolist(), "FP64"))

    assert_allclose(outputs["output-1"]["data"], TASTER.predict(WINES[:2]))


def test_columns_of_different_types_make_a_data_frame(api):
    columns = tensor("rooms", [2, 1], "INT32"), tensor("town", ["York", "Bath"], "BYTES")

    outputs = infer(api, "pricer", *columns, parameters={"content_type": "pd", "trace": "ignored"})

    assert_allclose(outputs["predict"]["data"], [15, 10])


def test_requested_outputs_choose_an_estimators_methods(client):
    wanted = [
        triton.InferRequestedOutput("predict_proba"),
        triton.InferRequestedOutput("output-0", binary_data=False),
    ]

    result = client.infer("sklearn", [triton_input("x", FLOWERS)], outputs=wanted)

    assert_allclose(result.as_numpy("predict_proba"), IRIS.predict_proba(FLOWERS))
    assert result.get_output("output-0")["data"] == [0, 1, 2]


def test_the_default_output_is_the_one_that_the_settings_name(api):
    outputs = infer(api, "odds", tensor("x", FLOWERS.tolist()))

    assert {name: output["shape"] for name, output in outputs.items()} == {"predict_proba": [3, 3]}


@pytest.mark.parametrize(
    ("is_binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_tritons_client_gets_the_graphs_own_types_and_shapes(client, is_binary, compression):
    x, n = np.float32([[0.1, 2], [3, 4]]), np.int32([5, -6])

    result = client.infer(
        "graph",
        [triton_input("n", n, is_binary), triton_input("x", x, is_binary)],
        model_version="1",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
        priority=1,
        timeout=60_000_000,
    )

    assert_array_equal(result.as_numpy("twice"), x + x, strict=True)
    assert_array_equal(result.as_numpy("minus"), -n, strict=True)


def test_a_nan_passes_as_null_or_as_itself(api, client):
    outputs = infer(api, "graph", tensor("x", [[None, 1]]), tensor("n", [1], "INT32"))
    inputs = [triton_input("x", np.float32([[np.nan, 1]])), triton_input("n", np.int32([1]))]

    assert outputs["twice"]["data"] == [None, 2]
    assert_array_equal(client.infer("graph", inputs).as_numpy("twice"), [[np.nan, 2]])


def test_a_model_that_has_never_loaded_is_ready_and_answers_in_its_own_types(api, client):
    assert client.is_model_ready("lazy")
    assert client.get_model_metadata("lazy")["inputs"] == []

    outputs = infer(
        api, "lazy", tensor("x", [[1, 2]]), tensor("n", [1], "INT32"), outputs=[{"name": "minus"}]
    )

    assert outputs == {"minus": {"name": "minus", "shape": [1], "datatype": "INT32", "data": [-1]}}
    assert len(client.get_model_metadata("lazy")["inputs"]) == 2


def test_tritons_client_reads_health_metadata_and_config(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("graph")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("graph")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "n", "datatype": "INT32", "shape": [-1]},
    ]
    assert client.get_model_config("sklearn")["output"] == [
        {"name": "predict", "data_type": "TYPE_INT64", "dims": [-1, 1]},
        {"name": "predict_proba", "data_type": "TYPE_FP64", "dims": [-1, 3]},
    ]


def test_each_version_answers_for_itself_and_the_highest_by_default(api, client):
    for asked, served in [("", 10), ("10", 10), ("9", 9), ("2", 2)]:
        result = client.infer("c", [triton_input("x", [[0.0]])], model_version=asked)
        answer = result.get_response()
        assert (answer["model_name"], answer["model_version"]) == ("c", str(served))
        assert result.as_numpy("predict") == [[served]]

    assert api.post("/predictions/c/9", json=[[0]]).json() == [9]
    assert client.get_model_metadata("c")["versions"] == ["2", "9", "10"]
    index = client.get_model_repository_index()
    assert {entry["version"] for entry in index if entry["name"] == "c"} == {"2", "9", "10"}
    with pytest.raises(triton.InferenceServerException, match=r"404.*no version '1'.*2, 9, 10"):
        client.infer("c", [triton_input("x", [[0.0]])], model_version="1")


@pytest.mark.parametrize(
    ("model", "inputs", "fields", "message"),
    [
        ("sklearn", [tensor("x", [[1, 2]])], {}, "Row 1 has 2 values; expected 4"),
        ("sklearn", [tensor("x", [[1] * 4])], {"outputs": [{"name": "y"}]}, "No output is named"),
        ("wine", [tensor("pH", [1]), tensor("alcohol", [1, 2])], {}, "differ in length"),
        ("wine", [tensor("pH", [1])], {}, "lacks the columns ['fixed acidity'"),
        ("graph", [tensor("x", [[1, 2]])], {}, "the keys ['x', 'n']"),
        ("graph", [tensor("x", [1]), tensor("x", [1])], {}, "a name of its own"),
        ("graph", [tensor("x", [1])], {"parameters": {"sequence_id": 7}}, "not supported"),
    ],
)
def test_a_request_that_does_not_suit_its_model_is_told_why(api, model, inputs, fields, message):
    response = api.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})

    assert response.status_code == 400
    assert message in response.json()["error"]


def test_inference_does_not_read_the_registry_for_each_request(api, shared_stack):
    with shared_stack.redis.monitor() as monitor:
        for _ in range(30):
            infer(api, "sklearn", tensor("x", FLOWERS.tolist()))
        shared_stack.redis.echo("end")
        seen = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))

    assert seen.count("HGET celeriac:signatures sklearn") < 15


@pytest.mark.parametrize(
    ("model", "body", "predictions"),
    [
        ("sklearn", {"instances": FLOWERS.tolist()}, [0, 1, 2]),
        ("sklearn", {"inputs": FLOWERS.tolist()}, [0, 1, 2]),
        ("pricer", {"instances": [{"rooms": 4, "town": "York"}]}, [pytest.approx(25)]),
        ("graph", {"instances": [{"x": [1, 2], "n": 3}]}, [{"twice": [2, 4], "minus": -3}]),
    ],
)
def test_kserve_gives_one_prediction_per_instance(api, model, body, predictions):
    response = api.post(f"/v1/models/{model}:predict", content=json.dumps(body))

    assert response.json() == {"predictions": predictions}


def test_torchserve_reads_rows_however_they_are_labelled(api):
    rows = json.dumps(FLOWERS.tolist())
    curl = {"Content-Type": "application/x-www-form-urlencoded"}

    for form in ({"content": rows}, {"content": rows, "headers": curl}, {"files": {"data": rows}}):
        assert api.post("/predictions/sklearn", **form).json() == [0, 1, 2]
    odds = api.post("/predictions/sklearn?method=predict_proba", content=rows).json()
    assert_allclose(odds, IRIS.predict_proba(FLOWERS))
