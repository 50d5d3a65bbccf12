from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import pytest

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.merging import TRIAL_CALLS
from celeriac_workers.runtimes.onnx import Graph, load
from celeriac_workers.runtimes.onnx_rows import find_row_mixer

Build = Callable[..., Graph]

DOUBLE = "(float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }"
LOOKUP = """(int32[N] ids) => (float[N] y) {
    table = Constant<value = float[3] {10, 20, 30}>()
    y = Gather(table, ids)
}"""


@pytest.fixture
def build(tmp_path: Path) -> Build:
    def build(graph: str, device: str = "cpu") -> Graph:
        text = f'<ir_version: 8, opset_import: ["" : 17]> graph {graph}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
        return load(Setup(tmp_path, device))

    return build


def ys(model: Graph, *inputs: Any) -> list[Any]:
    return [output["y"].tolist() for output in model.predict(list(inputs), {})]


def test_each_job_gets_its_own_rows(build: Build) -> None:
    model = build(DOUBLE)
    one, two = {"x": [[1, 2]]}, {"x": [[3, 4.5], [5, 6]]}

    assert ys(model, one, two) == [[[2, 4]], [[6, 9], [10, 12]]]
    assert [model.rows(input) for input in (one, two, None, {}, {"x": 1})] == [1, 2, 1, 1, 1]


def test_differing_trailing_shapes_share_a_batch_unpadded(build: Build) -> None:
    model = build("(float[N, L] x) => (float[N, 1] y) { y = ReduceMean<axes = [1]>(x) }")

    assert ys(model, {"x": [[2, 4]]}, {"x": [[5]]}, {"x": [[6, 8]]}) == [[[3]], [[5]], [[7]]]


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }", [[[-1, -2]], [[-3, -4]]]),
        ("(float[N, 2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", [3, 7]),
        ("(float[N, 2] x) => (float[N, 2] y) { y = Softmax<axis = 0>(x) }", [[[1, 1]], [[1, 1]]]),
        ("(float[N, 2] x) => (float[2, N] y) { y = Transpose(x) }", [[[1], [2]], [[3], [4]]]),
        (
            "(float[N, 2] x) => (float[2] y) {s = Constant<value_ints = [2]>() y = Reshape(x, s)}",
            [[1, 2], [3, 4]],
        ),
    ],
    ids=["fixed batch", "no batch", "across rows", "batch comes last", "fixed inside"],
)
def test_a_graph_that_cannot_stack_jobs_answers_each_alone(
    build: Build, graph: str, expected: list[Any]
) -> None:
    assert ys(build(graph), {"x": [[1, 2]]}, {"x": [[3, 4]]}) == expected


def test_scalars_strings_and_large_integers_arrive_intact(build: Build) -> None:
    scale = build("(int64[N] x, int64 by) => (int64[N] y) { y = Mul(x, by) }")
    echo = build("(string[N] x) => (string[N] y) { y = Identity(x) }")

    outputs = ys(scale, {"x": [2**60 + 1, 2.0], "by": 1}, {"by": 3, "x": [2]})

    assert outputs == [[2**60 + 1, 2], [6]]
    assert ys(echo, {"x": ["é"]}, {"x": ["a", "bc"]}) == [["é"], ["a", "bc"]]


