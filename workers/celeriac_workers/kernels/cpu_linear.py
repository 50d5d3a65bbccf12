"""Linear layers whose weights are laid out once for the C++ kernel. csrc/tile.h has the layout."""

import math
import mmap
from contextlib import suppress
from ctypes import CDLL

import torch
from torch import Tensor
from torch.nn.functional import pad

from celeriac_workers.kernels import library
from celeriac_workers.kernels.cpu_arguments import check_matrix
from celeriac_workers.kernels.interface import ACTIVATIONS, Dense, Linear, Norm

PANEL_VECTORS = 2
WORD_BYTES = 4
INT16_MAX = 2**15 - 1
SMALLEST_STEP = 1e-30  # For a row of zeros.
# A norm's weights only hint at the sizes of its outputs, so a smaller gain may be a loss.
LEAST_BALANCING_GAIN = 2
MOST_BALANCING_SCALE = 16


class Arena:
    """Memory for a model's weights, end to end and on huge pages, which are faster to stream."""

    REGION_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy_of(self, tensor: Tensor) -> Tensor:
        if len(self._free) < tensor.nbytes:
            # Pages cost nothing until they are written, and go back with the last tensor.
            region = mmap.mmap(-1, max(self.REGION_BYTES, tensor.nbytes), mmap.MAP_PRIVATE)
            with suppress(OSError):  # This Linux has no huge pages.
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[: tensor.nbytes], self._free[tensor.nbytes :]
        return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def max_norm(width: int) -> float:
    """The longest that a row may be before rounding, for every dot product to fit in 32 bits."""
    return math.isqrt(2**31 - 1) - math.sqrt(width)


def to_int16(weight: Tensor, longest: float = math.inf) -> tuple[Tensor, Tensor]:
    """Gives the integers, and the value of one step for each row."""
    steps = torch.maximum(weight.abs().amax(1) / INT16_MAX, weight.norm(dim=1) / longest)
    steps = steps.clamp_(min=SMALLEST_STEP)
    return (weight / steps[:, None]).round_().short(), steps


def balancing_scales(weight: Tensor, norm: Norm | None) -> Tensor | None:
    """For each input, a factor to move from the weight to the norm before it. None if of no use.

    Rounding errors grow with the product of a row's length and its input's. That is least when
    each input is as large as its column, whereas T5's last norm makes a few 100 times the rest.
    """
    if norm is None:
        return None
    check_matrix("A norm's weight", norm.weight, weight.shape[1])
    inputs = norm.weight.abs() if norm.bias is None else norm.weight.hypot(norm.bias)
    columns = weight.norm(dim=0)
    if not inputs.norm() * columns.norm() > LEAST_BALANCING_GAIN * inputs.dot(columns) > 0:
        return None
    scales: Tensor = (columns / columns.mean() / (inputs / inputs.mean())).sqrt().nan_to_num(1)
    return scales.clamp(1 / MOST_BALANCING_SCALE, MOST_BALANCING_SCALE)


def _scaled(norm: Norm, scales: Tensor) -> Norm:
    bias = None if norm.bias is None else norm.bias * scales
    return norm._replace(weight=norm.weight * scales, bias=bias)


