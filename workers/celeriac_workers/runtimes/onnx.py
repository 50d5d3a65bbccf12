"""ONNX models, on ONNX Runtime."""

import logging
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Params, Setup
from celeriac_workers.runtimes.merging import MergingPredictor, may_merge
from celeriac_workers.runtimes.model_files import find_model_file
from celeriac_workers.runtimes.onnx_rows import find_row_mixer
from celeriac_workers.runtimes.tensors import ANY_SIZE, NamedTensors, Tensor

# ONNX Runtime reads this once, as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

log = logging.getLogger(__name__)

FILES = ("model.onnx", "onnx/model.onnx", "*.onnx")
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
TENSOR_TYPE = re.compile(r"tensor\((float|double|string|bool|float16|u?int(?:8|16|32|64))\)")
NUMPY_NAMES = {"float": "float32", "string": "object"}


class Graph(MergingPredictor):
    def __init__(self, session: Any, merges: bool) -> None:
        self.session = session
        for node in session.get_inputs():
            if not TENSOR_TYPE.fullmatch(node.type):
                raise ConfigError(f"The input {node.name!r} has the unsupported type {node.type}.")
        inputs = [_tensor(node) for node in session.get_inputs()]
        outputs = [_tensor(node) for node in session.get_outputs()]
        self._output_names = [tensor.name for tensor in outputs]
        super().__init__(
            NamedTensors(inputs),
            [tensor.describe() for tensor in inputs],
            [tensor.describe() for tensor in outputs],
            merges,
        )

    def call(self, data: Any, params: Params) -> dict[str, Any]:
        feed = {name: _as_text(it) if it.dtype == object else it for name, it in data.items()}
        try:
            values = self.session.run(self._output_names, feed)
        except InvalidArgument as error:
            raise InvalidInput(str(error).partition("INVALID_ARGUMENT : ")[2]) from error
        return dict(zip(self._output_names, values, strict=True))


def load(setup: Setup) -> Graph:
    file = find_model_file(setup.source, FILES)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
    # Idle threads that spin take the cores from other replicas and the gateway.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(file, options, _providers(setup.device))
    except Exception as error:
        raise ConfigError(f"Can't load {file}: {error}") from error
    return Graph(session, may_merge(setup, lambda: find_row_mixer(file)))


def _as_text(strings: NDArray[Any]) -> NDArray[Any]:
    """ONNX Runtime would take bytes for their Python literal, b'...'."""
    try:
        texts = [it.decode() if isinstance(it, bytes) else it for it in strings.flat]
    except UnicodeDecodeError:
        raise InvalidInput("Bytes in a tensor of strings must be UTF-8.") from None
    return np.array(texts, dtype=object).reshape(strings.shape)


def _providers(device: str) -> list[str]:
    if device != "cuda":
        return [CPU]
    if CUDA not in onnxruntime.get_available_providers():
        log.warning("Running on the CPU. For the GPU, replace onnxruntime with onnxruntime-gpu.")
        return [CPU]
    onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
    return [CUDA, CPU]


def _tensor(node: Any) -> Tensor:
    match = TENSOR_TYPE.fullmatch(node.type)
    if match is None:  # Such as the list of class probabilities that classifiers end in.
        return Tensor(node.name, np.dtype(object), (ANY_SIZE,))
    shape = tuple(size if isinstance(size, int) else ANY_SIZE for size in node.shape)
    return Tensor(node.name, np.dtype(NUMPY_NAMES.get(match[1], match[1])), shape)