def test_a_converted_classifier_gives_labels_and_probabilities(tmp_path: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    rows = np.array([[0], [1], [2], [3]], dtype=np.float32)
    classifier = LogisticRegression().fit(rows, ["low", "low", "high", "high"])
    onnx.save(to_onnx(classifier, rows), tmp_path / "model.onnx")

    assert find_row_mixer(tmp_path / "model.onnx") is None
    _, output = load(Setup(tmp_path)).predict([{"X": [[0], [1]]}, {"X": [[3]]}], {})

    high, low = classifier.predict_proba([[3]])[0]
    assert output["output_label"].tolist() == ["high"]
    assert output["output_probability"] == [pytest.approx({"high": high, "low": low}, rel=1e-4)]


@pytest.mark.parametrize(
    ("graph", "input", "message"),
    [
        (DOUBLE, [[1, 2]], r"an object with the keys \['x'\]"),
        (DOUBLE, {"X": [[1, 2]]}, r"the keys \['x'\], not \['X'\]"),
        (DOUBLE, {"x": [1, 2]}, r"the shape \[-1, 2\] for input 'x', not \[2\]"),
        (DOUBLE, {"x": [[1, 2], [3]]}, "differ in length"),
        (DOUBLE, {"x": [[1, "2"]]}, "numbers in input 'x', not '2'"),
        (LOOKUP, {"ids": [1.5]}, "whole numbers in input 'ids', not 1.5"),
        (LOOKUP, {"ids": [None]}, "numbers in input 'ids', not None"),
        (LOOKUP, {"ids": [2**32]}, "out of the range of int32"),
        (LOOKUP, {"ids": [3]}, "out of data bounds"),
        ("(bool[N] x) => (bool[N] y) { y = Not(x) }", {"x": ["false"]}, "true or false"),
    ],
)
def test_bad_input_is_explained(build: Build, graph: str, input: Any, message: str) -> None:
    with pytest.raises(InvalidInput, match=message):
        build(graph).predict([input], {})


def test_the_signature_is_the_graphs(build: Build) -> None:
    assert build(LOOKUP).signature == {
        "inputs": [{"name": "ids", "datatype": "INT32", "shape": [-1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}],
        "layout": "tensors",
    }


def test_a_replica_keeps_to_its_share_of_the_cores(
    build: Build, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("OMP_NUM_THREADS", "3")

    options = build(DOUBLE).session.get_session_options()

    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_a_gpu_replica_serves_whichever_build_is_installed(build: Build) -> None:
    assert ys(build(DOUBLE, "cuda"), {"x": [[1, 2]]}) == [[[2, 4]]]


def test_a_damaged_file_is_named(tmp_path: Path) -> None:
    (tmp_path / "model.onnx").write_text("<html>")

    with pytest.raises(ConfigError, match=r"Can't load .*model\.onnx"):
        load(Setup(tmp_path))


def test_a_dynamically_quantized_graph_gives_each_job_its_own_scale(tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> graph (float[N, 2] x) => (float[N, 1] y)'
        "<float[2, 1] w = {1, 1}> { y = MatMul(x, w) }"
    )
    quantize_dynamic(model, tmp_path / "model.onnx", weight_type=QuantType.QUInt8)
    graph = load(Setup(tmp_path))
    for _ in range(TRIAL_CALLS + 2):
        ys(graph, {"x": [[1, 2]]}, {"x": [[2, 1]]})

    small, _ = ys(graph, {"x": [[1, 2]]}, {"x": [[5000, 1]]})

    assert small == graph.session.run(None, {"x": np.float32([[1, 2]])})[0].tolist()
    assert small == [[pytest.approx(3, abs=0.01)]]


@pytest.mark.parametrize(
    ("body", "mixer"),
    [
        ("m = ReduceMax<axes = [1]>(x) y = Div(x, m)", None),
        ("y = Softmax(x)", None),
        ("w = Constant<value = float[2, 2] {1, 2, 3, 4}>() y = MatMul(x, w)", None),
        ("a = Constant<value_ints = [-1]>() s = ReduceSum(x, a) y = Sub(x, s)", None),
        ("m = ReduceMax(x) y = Min(x, m)", "ReduceMax"),
        ("m = ReduceMax<axes = [-2]>(x) y = Min(x, m)", "ReduceMax"),
        ("a = Constant<value_int = 0>() y = CumSum(x, a)", "CumSum"),
        ("t = Transpose(x) m = ReduceMax<axes = [1]>(t) y = Min(x, m)", "Transpose"),
        ("s = Constant<value_ints = [1, -1]>() r = Reshape(x, s) y = Softmax(r)", "Reshape"),
        ("m = ReduceMax<axes = [1], keepdims = 0>(x) y = Min(x, m)", "Min"),
        ("i = ArgMax<axis = 1, keepdims = 0>(x) y = Gather(x, i)", "Gather"),
        ("y = Gemm<transB = 1>(x, x)", "Gemm"),
        ("y = MeanVarianceNormalization<axes = [0]>(x)", "MeanVarianceNormalization"),
    ],
)
def test_the_operator_through_which_rows_meet_is_found(tmp_path, body, mixer):
    header = '<ir_version: 8, opset_import: ["" : 17]> graph (float[N, 2] x) => (float[?, ?] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), tmp_path / "net.onnx")

    assert find_row_mixer(tmp_path / "net.onnx") == mixer


def test_bytes_in_a_tensor_of_strings_are_its_text(build):
    echo = build("(string[N] x) => (string[N] y) { y = Identity(x) }")

    assert ys(echo, {"x": ["é".encode()]}) == [["é"]]


def test_a_param_changes_no_answer_and_gives_a_warning(build):
    (answer,) = build(DOUBLE).predict([{"x": [[1, 2]]}], {"trace": "a1"})

    assert (answer.output["y"].tolist(), answer.warnings) == ([[2, 4]], ("params_ignored",))
