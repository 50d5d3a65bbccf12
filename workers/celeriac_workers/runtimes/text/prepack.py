"""Linear layers whose weights are laid out for oneDNN once, instead of at every call.

The operators are private to torch and don't help on every CPU, so each load probes them.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

logger = logging.getLogger(__name__)

# The rows that a layer sees in a decode step and in an encoder's batch.
DECODER_ROWS = 16
ENCODER_ROWS = 256

PROBED_LAYERS = 6
PROBE_ROUNDS = 4
TOLERANCE = 1e-3


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear | Conv1D, rows: int) -> None:
        super().__init__()
        # GPT-2's Conv1D is a linear layer that stores its weight transposed.
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        self.out_features, self.in_features = weight.shape
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), rows)
        self.bias = None if layer.bias is None else layer.bias.detach().clone()
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self._linear(hidden, self.weight, self.bias, "none", [], "")
        return output


@torch.no_grad()
def prepack(model: Any, rows: int) -> bool:
    """Pack a transformers model's linear layers if that is faster and changes no answer."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return False
    layers = linear_layers(model)
    try:
        packed = _packing_is_faster(list(layers.values()), rows) and pack_if_equal(model, rows)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        # This torch lacks the operators, or the model reads a layer's weight itself.
        logger.info("Prepacking failed: %s", error)
        packed = False
    logger.info("Using %s linear layers.", "prepacked" if packed else "stock")
    return packed


@torch.no_grad()
def pack_if_equal(model: Any, rows: int) -> bool:
    """Pack every linear layer, and undo that unless the model's output stays the same."""
    layers = linear_layers(model)
    expected = _sample_output(model)
    equal = False
    try:
        for name, layer in layers.items():
            model.set_submodule(name, PackedLinear(layer, rows))
        error = (_sample_output(model) - expected).abs().max()
        equal = bool(error <= TOLERANCE * expected.abs().max())
    finally:
        if not equal:
            for name, layer in layers.items():
                model.set_submodule(name, layer)
    return equal


def linear_layers(model: nn.Module) -> dict[str, Any]:
    # A subclass may compute something else.
    return {name: it for name, it in model.named_modules() if type(it) in (nn.Linear, Conv1D)}


def _sample_output(model: Any) -> Tensor:
    tokens = torch.arange(3, 9)[None]
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    output: Tensor = model(**inputs)[0]
    return output


def _packing_is_faster(layers: Sequence[Any], rows: int) -> bool:
    # Layers repeat block by block, so a run from the middle stands for them all.
    stock = layers[len(layers) // 2 :][:PROBED_LAYERS]
    threads = torch.get_num_threads()
    # Threads that wait for each other on a busy machine would time the scheduler instead.
    torch.set_num_threads(1)
    try:
        packed = [PackedLinear(layer, rows) for layer in stock]
        inputs = [torch.ones(rows, layer.in_features) for layer in packed]
        best_s = _best_times(list(zip([*stock, *packed], inputs * 2, strict=True)))
    finally:
        torch.set_num_threads(threads)
    return sum(best_s[len(stock) :]) < sum(best_s[: len(stock)])


def _best_times(calls: Sequence[tuple[Callable[[Tensor], Tensor], Tensor]]) -> list[float]:
    best_s = [math.inf] * len(calls)
    for _ in range(PROBE_ROUNDS):
        for index, (layer, hidden) in enumerate(calls):
            started = time.perf_counter()
            layer(hidden)
            best_s[index] = min(best_s[index], time.perf_counter() - started)
    return best_s
