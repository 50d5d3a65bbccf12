"""Writes the example's two ONNX models, with seeded random weights. Needs `pip install onnx`."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FEATURES = 16
rng = np.random.default_rng(0)


def save(name, layers, last):
    """A stack of matrices with ReLUs between them, and the operator `last` on top."""
    nodes, weights, value = [], [], "x"
    for n, layer in enumerate(layers):
        weights.append(numpy_helper.from_array(layer.astype(np.float32), f"w{n}"))
        nodes.append(helper.make_node("MatMul", [value, f"w{n}"], [f"y{n}"]))
        operator, value = (last, "score") if n == len(layers) - 1 else ("Relu", f"h{n}")
        nodes.append(helper.make_node(operator, [f"y{n}"], [value]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", FEATURES])
    score = helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows", layers[-1].shape[1]])
    graph = helper.make_graph(nodes, name, [x], [score], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, Path(__file__).parent / name / "model.onnx")


# Scaled so that 1% of standard normal inputs score above 0.99.
save("screen", [np.full((FEATURES, 1), 1.975 / FEATURES**0.5)], "Sigmoid")
save("detail", [rng.normal(0, 0.1, shape) for shape in ((FEATURES, 256), (256, 5))], "Softmax")
