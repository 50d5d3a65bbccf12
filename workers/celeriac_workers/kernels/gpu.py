"""Attention as a Triton kernel that reads the cache in place. The other operations are torch's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from celeriac_workers.kernels.interface import Heads, Segments
from celeriac_workers.kernels.portable import TorchBackend

# The least that Triton's matrix product takes in any dimension.
SMALLEST_BLOCK = 16
# A block of queries, of keys or of values takes at most this much of the GPU's shared memory.
BLOCK_BYTES = 16 * 1024
LARGEST_BLOCK = 64


class TritonBackend(TorchBackend):
    name = "torch's operators and the Triton attention kernel"

    def attend(self, projected: Tensor, cache: Tensor, segments: Segments, heads: Heads) -> Tensor:
        _, key_heads, _, size = cache.shape
        group = heads.queries // key_heads
        features = max(SMALLEST_BLOCK, triton.next_power_of_2(size))
        block = max(SMALLEST_BLOCK, min(LARGEST_BLOCK, BLOCK_BYTES // (features * cache.itemsize)))
        most_rows = segments.max_queries * group
        rows = SMALLEST_BLOCK if most_rows <= SMALLEST_BLOCK else block
        outputs = projected.new_empty(len(projected), heads.queries * size)
        grid = (len(segments.query_starts) - 1, key_heads, triton.cdiv(most_rows, rows))
        _attend[grid](
            projected,
            projected.stride(0),
            cache,
            *cache.stride()[:3],
            segments.query_starts,
            segments.key_starts,
            segments.slots,
            outputs,
            outputs.stride(0),
            heads.scale,
            heads.bias,
            REACH=0 if heads.bias is None else heads.bias.shape[1] // 2,
            IS_CAUSAL=heads.is_causal,
            WINDOW=heads.window if heads.is_causal else 0,
            GROUP=group,
            SIZE=size,
            FEATURES=features,
            ROWS=rows,
            KEYS=block,
            # The default would round float32 to 10 bits.
            PRECISION="ieee" if cache.dtype == torch.float32 else None,
        )
        return outputs


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    values_offset: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    slots: tl.tensor,
    outputs: tl.tensor,
    output_stride: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    REACH: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One block of a segment's rows. A row is a query and one of the heads that share its keys."""
    segment, key_head, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    first_query, first_key = tl.load(query_starts + segment), tl.load(key_starts + segment)
    query_count = tl.load(query_starts + segment + 1) - first_query
    key_count = tl.load(key_starts + segment + 1) - first_key
    if first_row >= query_count * GROUP:
        return

    row, feature = first_row + tl.arange(0, ROWS), tl.arange(0, FEATURES)[None, :]
    query, head = row // GROUP, key_head * GROUP + row % GROUP
    is_real = (query < query_count)[:, None] & (feature < SIZE)
    token, column = (first_query + query)[:, None], head[:, None] * SIZE + feature
    asked = tl.load(queries + token * query_stride + column, is_real, 0.0)
    position = key_count - query_count + tl.minimum(query, query_count - 1)

    start = tl.maximum(tl.min(position) - WINDOW + 1, 0) if WINDOW else key_count * 0
    end = tl.max(position) + 1 if IS_CAUSAL else key_count
    # A running softmax: sums so far are scaled down whenever a larger score turns up. The start
    # is finite, since a row may see none of the first block's keys.
    largest = tl.full([ROWS], -1e30, tl.float32)
    total, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, FEATURES], tl.float32)
    while start < end:
        key = start + tl.arange(0, KEYS)
        slot = tl.load(slots + first_key + key, key < end, 0)
        stored = cache + key_head.to(tl.int64) * head_stride + slot[:, None] * slot_stride + feature
        is_stored = (key < end)[:, None] & (feature < SIZE)
        keys = tl.load(stored, is_stored, 0.0)
        values = tl.load(stored + values_offset, is_stored, 0.0)

        scores = tl.dot(asked, tl.trans(keys), input_precision=PRECISION) * scale
        distance = key[None, :] - position[:, None]
        if bias is not None:
            nearest = tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + nearest)
        is_seen = distance <= 0 if IS_CAUSAL else (key < end)[None, :]
        if WINDOW:
            is_seen &= distance > -WINDOW
        scores = tl.where(is_seen, scores, -float("inf"))

        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - largest[:, None]), tl.exp(before - largest)
        total = total * decay + tl.sum(weights, 1)
        added = tl.dot(weights.to(values.dtype), values, input_precision=PRECISION)
        mixed = mixed * decay[:, None] + added
        start += KEYS

    tl.store(outputs + token * output_stride + column, mixed / total[:, None], is_real)
