"""The operations in plain torch, for any device and dtype."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from celeriac_workers.kernels.interface import (
    Activation,
    Backend,
    Dense,
    Embedding,
    Heads,
    Linear,
    Norm,
    Segments,
)

_ACTIVATE: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda hidden: hidden,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
# Not cuDNN's kernel, which builds a plan for each new shape: here, at every step.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def normalize(norm: Norm | None, hidden: Tensor) -> Tensor:
    if norm is None:
        return hidden
    width = norm.weight.shape
    if norm.subtracts_mean:
        return functional.layer_norm(hidden, width, norm.weight, norm.bias, norm.epsilon)
    return functional.rms_norm(hidden, width, norm.weight.to(hidden.dtype), norm.epsilon)


class TorchLinear(Linear):
    def __init__(self, dense: Dense) -> None:
        self._dense = dense

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        dense = self._dense
        # In float16, T5 keeps some of its layers in float32.
        inputs = normalize(dense.norm_before, inputs).to(dense.weight.dtype)
        outputs = functional.linear(inputs, dense.weight, dense.bias)
        if dense.is_gated:
            gates, outputs = outputs.chunk(2, dim=1)
            outputs = _ACTIVATE[dense.activation](gates) * outputs
        else:
            outputs = _ACTIVATE[dense.activation](outputs)
        return normalize(dense.norm_after, outputs if residual is None else residual + outputs)

    def weight_rows(self, indexes: Tensor) -> Tensor:
        return functional.embedding(indexes, self._dense.weight)


class _Batch(NamedTuple):
    """Segments with equal counts of queries and similar counts of keys."""

    rows: Tensor
    """By segment and query."""
    slots: Tensor
    """By segment and key. A short one repeats its last, as another's slot might hold a NaN."""
    key_counts: Tensor


class TorchBackend(Backend):
    name = "torch's own operators"

    def __init__(self) -> None:
        # Every layer of a step has the same segments.
        self._batches: WeakKeyDictionary[Segments, list[_Batch]] = WeakKeyDictionary()

    def linear(self, dense: Dense) -> Linear:
        return TorchLinear(dense)

    def embedding(self, weight: Tensor) -> Embedding:
        return partial(functional.embedding, weight=weight)

    def store(
        self, projected: Tensor, cache: Tensor, slots: Tensor, rotation: Tensor | None = None
    ) -> None:
        _, key_heads, _, size = cache.shape
        by_head = projected.view(len(projected), -1, size)
        if rotation is not None:
            cosines, sines = rotation[:, None].chunk(2, dim=2)
            x, y = by_head[:, :-key_heads].chunk(2, dim=2)
            turned = (x * cosines - y * sines, y * cosines + x * sines)
            by_head[:, :-key_heads] = torch.cat(turned, dim=2)
        cache.flatten(0, 1).index_copy_(1, slots, by_head[:, -2 * key_heads :].transpose(0, 1))

    def attend(self, projected: Tensor, cache: Tensor, segments: Segments, heads: Heads) -> Tensor:
        queries = projected.unflatten(1, (-1, cache.shape[3]))[:, : heads.queries]
        mixed: Tensor = queries.new_zeros(queries.shape)
        if segments not in self._batches:
            self._batches[segments] = _batches_of(segments)
        with sdpa_kernel(_ATTENTION_KERNELS):
            for batch in self._batches[segments]:
                mixed[batch.rows] = _attend(queries[batch.rows], cache, batch, heads)
        return mixed.flatten(1)


def _batches_of(segments: Segments) -> list[_Batch]:
    query_counts, key_counts = segments.query_starts.diff(), segments.key_starts.diff()
    alike = defaultdict(list)
    for index, (queries, keys) in enumerate(torch.stack([query_counts, key_counts], 1).tolist()):
        if queries:
            alike[queries, keys.bit_length()].append(index)

    batches = []
    count_to = partial(torch.arange, device=segments.slots.device)
    for (queries, _), members in alike.items():
        counts = key_counts[members, None]
        keys = count_to(int(counts.max())).minimum(counts - 1)
        rows = segments.query_starts[members, None] + count_to(queries)
        slots = segments.slots[segments.key_starts[members, None] + keys]
        batches.append(_Batch(rows, slots, counts))
    return batches


def _attend(queries: Tensor, cache: Tensor, batch: _Batch, heads: Heads) -> Tensor:
    """`queries` and the result are by segment, query, head and feature."""
    count, query_count, _, size = queries.shape
    key_heads, key_count = cache.shape[1], batch.slots.shape[1]
    gathered = cache.index_select(2, batch.slots.flatten()).unflatten(2, batch.slots.shape)
    keys, values = gathered.transpose(1, 2)
    # The heads of a group count as further queries, so that their keys are copied only once.
    grouped = queries.transpose(1, 2).reshape(count, key_heads, -1, size)
    bias = _bias(batch, heads, queries.dtype).expand(-1, heads.queries, query_count, -1)
    mixed = functional.scaled_dot_product_attention(
        grouped, keys, values, bias.reshape(count, key_heads, -1, key_count), scale=heads.scale
    )
    return mixed.reshape(count, heads.queries, query_count, size).transpose(1, 2)


def _bias(batch: _Batch, heads: Heads, dtype: torch.dtype) -> Tensor:
    """By segment, head, query and key. A key that its query doesn't see gets minus infinity."""
    count_to = partial(torch.arange, device=batch.slots.device)
    keys = count_to(batch.slots.shape[1])
    positions = batch.key_counts + count_to(-batch.rows.shape[1], 0)
    distances = keys - positions[:, :, None]
    is_seen = distances <= 0 if heads.is_causal else keys < batch.key_counts[:, :, None]
    if heads.is_causal and heads.window:
        is_seen &= distances > -heads.window
    if heads.bias is None:
        return torch.where(is_seen[:, None], 0.0, -math.inf).to(dtype)
    reach = heads.bias.shape[1] // 2
    by_distance = heads.bias[:, distances.clamp(-reach, reach) + reach].transpose(0, 1)
    return torch.where(is_seen[:, None], by_distance, -math.inf).to(dtype)
