"""The limits of a machine, and the GPUs that it shows. Its files and nvidia-smi are simulated."""

import os
from functools import partial

import pytest
import torch

from celeriac_workers.doctor import host
from celeriac_workers.runtimes.generation.memory import cache_capacity
from celeriac_workers.worker import machine
from celeriac_workers.worker.machine import Gpu
from celeriac_workers.worker.process import replica_environment
from tests.hosts.fakes import fake_nvidia_smi

V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/docker/abc"
V2 = "0::/system.slice/celeriac.service"
MIG_TREE = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0)
  MIG 1g.5gb      Device  1: (UUID: MIG-a1)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-b)
GPU 2: NVIDIA A100-SXM4-40GB (UUID: GPU-c)
GPU 3: NVIDIA A100-SXM4-40GB (UUID: GPU-d)
  MIG 7g.40gb     Device  0: (UUID: MIG-d0)"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def with_cgroups(root, own, files):
    return write(root, {"proc/self/cgroup": own} | {f"sys/fs/cgroup/{k}": files[k] for k in files})


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (V2, {"system.slice/celeriac.service/cpu.max": "300000 100000"}, 3),
        (V2, {"system.slice/cpu.max": "250000 100000"}, 2),
    ],
)
def test_a_cpu_quota_is_honoured(tmp_path, monkeypatch, own, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    assert machine.cores(with_cgroups(tmp_path, own, files)) == cores


@pytest.mark.parametrize(
    ("own", "file"),
    [(V1, "memory/memory.limit_in_bytes"), ("0::/", "memory.max"), (V2, "system.slice/memory.max")],
)
def test_a_memory_limit_is_honoured(tmp_path, own, file):
    assert machine.memory_bytes(with_cgroups(tmp_path, own, {file: 2**28})) == 2**28


def test_without_a_limit_the_whole_memory_may_be_used(tmp_path):
    assert machine.memory_bytes(write(tmp_path, {"proc/meminfo": "MemTotal:  1024 kB"})) == 2**20


def test_a_generators_cache_heeds_the_memory_limit_of_a_service(tmp_path, monkeypatch):
    root = with_cgroups(tmp_path, V2, {"system.slice/celeriac.service/memory.max": 2**28})
    monkeypatch.setattr(machine, "memory_bytes", partial(machine.memory_bytes, root))

    assert cache_capacity(torch.device("cpu")) == 2**26


@pytest.mark.parametrize(("chosen", "threads"), [("1", "1"), ("2,1", "2"), ("", "8")])
def test_omp_num_threads_sets_every_librarys_threads(monkeypatch, chosen, threads):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": chosen})

    environment = replica_environment(8, "")

    assert environment["MKL_NUM_THREADS"] == environment["OPENBLAS_NUM_THREADS"] == threads


def test_each_mig_slice_counts_as_a_gpu(tmp_path, monkeypatch):
    modes = {"a": "Enabled", "b": "Disabled", "c": "Enabled", "d": "Enabled"}
    rows = [f"GPU-{name}, 1, {mode}" for name, mode in modes.items()]
    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path, rows, tree=MIG_TREE))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    expected = [Gpu("MIG-a0"), Gpu("MIG-a1"), Gpu("GPU-b", 2**20), Gpu("MIG-d0")]
    assert machine.visible_gpus() == expected


@pytest.mark.parametrize(
    ("files", "is_there"),
    [
        ({"dev/nvidia0": ""}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de", "sys/bus/pci/devices/a/class": "0x0302"}, True),
        (
            {"sys/bus/pci/devices/a/vendor": "0x10de", "sys/bus/pci/devices/a/class": "0x0604"},
            False,
        ),
        ({"dev/nvidiactl": ""}, False),
    ],
)
def test_a_gpu_is_noticed_without_its_driver(tmp_path, files, is_there):
    assert machine.has_nvidia_hardware(write(tmp_path, files)) == is_there


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch", "Restart the machine"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver", "Install"),
    ],
)
def test_a_gpu_that_is_present_but_unseen_has_a_cause(tmp_path, monkeypatch, said, remedy):
    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path, fails_with=said))
    monkeypatch.setattr(machine, "has_nvidia_hardware", lambda: True)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    assert not any(it.is_problem for it in host.examine_host(False, False)), "The mask is empty."
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    (problem,) = (it.text for it in host.examine_host(False, False) if it.is_problem)

    assert f"{said}, so models run on the CPU. {remedy}" in problem
