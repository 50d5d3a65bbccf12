"""The operations on the C++ kernels. Shapes are checked here, and indexes by the kernels."""

from ctypes import CDLL

import torch
from torch import Tensor
from torch.nn import functional

from celeriac_workers.kernels import library
from celeriac_workers.kernels.cpu_linear import Arena, PackedLinear, check_matrix, to_int16
from celeriac_workers.kernels.interface import Backend, Dense, Embedding, Heads, Linear, Segments


class CpuBackend(Backend):
    """Activations and the cache are float32. Weights are too, or else int16."""

    def __init__(self, kernels: CDLL, instruction_set: str, int16: bool) -> None:
        self.name = f"the {instruction_set} kernels, in {'int16' if int16 else 'float32'}"
        self._kernels = kernels
        self._int16 = int16
        self._arena = Arena()

    def linear(self, dense: Dense) -> Linear:
        return PackedLinear(dense, self._kernels, self._arena, self._int16)

    def embedding(self, weight: Tensor) -> Embedding:
        if not self._int16:
            table = weight.clone()  # The original may keep the checkpoint's whole file mapped.
            return lambda tokens: functional.embedding(tokens, table)
        integers, steps = to_int16(weight)
        return lambda tokens: functional.embedding(tokens, integers) * steps[tokens, None]

    def store(
        self, projected: Tensor, cache: Tensor, slots: Tensor, rotation: Tensor | None = None
    ) -> None:
        stored = _keys_and_values(cache)
        (rows, width), size = projected.shape, stored.head_size
        query_heads = max(0, width // size - 2 * stored.heads)
        check_matrix("The projection", projected, rows, (query_heads + 2 * stored.heads) * size)
        if rotation is not None:
            check_matrix("The rotation", rotation, rows, size - size % 2)
        if not (
            slots.shape == (rows,)
            and slots.dtype is torch.int64
            and slots.is_cpu
            and slots.is_contiguous()
        ):
            raise ValueError(f"The slots must be {rows} contiguous int64 on the CPU.")
        angles = None if rotation is None else rotation.data_ptr()
        if not self._kernels.store_in_cache(
            projected.data_ptr(), rows, query_heads, angles, stored, slots.data_ptr()
        ):
            raise IndexError(f"A slot is outside the cache, which has {stored.slots}.")

    def attend(self, projected: Tensor, cache: Tensor, segments: Segments, heads: Heads) -> Tensor:
        stored = _keys_and_values(cache)
        rows, width = projected.shape
        output_width = heads.queries * stored.head_size
        check_matrix("The projection", projected, rows, max(width, output_width))
        if heads.queries % stored.heads:
            raise ValueError(f"{heads.queries} heads can't share {stored.heads} in equal groups.")
        outputs = projected.new_empty(rows, output_width)
        if not self._kernels.attend(
            _heads(heads),
            projected.data_ptr(),
            rows,
            width,
            stored,
            _segments(segments),
            outputs.data_ptr(),
        ):
            raise IndexError("The segments don't fit the queries or the cache.")
        return outputs


def _keys_and_values(cache: Tensor) -> library.KeysAndValues:
    halves, heads, slots, size = cache.shape
    half_stride, head_stride, slot_stride, feature_stride = cache.stride()
    if (halves, feature_stride, cache.dtype) != (2, 1, torch.float32) or not cache.is_cpu:
        raise ValueError("The cache must be float32 keys and values on the CPU, features last.")
    keys = cache.data_ptr()
    values = keys + half_stride * cache.itemsize
    return library.KeysAndValues(keys, values, heads, slots, size, head_stride, slot_stride)


def _heads(heads: Heads) -> library.Heads:
    bias, reach = None, 0
    if heads.bias is not None:
        bias, reach = heads.bias.data_ptr(), heads.bias.shape[-1] // 2
        check_matrix("The bias", heads.bias, heads.queries, 2 * reach + 1)
    if heads.window < 0:
        raise ValueError("The window can't be negative.")
    return library.Heads(heads.queries, heads.window, bias, reach, heads.scale, heads.is_causal)


def _segments(segments: Segments) -> library.Segments:
    queries, keys, slots = segments.query_starts, segments.key_starts, segments.slots
    if not (queries.is_cpu and keys.is_cpu and slots.is_cpu):
        raise ValueError("The segments must be on the CPU.")
    return library.Segments(
        queries.data_ptr(), keys.data_ptr(), slots.data_ptr(), queries.numel() - 1, slots.numel()
    )
