"""This machine's peak arithmetic and memory bandwidth, and the share that the CPU kernels reach.

A linear layer is limited by arithmetic on a prompt, and by reading its weights on a few rows.
A multiply-add counts as two operations. `limits.cpp` has the loops that find the limits.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.report import Report
from celeriac_workers.kernels import library
from celeriac_workers.kernels.cpu import CpuBackend
from celeriac_workers.kernels.cpu_linear import Arena
from celeriac_workers.kernels.interface import Dense

INPUTS, OUTPUTS = 768, 3072
PROMPT_ROWS, DECODING_ROWS = 512, (1, 16)
UNCACHED_BYTES = 512 * 2**20
READ_STREAMS = (1, 2, 4, 8)
ARITHMETIC_REPEATS, MEMORY_REPEATS = 20, 5


def compile_limits():
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("limits.cpp"), f"{folder}/limits.so"
        subprocess.run([*compiler, *flags, source, "-o", built], check=True)
        limits = ctypes.CDLL(built)  # It shares torch's OpenMP threads, as the kernels do.
    limits.int16_instructions.restype = ctypes.c_char_p
    limits.read_memory.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    for loop in (limits.multiply_float32, limits.multiply_int16, limits.read_memory):
        loop.restype = ctypes.c_int64
    return limits


def best_rates(calls, repeats):
    """The calls take turns, and each returns its amount of work. Gives billions a second."""
    best = dict.fromkeys(calls, 0.0)
    for _ in range(repeats):
        for name, call in calls.items():
            started = time.perf_counter()
            work = call()
            best[name] = max(best[name], work / (time.perf_counter() - started) / 1e9)
    return best


def run_layers(layers, inputs, work_per_layer):
    for layer in layers:
        layer(inputs)
    return work_per_layer * len(layers)


def measure_arithmetic(report, limits, layers):
    inputs, operations = torch.randn(PROMPT_ROWS, INPUTS), 2 * PROMPT_ROWS * INPUTS * OUTPUTS
    for dtype, name, peak in (
        (torch.float32, "float32", limits.multiply_float32),
        (torch.int16, "int16", limits.multiply_int16),
    ):
        kernel = partial(run_layers, layers[dtype][:1], inputs, operations)
        rates = best_rates({"peak": peak, "kernel": kernel}, ARITHMETIC_REPEATS)
        report.figure(f"peak {name}, G operations/s", f"{rates['peak']:.1f}")
        share = f"{rates['kernel']:.1f}, or {rates['kernel'] / rates['peak']:.0%}"
        report.figure(f"  linear in {name} on {PROMPT_ROWS} rows", share)


def measure_memory(report, limits, layers, buffer):
    reads = {
        streams: partial(limits.read_memory, buffer.data_ptr(), buffer.nbytes, streams)
        for streams in READ_STREAMS
    }
    kernels = {
        f"linear in {str(dtype).removeprefix('torch.')} on {rows} row{'s' * (rows > 1)}": partial(
            run_layers, layers[dtype], torch.randn(rows, INPUTS), weight_bytes(dtype)
        )
        for dtype in layers
        for rows in DECODING_ROWS
    }
    rates = best_rates(reads | kernels, MEMORY_REPEATS)
    bandwidth = max(rates[streams] for streams in reads)
    report.figure(f"reading {buffer.nbytes >> 20} MiB, GB/s", f"{bandwidth:.1f}")
    for name in kernels:
        report.figure(f"  {name}", f"{rates[name]:.1f}, or {rates[name] / bandwidth:.0%}")


def weight_bytes(dtype):
    return INPUTS * OUTPUTS * dtype.itemsize


def uncached_layers(instruction_set, dtype):
    """Copies of one layer, whose weights together are far larger than the caches."""
    backend = CpuBackend(library.load(instruction_set), instruction_set, dtype is torch.int16)
    dense = Dense(torch.randn(OUTPUTS, INPUTS))
    return [backend.linear(dense) for _ in range(UNCACHED_BYTES // weight_bytes(dtype))]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not (available := library.available()):
        sys.exit("The CPU kernels need x86-64 Linux with AVX2. `make kernels` builds them.")
    instruction_set, limits, all_threads = available[0], compile_limits(), torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads would slow the packing of weights.
    layers = {it: uncached_layers(instruction_set, it) for it in (torch.float32, torch.int16)}
    # On huge pages, like the weights.
    buffer = Arena().copy_of(torch.ones(1, dtype=torch.uint8).expand(UNCACHED_BYTES))

    with Report() as report:
        report.figure("kernels", f"{instruction_set}, on layers of {INPUTS} by {OUTPUTS}")
        loop = f"{limits.int16_instructions().decode()} on {limits.vector_bits()} bits"
        if instruction_set == "amx":
            loop += ". The kernels use AMX and this loop doesn't, so they can exceed 100%."
        report.figure("the loop for peak int16", loop)
        for threads in sorted({1, all_threads}):
            torch.set_num_threads(threads)
            print(f"\nOn {threads} thread{'s' * (threads > 1)}")
            measure_arithmetic(report, limits, layers)
            measure_memory(report, limits, layers, buffer)


if __name__ == "__main__":
    main()