class PackedLinear(Linear):
    def __init__(self, dense: Dense, kernels: CDLL, arena: Arena, int16: bool) -> None:
        self._run = kernels.linear
        self._lanes: int = kernels.lanes()
        self._splits_bytes = int16 and kernels.splits_bytes()
        self._is_gated = dense.is_gated
        self._addressed: list[Tensor] = []
        rows, self.inputs = dense.weight.shape
        if dense.is_gated and rows % 2:
            raise ValueError(f"A gated layer needs an even number of rows, not {rows}.")
        self.outputs = rows // 2 if dense.is_gated else rows

        weight, norm_before, self._steps = dense.weight.float(), dense.norm_before, None
        self._scales = balancing_scales(weight, norm_before) if int16 else None
        if norm_before and self._scales is not None:
            weight, norm_before = weight / self._scales, _scaled(norm_before, self._scales)
        if int16:
            weight, self._steps = to_int16(weight, max_norm(self.inputs))
        self._dtype = weight.dtype
        self._panels = arena.copy_of(self._as_panels(weight))
        bias = torch.zeros(rows) if dense.bias is None else dense.bias
        self.struct = library.Linear(
            panels=self._panels.data_ptr(),
            bias=self._address_by_column(bias, rows),
            steps=None if self._steps is None else self._address_by_column(self._steps, rows),
            inputs=self.inputs,
            outputs=self.outputs,
            depth=self._panels.shape[1] // self._lanes,
            activation=ACTIVATIONS.index(dense.activation),
            norm_before=self._norm(norm_before, self.inputs),
            norm_after=self._norm(dense.norm_after, self.outputs),
            max_norm=max_norm(self.inputs),
            is_gated=dense.is_gated,
        )

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = inputs.shape[0]
        check_matrix("The input", inputs, rows, self.inputs)
        if residual is None:
            outputs = inputs.new_empty(rows, self.outputs)
        else:
            check_matrix("The residual", outputs := residual, rows, self.outputs)
        self._run(self.struct, inputs.data_ptr(), rows, residual is not None, outputs.data_ptr())
        return outputs

    def weight_rows(self, indexes: Tensor) -> Tensor:
        columns = PANEL_VECTORS * self._lanes
        words = self._panels[indexes // columns, :, indexes % columns].contiguous()
        if self._splits_bytes:
            words = words.view(torch.uint8).view(len(words), -1, 2, self._lanes * WORD_BYTES)
            words = words.flip(2).transpose(2, 3).flatten(1)
        rows = words.view(self._dtype)[:, : self.inputs]
        if self._steps is None:
            return rows.contiguous()
        rows = rows * self._steps[indexes, None]
        return rows if self._scales is None else rows * self._scales

    def _by_column(self, matrix: Tensor) -> Tensor:
        """Its rows, padded to whole panels. In a gated layer's, each half gives one vector."""
        parts = matrix.unflatten(0, (2 if self._is_gated else 1, -1))
        per_panel = PANEL_VECTORS * self._lanes // len(parts)
        padded = pad(parts, (0, 0, 0, -self.outputs % per_panel))
        return (
            padded.reshape(len(parts), -1, per_panel, matrix.shape[1]).transpose(0, 1).flatten(0, 2)
        )

    def _as_panels(self, weight: Tensor) -> Tensor:
        """By panel, word and column."""
        # A vector of floats, or a pair of vectors of int16.
        unit = self._lanes * (1 if self._steps is None else WORD_BYTES)
        padded = pad(self._by_column(weight), (0, -self.inputs % unit)).contiguous()
        if self._splits_bytes:
            pairs = padded.unflatten(1, (-1, unit))
            padded = torch.stack([(pairs >> 8).byte(), pairs.byte()], 2).flatten(1)
        words = padded.view(torch.int32)
        return words.view(-1, PANEL_VECTORS * self._lanes, words.shape[1]).transpose(1, 2)

    def _address_by_column(self, vector: Tensor, rows: int) -> int:
        check_matrix("The bias", vector, rows)
        by_column = self._by_column(vector[:, None]).flatten()
        return self._address(by_column, len(by_column))

    def _norm(self, norm: Norm | None, width: int) -> library.Norm:
        if norm is None:
            return library.Norm()
        bias = None if norm.bias is None else self._address(norm.bias, width)
        return library.Norm(
            self._address(norm.weight, width), bias, norm.epsilon, norm.subtracts_mean
        )

    def _address(self, vector: Tensor, length: int) -> int:
        """Of a copy, which lives as long as this layer and keeps no checkpoint's file mapped."""
        self._addressed.append(vector.clone())
        check_matrix("A norm's weight or bias", self._addressed[-1], length)
        return self._addressed[-1].data_ptr()
