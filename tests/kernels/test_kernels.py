"""Each operation against torch, on every instruction set that this machine has."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from celeriac_workers.kernels import build, library
from celeriac_workers.kernels.cpu import CpuBackend
from celeriac_workers.kernels.interface import Dense, Heads, Norm, Segments
from celeriac_workers.kernels.portable import TorchBackend
from tests.kernels.cases import (
    ACTIVATE,
    check_attention,
    check_decoder,
    check_linear,
    check_store,
    decoder_case,
    seeded,
)
from tests.runtimes.text_fixtures import one_thread  # noqa: F401

SEEDS = range(60)
CPU = torch.device("cpu")
on_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the kernels are for x86-64"
)


def cpu_backend(name, int16=False):
    return CpuBackend(library.load(name), name, int16)


@pytest.fixture(params=library.available())
def name(request):
    return request.param


@pytest.fixture(params=["torch", *library.available()])
def backend(request):
    return TorchBackend() if request.param == "torch" else cpu_backend(request.param)


@on_x86
def test_every_instruction_set_that_this_cpu_has_is_built_and_no_other_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"amx": "amx_int8", "avx512_vnni": "avx512_vnni", "avx512": "avx512bw", "avx2": "avx2"}

    assert library.available() == [name for name, flag in needs.items() if flag in flags]


@on_x86
def test_a_library_that_lacks_a_kernel_is_named_as_old(tmp_path):
    command = ["c++", "-shared", "-x", "c++", "-", "-o", tmp_path / "avx2.so"]
    subprocess.run(command, input=b"", check=True)

    with pytest.raises(OSError, match="built by an older version"):
        library.load("avx2", tmp_path)


def test_linear_layers_in_float32(backend):
    for seed in SEEDS:
        check_linear(backend, seed, tolerance=1e-5)


def test_linear_layers_in_int16(name):
    for seed in SEEDS:
        check_linear(cpu_backend(name, int16=True), seed, tolerance=1e-3)


def test_int16_stays_precise_after_a_norm_with_a_few_huge_weights(name):
    seeded(0)
    gains = torch.full((512,), 0.05).index_fill_(0, torch.tensor([3, 70, 400]), 5)
    gains[9] = 0
    weight, hidden = torch.randn(300, 512), torch.randn(40, 512)
    dense = Dense(weight, norm_before=Norm(gains, None, 1e-6, subtracts_mean=False))
    layer = cpu_backend(name, int16=True).linear(dense)

    error = layer(hidden) - TorchBackend().linear(dense)(hidden)

    assert error.abs().mean() < 6e-4  # Rounded as they are, these inputs give over twice that.
    torch.testing.assert_close(layer.weight_rows(torch.arange(300)), weight, atol=1e-2, rtol=0)


def test_int16_sums_are_the_same_on_every_instruction_set(name):
    seeded(0)
    # With so few values that aren't zero, no order of adding can change a row's norm.
    hidden = torch.zeros(37, 333).scatter_(1, torch.randint(333, (37, 2)), torch.randn(37, 2))
    dense = Dense(torch.randn(70, 333))

    own, plainest = (cpu_backend(it, int16=True).linear(dense)(hidden) for it in (name, "avx2"))

    torch.testing.assert_close(own, plainest, atol=2e-6, rtol=0)


def test_attention(backend):
    for seed in SEEDS:
        check_attention(backend, seed)


def test_storing_keys_and_values(backend):
    for seed in SEEDS:
        check_store(backend, seed)


@pytest.mark.parametrize("activation", ACTIVATE)
def test_an_activation_is_right_over_its_whole_range(name, activation):
    values = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, -90, 90, 1e9])])[:, None]
    layer = cpu_backend(name).linear(Dense(torch.ones(1, 1), activation=activation))

    expected = ACTIVATE[activation](values.double()).float()
    torch.testing.assert_close(layer(values), expected, atol=3e-6, rtol=1e-6)


@pytest.mark.parametrize("width", [1, 2, 4099, 70_001])
def test_no_int16_sum_overflows_even_if_inputs_and_weights_are_parallel(name, width):
    rows = torch.ones(3, width) * torch.tensor([[1.0], [-1e6], [0]])
    layer = cpu_backend(name, int16=True).linear(Dense(rows))

    torch.testing.assert_close(layer(rows), rows @ rows.T, atol=0, rtol=1e-2)


@pytest.mark.parametrize("int16", [False, True])
def test_a_row_does_not_depend_on_its_neighbours_or_on_the_threads(name, int16):
    seeded(0)
    layer = cpu_backend(name, int16).linear(Dense(torch.randn(70, 2050), activation="gelu"))
    hidden = torch.randn(131, 2050)
    hidden[5, 9] = torch.nan
    alone = torch.cat([layer(row[None]) for row in hidden])

    torch.set_num_threads(3)
    together = layer(hidden)
    torch.set_num_threads(1)

    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)
    assert together.isnan().all(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("int16", [False, True])
def test_embeddings_give_the_rows_of_their_weight(name, int16):
    seeded(0)
    backend, weight = cpu_backend(name, int16), torch.randn(77, 35)
    tokens = torch.tensor([76, 0, 33, 33])

    for embed in (backend.embedding(weight), backend.linear(Dense(weight)).weight_rows):
        torch.testing.assert_close(embed(tokens), weight[tokens], atol=1e-4 * int16, rtol=0)


def test_a_sequence_may_be_longer_than_any_buffer(name):
    seeded(0)
    cache, queries = torch.randn(2, 1, 70_000, 8), torch.randn(13, 8)
    segments = Segments.of([1, 12], [np.arange(70_000)] * 2, CPU)

    mixed = cpu_backend(name).attend(queries, cache, segments, Heads(1, 1.0))

    expected = (queries.double() @ cache[0, 0].double().T).softmax(-1) @ cache[1, 0].double()
    torch.testing.assert_close(mixed, expected.float(), atol=1e-3, rtol=1e-3)


def test_what_would_corrupt_memory_is_refused(name):
    backend = cpu_backend(name)
    layer, cache = backend.linear(Dense(torch.ones(4, 6))), torch.ones(2, 2, 5, 4)

    def attend(counts, slots, heads=None, width=8):
        segments = Segments.of(counts, [np.array(slots)], CPU)
        backend.attend(torch.ones(2, width), cache, segments, heads or Heads(2, 1.0))

    mistakes = [
        lambda: layer(torch.ones(3, 5)),
        lambda: layer(torch.ones(3, 6).double()),
        lambda: layer(torch.ones(6, 3).T),
        lambda: layer(torch.ones(3, 6), torch.ones(2, 4)),
        lambda: backend.linear(Dense(torch.ones(4, 6), torch.ones(3))),
        lambda: backend.linear(Dense(torch.ones(5, 6), is_gated=True)),
        lambda: backend.linear(Dense(torch.ones(4, 6), norm_after=Norm(cache, None, 0, False))),
        lambda: backend.store(torch.ones(1, 16), cache, torch.tensor([5])),
        lambda: backend.store(torch.ones(1, 12), cache, torch.tensor([0])),
        lambda: backend.store(torch.ones(2, 16), cache, torch.tensor([0])),
        lambda: backend.store(torch.ones(1, 16), cache, torch.tensor([0]), torch.ones(1, 2)),
        lambda: backend.store(torch.ones(1, 16), cache.half(), torch.tensor([0])),
        lambda: attend([2], [0, -1]),
        lambda: attend([3], [0, 1, 2]),
        lambda: attend([2], []),
        lambda: attend([2], [0], Heads(2, 1.0, is_causal=True)),
        lambda: attend([2], [0], Heads(3, 1.0), width=12),
        lambda: attend([2], [0], Heads(2, 1.0, bias=torch.ones(1, 3))),
        lambda: attend([2], [0], width=4),
    ]
    attend([2], [0, 4])
    for mistake in mistakes:
        with pytest.raises((ValueError, IndexError), match=r"must|can't|needs|outside|fit"):
            mistake()


@pytest.mark.parametrize("int16", [False, True])
def test_a_decoder_in_one_call_gives_the_bits_of_a_call_for_each_operation(name, int16):
    for seed in range(20):
        check_decoder(cpu_backend(name, int16), seed)


def test_a_decoder_refuses_what_would_corrupt_memory(name):
    backend = cpu_backend(name)
    layers, hidden, places, cache = decoder_case(backend, 1)
    run, layer = backend.decoder(layers), layers[0]
    own, cross, dense = layer.attention, layer.cross_attention, layer.feed_forward
    turning = backend.decoder([replace(layer, attention=replace(own, rotates=True))])
    beyond = replace(places.cross, slots=places.cross.slots + 1)

    def changed(**members):
        backend.decoder([replace(layer, **members)])

    mistakes = [
        lambda: run(hidden[:, 1:].contiguous(), places, cache),
        lambda: run(hidden, places, cache[1:]),
        lambda: run(hidden, places, [it[..., 1:] for it in cache]),
        lambda: run(hidden, places._replace(slots=places.slots[1:]), cache),
        lambda: run(hidden, places._replace(slots=places.slots + 89), cache),
        lambda: run(hidden, places._replace(cross=beyond), cache),
        lambda: turning(hidden, places._replace(rotation=torch.ones(len(hidden), 2)), cache[:1]),
        lambda: changed(attention=cross),
        lambda: changed(attention=replace(own, output=dense.expand)),
        lambda: changed(cross_attention=replace(cross, heads=Heads(18, 1.0))),
        lambda: changed(feed_forward=replace(dense, contract=own.output)),
    ]
    run(hidden, places, cache)
    for mistake in mistakes:
        with pytest.raises((ValueError, IndexError), match=r"must|fit"):
            mistake()


SANITIZED = """
import pathlib, sys, torch
from celeriac_workers.kernels import cpu_linear, library
from celeriac_workers.kernels.cpu import CpuBackend
from tests.kernels import cases

