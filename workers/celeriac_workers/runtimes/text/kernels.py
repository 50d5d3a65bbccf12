"""Stand-ins for a model's layers that do the same float32 arithmetic faster on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Guides the layout of a packed weight, which then serves any number of rows.
TYPICAL_ROWS = 256


class PackedLinear(nn.Module):
    """A linear layer whose weight is laid out for its kernel once, instead of at every call."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        # GPT-2's Conv1D is a linear layer that stores its weight transposed.
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        self.out_features, self.in_features = weight.shape
        # Models read their layers' shapes and dtypes. This has both, and takes no memory.
        self.weight = weight.new_full((), math.nan).expand(weight.shape)
        self.bias = None if layer.bias is None else layer.bias.detach().clone()
        self._packed = self._pack(weight.detach().contiguous())

    def _pack(self, weight: Tensor) -> Any:
        raise NotImplementedError


class OneDnnLinear(PackedLinear):
    def _pack(self, weight: Tensor) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)

    def forward(self, hidden: Tensor) -> Any:
        linear = torch.ops.mkldnn._linear_pointwise.default
        return linear(hidden, self._packed, self.bias, "none", [], "")


class MklLinear(PackedLinear):
    def _pack(self, weight: Tensor) -> Any:
        return torch.ops.mkl._mkl_reorder_linear_weight(weight, TYPICAL_ROWS)

    def forward(self, hidden: Tensor) -> Any:
        # torch uses the packed weight only if it is told that it was packed for this many rows.
        rows = hidden.numel() // self.in_features
        linear = torch.ops.mkl._mkl_linear.default
        return linear(hidden, self._packed, self.weight, self.bias, rows)


class TanhGelu(nn.Module):
    """GELU's tanh form in four passes rather than eight, by (1 + tanh u) / 2 = sigmoid 2u."""

    SLOPE = 2 * math.sqrt(2 / math.pi)

    def __init__(self) -> None:
        super().__init__()
        self._slope = torch.tensor(self.SLOPE)

    def forward(self, hidden: Tensor) -> Tensor:
        gate = torch.addcmul(self._slope, hidden, hidden, value=0.044715 * self.SLOPE)
        return gate.mul_(hidden).sigmoid_().mul_(hidden)


class RmsNorm(nn.Module):
    """T5's norm, without the temporary that holds the squares."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight: Tensor = norm.weight.detach()
        self._epsilon = torch.tensor(norm.variance_epsilon)

    def forward(self, hidden: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        mean_square = torch.addcmul(self._epsilon, length, length, value=1 / hidden.shape[-1])
        return (hidden * mean_square.rsqrt_()).mul_(self.weight)


def is_linear(layer: nn.Module) -> bool:
    # A subclass may compute something else.
    return type(layer) in (nn.Linear, Conv1D)


def stand_in(layer: Any, packed_linear: type[PackedLinear] | None) -> nn.Module | None:
    if is_linear(layer):
        return packed_linear(layer) if packed_linear else None
    if type(layer).__name__ == "NewGELUActivation":
        return TanhGelu()
    return RmsNorm(layer) if type(layer).__name__ == "T5LayerNorm" else None
