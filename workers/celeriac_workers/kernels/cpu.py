"""The operations on the C++ kernels."""

from collections.abc import Sequence
from ctypes import CDLL

from torch import Tensor
from torch.nn import functional

from celeriac_workers.kernels.cpu_arguments import (
    cache_struct,
    check_matrix,
    check_slots,
    heads_struct,
    segments_struct,
)
from celeriac_workers.kernels.cpu_decoder import CompiledLayers
from celeriac_workers.kernels.cpu_linear import Arena, PackedLinear, to_int16
from celeriac_workers.kernels.interface import (
    Backend,
    DecoderLayers,
    Dense,
    Embedding,
    Heads,
    Layer,
    Linear,
    Segments,
)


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
        stored = cache_struct(cache)
        (rows, width), size = projected.shape, stored.head_size
        query_heads = max(0, width // size - 2 * stored.heads)
        check_matrix("The projection", projected, rows, (query_heads + 2 * stored.heads) * size)
        if rotation is not None:
            check_matrix("The rotation", rotation, rows, size)
        check_slots(slots, rows)
        angles = None if rotation is None else rotation.data_ptr()
        if not self._kernels.store_in_cache(
            projected.data_ptr(), rows, query_heads, angles, stored, slots.data_ptr()
        ):
            raise IndexError(f"A slot is outside the cache, which has {stored.slots}.")

    def attend(self, projected: Tensor, cache: Tensor, segments: Segments, heads: Heads) -> Tensor:
        stored = cache_struct(cache)
        rows, width = projected.shape
        output_width = heads.queries * stored.head_size
        check_matrix("The projection", projected, rows, max(width, output_width))
        if heads.queries % stored.heads:
            raise ValueError(f"{heads.queries} heads can't share {stored.heads} in equal groups.")
        outputs = projected.new_empty(rows, output_width)
        if not self._kernels.attend(
            heads_struct(heads),
            projected.data_ptr(),
            rows,
            width,
            stored,
            segments_struct(segments),
            outputs.data_ptr(),
        ):
            raise IndexError("The segments don't fit the queries or the cache.")
        return outputs

    def decoder(self, layers: Sequence[Layer]) -> DecoderLayers:
        # The kernels have no norm for each head, so torch must run between them.
        if any(layer.attention.normalize_heads for layer in layers):
            return super().decoder(layers)
        return CompiledLayers(layers, self._kernels)
