"""A transformer's layers, from the stock model's modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from celeriac_workers.kernels.interface import (
    Activation,
    Attention,
    Backend,
    Dense,
    Embedding,
    FeedForward,
    Heads,
    Linear,
    Norm,
)

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Unsupported(Exception):
    """A faster path can't serve this model. The message says why."""


@dataclass(frozen=True)
class Builder:
    backend: Backend
    norms_first: bool
    """Whether a block normalizes its input, or else its sum with the residual."""

    def linear(self, modules: Sequence[Any], **fused: Any) -> Linear:
        """One layer with the outputs of all the modules, side by side."""
        weight, bias = side_by_side(modules)
        return self.backend.linear(Dense(weight, bias, **fused))

    def attention(
        self, norm: Any, inputs: Sequence[Any], output: Any, heads: Heads, **others: Any
    ) -> Attention:
        return Attention(*self._block(norm, inputs, output), heads, **others)

    def feed_forward(
        self, norm: Any, inputs: Sequence[Any], output: Any, activation: str
    ) -> FeedForward:
        """Of two inputs, the first is the gate."""
        if activation not in _ACTIVATIONS:
            raise Unsupported(f"there is no kernel for the activation {activation}")
        fused = {"activation": _ACTIVATIONS[activation], "is_gated": len(inputs) == 2}
        return FeedForward(*self._block(norm, inputs, output, **fused))

    def embedding(self, module: Any, head_module: Any, head: Linear) -> Embedding:
        is_tied = module.weight.data_ptr() == head_module.weight.data_ptr()
        return head.weight_rows if is_tied else self.backend.embedding(module.weight)

    def _block(
        self, norm: Any, inputs: Sequence[Any], output: Any, **fused: Any
    ) -> tuple[Linear, Linear]:
        before, after = (norm_of(norm), None) if self.norms_first else (None, norm_of(norm))
        first = self.linear(inputs, norm_before=before, **fused)
        return first, self.linear([output], norm_after=after)


def norm_of(module: Any) -> Norm:
    if isinstance(module, nn.LayerNorm):
        bias = None if module.bias is None else module.bias.clone()
        return Norm(module.weight.clone(), bias, module.eps, subtracts_mean=True)
    return Norm(module.weight.clone(), None, module.variance_epsilon, subtracts_mean=False)


def is_linear(module: Any) -> bool:
    # A subclass, such as a quantized layer, may compute something else.
    return type(module) in (nn.Linear, Conv1D)


def side_by_side(modules: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """The weight, by output and input, and the bias."""
    if strange := [type(module).__name__ for module in modules if not is_linear(module)]:
        raise Unsupported(f"there is no kernel for its {strange[0]} layers")
    if len(modules) == 1:
        (module,) = modules
        # GPT-2's Conv1D is a linear layer that stores its weight transposed.
        return module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias

    weight = torch.cat([module.weight for module in modules])
    if not weight.is_cpu:
        # The stock model lives on until the check at load, and a GPU has no room for two copies.
        parts = weight.split([module.out_features for module in modules])
        for module, part in zip(modules, parts, strict=True):
            module.weight.data = part
    if all(module.bias is None for module in modules):
        return weight, None
    # Whisper's keys have no bias, though its queries and values do.
    biases = [weight.new_zeros(it.out_features) if it.bias is None else it.bias for it in modules]
    return weight, torch.cat(biases)
