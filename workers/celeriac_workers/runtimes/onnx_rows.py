"""Reads an ONNX graph to see whether each row of its output depends on that row alone.

It follows the values that come from the inputs, and allows only operators that keep each row's
data together along the first axis.
"""

import math
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

_ELEMENTWISE = """
    Abs Add And Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Expand Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus
    Softsign Sqrt Sub Sum Tan Tanh Where Xor BiasGelu FastGelu QuickGelu
"""
# These take rows as their first argument, and weights as any other.
_BY_ROW = """
    AveragePool BatchNormalization Conv ConvInteger ConvTranspose DequantizeLinear Dropout
    GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization LRN MatMulInteger
    MatMulNBits MaxPool QLinearConv QLinearMatMul QuantizeLinear Reshape Resize Squeeze
    ArrayFeatureExtractor Binarizer CategoryMapper Imputer LabelEncoder LinearClassifier
    LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor ZipMap
"""
ELEMENTWISE, BY_ROW = frozenset(_ELEMENTWISE.split()), frozenset(_BY_ROW.split())
DEFAULT_AXIS = {
    "ArgMax": 0,
    "ArgMin": 0,
    "Concat": 0,
    "Flatten": 1,
    "Gather": 0,
    "LayerNormalization": -1,
    "LogSoftmax": -1,
    "LpNormalization": -1,
    "RMSNormalization": -1,
    "Softmax": -1,
    "Split": 0,
    "TopK": -1,
}
# Newer versions of these take their axes as an argument, and older ones as an attribute.
AXES_ARGUMENT = {"CumSum": 1, "Reduce": 1, "Slice": 3, "Unsqueeze": 1}
DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
LARGEST_LIST_OF_AXES = 64


def find_row_mixer(file: Path) -> str | None:
    """The first operator through which one row might change another, if there is one."""
    try:
        graph = _Graph(_with_shapes(onnx.load(file, load_external_data=False)))
    except Exception as error:  # ONNX Runtime also reads formats of its own.
        return f"a graph that can't be read ({type(error).__name__})"
    return graph.find_row_mixer()


def _with_shapes(model: onnx.ModelProto) -> onnx.GraphProto:
    # Inference copies the model several times, so the weights are left out of it.
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    given = [value for value in graph.input if value.name not in weights]
    small = [it for it in graph.initializer if math.prod(it.dims) <= LARGEST_LIST_OF_AXES]
    declared = [
        helper.make_tensor_value_info(it.name, it.data_type, it.dims) for it in graph.initializer
    ]
    light = helper.make_graph(graph.node, "light", given + declared, graph.output, small)
    inferred = onnx.shape_inference.infer_shapes(
        helper.make_model(light, opset_imports=model.opset_import), data_prop=True
    ).graph
    inferred.value_info.extend(inferred.input[len(given) :])
    del inferred.input[len(given) :]
    return inferred


class _Graph:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._nodes = graph.node
        self._rows = {value.name for value in graph.input}
        self._shapes = {
            value.name: value.type.tensor_type.shape.dim
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.HasField("shape")
        }
        self._constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}

    def find_row_mixer(self) -> str | None:
        for node in self._nodes:
            settings = {it.name: helper.get_attribute_value(it) for it in node.attribute}
            # A branch or a loop reads values that its node doesn't list.
            if any(isinstance(value, onnx.GraphProto) for value in settings.values()):
                return str(node.op_type)
            if node.op_type == "Constant":
                (self._constants[node.output[0]],) = settings.values()
            elif node.op_type not in ("Shape", "Size") and self._rows.intersection(node.input):
                if node.domain not in DOMAINS or not self._keeps_rows(node, settings):
                    return str(node.op_type)
                self._rows.update(filter(None, node.output))
        return None

    def _keeps_rows(self, node: onnx.NodeProto, settings: dict[str, Any]) -> bool:
        operator, first, output = node.op_type, node.input[0], node.output[0]
        rows = [name for name in node.input if name in self._rows]
        if self._has_fixed_length(output) and not self._has_fixed_length(rows[0]):
            return False
        if operator in ELEMENTWISE:
            # Broadcasting would move the rows of a value with fewer axes onto a later one.
            return len({self._rank(name) for name in (*rows, output)} - {None}) <= 1
        if operator == "MatMul":
            return (self._rank(rows[-1]) or 3) >= (3 if node.input[1] in rows else 2)
        if operator == "Gather" and first not in rows:
            return not settings.get("axis")
        if rows != [first] and operator != "Concat":
            return False
        if operator == "Gemm":
            return not settings.get("transA")
        if operator == "Transpose":
            return list(settings.get("perm", ()))[:1] == [0]
        if operator in BY_ROW:
            return not settings.get("training_mode")
        axes = self._axes(node, settings)
        rank = self._rank(output if operator == "Unsqueeze" else first)
        return bool(axes) and not any(axis == 0 or -axis == rank for axis in axes)

    def _axes(self, node: onnx.NodeProto, settings: dict[str, Any]) -> list[int]:
        """Those that an operator works along. Empty if that is all of them, or is not known."""
        if node.op_type in DEFAULT_AXIS:
            return [settings.get("axis", DEFAULT_AXIS[node.op_type])]
        position = AXES_ARGUMENT.get(
            "Reduce" if node.op_type.startswith("Reduce") else node.op_type
        )
        if position is None:
            return []
        if position >= len(node.input):
            return list(settings.get("axes", ()))
        axes = self._constants.get(node.input[position], [])
        if isinstance(axes, onnx.TensorProto):
            return list(numpy_helper.to_array(axes).flat)
        return axes if isinstance(axes, list) else [axes]

    def _rank(self, name: str) -> int | None:
        return len(self._shapes[name]) if name in self._shapes else None

    def _has_fixed_length(self, name: str) -> bool:
        shape = self._shapes.get(name)
        return shape is not None and (not shape or shape[0].dim_value > 0)
