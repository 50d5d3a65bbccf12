"""Give a model on a CPU the fastest kernels that leave its answers unchanged.

The packed operators are private to torch, and which one wins depends on the CPU, so each load
probes them.
"""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from celeriac_workers.runtimes.text.kernels import (
    MklLinear,
    OneDnnLinear,
    PackedLinear,
    is_linear,
    stand_in,
)

logger = logging.getLogger(__name__)

# The rows that a layer sees in a decode step and in an encoder's batch.
DECODER_ROWS = 24
ENCODER_ROWS = 96

PROBED_LAYERS = 6
PROBE_ROUNDS = 6
TOLERANCE = 1e-3


@torch.no_grad()
def prepack(model: Any, rows: int) -> None:
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return
    layers = [layer for layer in model.modules() if is_linear(layer)]
    # Layers repeat block by block, so a run from the middle stands for them all.
    for kernel in _fastest_first(layers[len(layers) // 2 :][:PROBED_LAYERS], rows):
        if swap_if_equal(model, kernel):
            logger.info("Linear layers: %s.", kernel.__name__ if kernel else "torch's own")
            return


@torch.no_grad()
def swap_if_equal(model: Any, kernel: type[PackedLinear] | None) -> bool:
    """Swap in every stand-in, and undo that unless the model's output stays the same."""
    expected = _sample_output(model)
    originals = {}
    try:
        for name, layer in list(model.named_modules()):
            if (faster := stand_in(layer, kernel)) is not None:
                originals[name] = layer
                model.set_submodule(name, faster)
        if (_sample_output(model) - expected).abs().max() <= TOLERANCE * expected.abs().max():
            return True
    except Exception as error:
        # The stock layers have just run, so whatever went wrong, they are the way out.
        logger.info("This model can't use %s: %s", kernel, error)
    for name, layer in originals.items():
        model.set_submodule(name, layer)
    return False


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, threads spend far longer waiting for each other than a probe takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def _sample_output(model: Any) -> Tensor:
    # BART's and T5's classifiers read the end token, and raise without one.
    end = getattr(model.config, "eos_token_id", None)
    tokens = torch.tensor([[3, 4, 5, 6, 7, end if isinstance(end, int) else 8]])
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder and hasattr(model.base_model, "decoder"):
        inputs["decoder_input_ids"] = tokens
    output: Tensor = model(**inputs)[0]
    return output


@_one_thread()
def _fastest_first(stock: Sequence[Any], rows: int) -> list[type[PackedLinear] | None]:
    """None stands for the stock layers."""
    rivals: dict[type[PackedLinear] | None, Sequence[nn.Module]] = {None: stock}
    inputs: list[Tensor] = []
    for kernel in (OneDnnLinear, MklLinear):
        with suppress(AttributeError, RuntimeError):  # This build of torch lacks it.
            packed = [kernel(layer) for layer in stock]
            inputs = [torch.ones(rows, layer.in_features) for layer in packed]
            _run_s(packed[0], inputs[0])
            rivals[kernel] = packed
    best_s = {name: [math.inf] * len(inputs) for name in rivals}
    for _ in range(PROBE_ROUNDS):
        for index, hidden in enumerate(inputs):
            for name, layers in rivals.items():
                best_s[name][index] = min(best_s[name][index], _run_s(layers[index], hidden))
    return sorted(rivals, key=lambda name: sum(best_s[name]))


def _run_s(layer: nn.Module, hidden: Tensor) -> float:
    started = time.perf_counter()
    layer(hidden)
    return time.perf_counter() - started
