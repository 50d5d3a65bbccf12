"""A decoder's layers as one call of the C++ kernels, which leaves no Python between them."""

from collections.abc import Sequence
from ctypes import CDLL, pointer

from torch import Tensor

from celeriac_workers.kernels import library
from celeriac_workers.kernels.cpu_arguments import (
    cache_struct,
    check_matrix,
    check_slots,
    heads_struct,
    segments_struct,
)
from celeriac_workers.kernels.cpu_linear import PackedLinear
from celeriac_workers.kernels.interface import Attention, Layer, Linear, Places


class CompiledLayers:
    def __init__(self, layers: Sequence[Layer], kernels: CDLL) -> None:
        self._decode = kernels.decode
        self._layers = layers  # They own the memory that the structures point to.
        self._width = _packed(layers[0].attention.project).inputs
        self._structs = (library.Layer * len(layers))(*(_layer(it, self._width) for it in layers))
        self._cache_shapes = [_cache_shape(layer) for layer in layers]
        self._rotated_sizes = {
            size
            for layer, (_, size) in zip(layers, self._cache_shapes, strict=True)
            if layer.attention.rotates
        }

    def __call__(self, hidden: Tensor, places: Places, cache: Sequence[Tensor]) -> Tensor:
        rows, (slots, rotation, own, cross) = len(hidden), places
        check_matrix("The input", hidden, rows, self._width)
        check_slots(slots, rows)
        if rotation is not None:
            for size in self._rotated_sizes:
                check_matrix("The rotation", rotation, rows, size)
        stored = [cache_struct(it) for it in cache]
        if [(it.heads, it.head_size) for it in stored] != self._cache_shapes:
            raise ValueError("The cache must have the layers' heads of keys.")
        if not self._decode(
            self._structs,
            (library.KeysAndValues * len(stored))(*stored),
            len(stored),
            hidden.data_ptr(),
            rows,
            slots.data_ptr(),
            None if rotation is None else rotation.data_ptr(),
            segments_struct(own),
            cross and segments_struct(cross),
        ):
            raise IndexError("The slots or the segments don't fit the queries or the cache.")
        return hidden


def _packed(linear: Linear) -> PackedLinear:
    assert isinstance(linear, PackedLinear)
    return linear


def _cache_shape(layer: Layer) -> tuple[int, int]:
    """The number and the size of the heads of keys, which follow from the projections' widths."""
    own, cross = layer.attention, layer.cross_attention
    queries, projected = own.heads.queries, _packed(own.project).outputs
    size = _packed(own.output).inputs // queries
    key_heads = (projected // size - queries) // 2
    fits = key_heads > 0 and projected == (queries + 2 * key_heads) * size
    for it in filter(None, (own, cross)):
        fits = fits and it.heads.queries % key_heads == 0
        fits = fits and it.heads.queries * size == _packed(it.output).inputs
        fits = fits and it.heads.queries * size <= _packed(it.project).outputs
    if not fits:
        raise ValueError("A layer's projections don't fit its heads.")
    return key_heads, size


def _layer(layer: Layer, width: int) -> library.Layer:
    def pair(first: Linear, second: Linear) -> list[object]:
        if not _packed(first).inputs == _packed(second).outputs == width:
            raise ValueError(f"Each block must take and give {width} features.")
        return [pointer(_packed(it).struct) for it in (first, second)]

    def attention(it: Attention | None) -> library.Attention:
        if it is None:
            return library.Attention()
        return library.Attention(*pair(it.project, it.output), heads_struct(it.heads), it.rotates)

    expand, contract = layer.feed_forward.expand, layer.feed_forward.contract
    if _packed(expand).outputs != _packed(contract).inputs:
        raise ValueError("The layers of a feed-forward block must fit each other.")
    return library.Layer(
        attention(layer.attention), attention(layer.cross_attention), *pair(expand, contract)
    )