# The sanitizer guards the ends of the heap's blocks, and knows nothing of the arena's.
cpu_linear.Arena.copy_of = lambda _, it: it.clone(memory_format=torch.contiguous_format)
folder, name = pathlib.Path(sys.argv[1]), sys.argv[2]
kernels = library.load(name, folder)
assert kernels.is_supported()
for seed in range(30):
    cases.check_linear(CpuBackend(kernels, name, False), seed, 1e-5)
    cases.check_linear(CpuBackend(kernels, name, True), seed, 1e-3)
    cases.check_attention(CpuBackend(kernels, name, False), seed)
    cases.check_store(CpuBackend(kernels, name, False), seed)
    cases.check_decoder(CpuBackend(kernels, name, seed % 3 == 0), seed)
print("clean", flush=True)

layer = CpuBackend(kernels, name, False).linear(cases.Dense(torch.ones(64, 64)))
one_row, outputs = torch.ones(1, 64), torch.ones(2, 64)
kernels.linear(layer.struct, one_row.data_ptr(), 2, False, outputs.data_ptr())
"""


@on_x86
def test_the_kernels_are_clean_under_address_sanitizer_which_does_catch_an_overrun(tmp_path):
    # It can't see what AMX's instructions read.
    name = next(it for it in library.available() if it != "amx")
    build.compile_for(name, tmp_path, ["-fsanitize=address", "-O1"])
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={it}"], text=True).strip()
        for it in ("libasan.so", "libstdc++.so")
    ]
    sanitizing = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}

    ran = subprocess.run(
        [sys.executable, "-c", SANITIZED, tmp_path, name],
        env=os.environ | sanitizing | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )

    assert ran.stdout == "clean\n", ran.stderr
    assert "heap-buffer-overflow" in ran.stderr


INTERPRETED = """
from celeriac_workers.kernels.gpu import TritonBackend
from tests.kernels.cases import check_attention

for seed in range(18):
    check_attention(TritonBackend(), seed)
"""


@on_x86
def test_the_triton_kernel_in_its_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}

    subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, check=True)
