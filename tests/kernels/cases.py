"""Seeded inputs of odd shapes, and what plain torch makes of them in float64."""

import math
import random

import numpy as np
import torch
from torch.nn import functional

from celeriac_workers.kernels.interface import (
    ACTIVATIONS,
    Attention,
    Backend,
    Dense,
    FeedForward,
    Heads,
    Layer,
    Norm,
    Places,
    Segments,
)

ACTIVATE = {
    "none": lambda it: it,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda it: functional.gelu(it, approximate="tanh"),
    "silu": functional.silu,
}


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def linear_case(seed):
    """A layer, its input, any residual, and the right output."""
    chance = seeded(seed)
    rows = chance.choice([1, 2, 5, 7, 12, 13, 31, 200])
    inputs, outputs = (chance.choice([3, 8, 17, 33, 64, 95, 1031]) for _ in range(2))
    is_gated = chance.random() < 0.3

    def norm(width):
        kind = chance.choice([None, "rms", "layer"])
        bias = torch.randn(width) if kind == "layer" and chance.random() < 0.7 else None
        return kind and Norm(torch.randn(width), bias, 1e-5, kind == "layer")

    weight = torch.randn(outputs * (1 + is_gated), inputs) / math.sqrt(inputs)
    bias = torch.randn(len(weight)) if chance.random() < 0.5 else None
    activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
    norm_after = norm(outputs) if outputs > 8 else None  # Of fewer values, it magnifies rounding.
    dense = Dense(weight, bias, activation, is_gated, norm(inputs), norm_after)
    hidden = torch.randn(rows, inputs) * 3 + 1
    residual = torch.randn(rows, outputs) if chance.random() < 0.5 else None

    result = normalized(dense.norm_before, hidden.double()) @ weight.double().T
    result += 0 if bias is None else bias
    activated = ACTIVATE[activation](result[:, :outputs])
    result = activated * result[:, outputs:] if is_gated else activated
    result += 0 if residual is None else residual
    return dense, hidden, residual, normalized(dense.norm_after, result).float()


def normalized(norm, hidden):
    if norm is None:
        return hidden
    if norm.subtracts_mean:
        hidden = hidden - hidden.mean(1, keepdim=True)
    scaled = hidden / (hidden.square().mean(1, keepdim=True) + norm.epsilon).sqrt() * norm.weight
    return scaled if norm.bias is None else scaled + norm.bias


def attention_case(seed, device="cpu", dtype=torch.float32):
    """The arguments of `attend`, and the right output."""
    chance = seeded(seed)
    size, key_heads, group = chance.choice([6, 16, 40, 64, 80]), *chance.choices([1, 2, 3], k=2)
    count, is_causal = key_heads * group, seed % 3 > 0
    window = chance.choice([0, 0, 1, 5, 40]) if is_causal else 0
    bias = torch.randn(count, chance.choice([3, 41])) if seed % 2 else None
    query_counts = [1, *chance.choices([0, 1, 1, 4, 9, 10, 13, 45], k=chance.randint(0, 4))]
    key_counts = [
        (queries if is_causal else 1) + chance.choice([0, 1, 6, 31, 100])
        for queries in query_counts
    ]
    order = torch.randperm(sum(key_counts) + 7)
    tables = [it.numpy() for it in order[:-7].split(key_counts)]
    cache = torch.randn(2, key_heads, len(order), size).to(dtype)
    cache[:, :, order[-7:]] = math.nan  # No segment may touch these.
    projected = torch.randn(sum(query_counts), (count + chance.choice([0, 2])) * size).to(dtype)

    expected = []
    for rows, slots in zip(projected.split(query_counts), tables, strict=True):
        queries = rows[:, : count * size].unflatten(1, (count, size)).transpose(0, 1).double()
        keys, values = cache[:, :, slots].repeat_interleave(group, 1).double()
        scores = queries @ keys.mT * 0.3
        distances = torch.arange(len(slots)) - torch.arange(-len(rows), 0)[:, None] - len(slots)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores += bias[:, distances.clamp(-reach, reach) + reach]
        if is_causal:
            scores[:, (distances > 0) | (distances <= -(window or math.inf))] = -math.inf
        expected.append((scores.softmax(-1) @ values).transpose(0, 1).flatten(1))

    heads = Heads(count, 0.3, is_causal, window, None if bias is None else bias.to(device))
    segments = Segments.of(query_counts, tables, torch.device(device))
    return (projected.to(device), cache.to(device), segments, heads), torch.cat(expected).float()


