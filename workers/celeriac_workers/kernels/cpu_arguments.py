"""Tensors as the C++ kernels take them. Shapes are checked here, and indexes by the kernels."""

import torch
from torch import Tensor

from celeriac_workers.kernels import library
from celeriac_workers.kernels.interface import Heads, Segments


def check_matrix(name: str, tensor: Tensor, *shape: int) -> None:
    """The kernels see only an address, so anything else would corrupt memory."""
    if not (
        tensor.shape == shape
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.is_contiguous()
    ):
        raise ValueError(
            f"{name} must be contiguous float32 on the CPU, of the shape {shape}. "
            f"Got {tensor.dtype} on {tensor.device}, of the shape {tuple(tensor.shape)}."
        )


def check_slots(slots: Tensor, rows: int) -> None:
    if not (
        slots.shape == (rows,)
        and slots.dtype is torch.int64
        and slots.is_cpu
        and slots.is_contiguous()
    ):
        raise ValueError(f"The slots must be {rows} contiguous int64 on the CPU.")


def cache_struct(cache: Tensor) -> library.KeysAndValues:
    halves, heads, slots, size = cache.shape
    half_stride, head_stride, slot_stride, feature_stride = cache.stride()
    if (halves, feature_stride, cache.dtype) != (2, 1, torch.float32) or not cache.is_cpu:
        raise ValueError("The cache must be float32 keys and values on the CPU, features last.")
    keys = cache.data_ptr()
    values = keys + half_stride * cache.itemsize
    return library.KeysAndValues(keys, values, heads, slots, size, head_stride, slot_stride)


def heads_struct(heads: Heads) -> library.Heads:
    bias, reach = None, 0
    if heads.bias is not None:
        bias, reach = heads.bias.data_ptr(), heads.bias.shape[-1] // 2
        check_matrix("The bias", heads.bias, heads.queries, 2 * reach + 1)
    if heads.window < 0:
        raise ValueError("The window can't be negative.")
    return library.Heads(heads.queries, heads.window, bias, reach, heads.scale, heads.is_causal)


def segments_struct(segments: Segments) -> library.Segments:
    queries, keys, slots = segments.query_starts, segments.key_starts, segments.slots
    if not (queries.is_cpu and keys.is_cpu and slots.is_cpu):
        raise ValueError("The segments must be on the CPU.")
    return library.Segments(
        queries.data_ptr(), keys.data_ptr(), slots.data_ptr(), queries.numel() - 1, slots.numel()
    )