def store_case(seed):
    """The arguments of `store`, and the projection and the cache as they should be afterwards."""
    chance = seeded(seed)
    rows, size = chance.choice([1, 3, 20]), chance.choice([2, 6, 34, 64])
    query_heads, key_heads = chance.choice([0, 1, 6]), chance.choice([1, 3])
    by_head = torch.randn(rows, query_heads + 2 * key_heads, size)
    cache, slots = torch.randn(2, key_heads, 29, size), torch.randperm(29)[:rows]
    arguments = [by_head.flatten(1).clone(), cache.clone(), slots]

    if seed % 2:
        angles = torch.randn(rows, size // 2)
        arguments.append(torch.cat([angles.cos(), angles.sin()], 1))
        points = torch.complex(*by_head[:, :-key_heads].chunk(2, 2)) * (1j * angles[:, None]).exp()
        by_head[:, :-key_heads] = torch.cat([points.real, points.imag], 2)
    for row, slot in enumerate(slots):
        cache[:, :, slot] = by_head[row, query_heads:].view(2, key_heads, size)
    return arguments, by_head.flatten(1), cache


def decoder_case(backend, seed):
    """Layers, and the input, places and cache of a step through them."""
    chance = seeded(seed)
    width, size = chance.choice([12, 33]), chance.choice([6, 16])
    key_heads, group = chance.choices([1, 3], k=2)
    queries, has_cross = key_heads * group, seed % 2

    def linear(outputs, inputs, **fused):
        return backend.linear(Dense(torch.randn(outputs, inputs) / math.sqrt(inputs), **fused))

    def attention(projected, is_causal):
        project, output = linear(projected * size, width), linear(width, queries * size)
        rotates = is_causal and chance.random() < 0.5
        return Attention(project, output, Heads(queries, 0.3, is_causal), rotates)

    layers = [
        Layer(
            attention(queries + 2 * key_heads, is_causal=True),
            FeedForward(linear(70, width, activation="silu", is_gated=True), linear(width, 35)),
            attention(queries, is_causal=False) if has_cross else None,
        )
        for _ in range(3)
    ]
    counts = chance.choices([1, 1, 4, 13], k=chance.randint(1, 4))
    tables = [20 * index + np.arange(count + 5) for index, count in enumerate(counts)]
    slots = torch.from_numpy(np.concatenate([table[5:] for table in tables]))
    own = Segments.of(counts, tables, slots.device)
    cross = Segments.of([len(slots)], [np.arange(80, 89)], slots.device) if has_cross else None
    places = Places(slots, torch.rand(len(slots), size), own, cross)
    cache = [torch.randn(2, key_heads, 89, size) for _ in layers]
    return layers, torch.randn(len(slots), width), places, cache


def check_decoder(backend, seed):
    layers, hidden, places, cache = decoder_case(backend, seed)
    expected_cache = [it.clone() for it in cache]
    expected = Backend.decoder(backend, layers)(hidden.clone(), places, expected_cache)

    actual = backend.decoder(layers)(hidden, places, cache)

    torch.testing.assert_close([actual, cache], [expected, expected_cache], rtol=0, atol=0)


def check_linear(backend, seed, tolerance):
    dense, hidden, residual, expected = linear_case(seed)
    error = (backend.linear(dense)(hidden, residual) - expected).abs().max()
    assert error <= tolerance * expected.abs().max(), seed


def check_attention(backend, seed, device="cpu", dtype=torch.float32, tolerance=2e-5):
    arguments, expected = attention_case(seed, device, dtype)
    mixed = backend.attend(*arguments).float().cpu()
    np.testing.assert_allclose(mixed, expected, atol=tolerance, err_msg=f"seed {seed}")


def check_store(backend, seed):
    arguments, projected, cache = store_case(seed)
    backend.store(*arguments)
    torch.testing.assert_close(arguments[:2], [projected, cache])
