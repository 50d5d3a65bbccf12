"""Causes and remedies, from facts as torch and CUDA word them. No GPU takes part."""

import re

import pytest

from celeriac_workers.doctor.diagnosis import (
    GKE_DRIVER,
    NoGpu,
    build_problem,
    device_problem,
    no_gpu_finding,
)
from celeriac_workers.doctor.torch_probe import Device, TorchBuild, first_device, installed_torch
from celeriac_workers.runtimes.base import is_gpu_error, is_out_of_memory
from celeriac_workers.worker.machine import Driver
from tests.harness import ROOT

R550, R580 = Driver("550.54.15", "12.4"), Driver("580.65.06", "13.0")


@pytest.mark.parametrize(
    ("cuda", "driver", "said"),
    [
        (None, R550, "for CPUs only. Install a build for CUDA 12"),
        ("13.0", R550, "needs driver 580 or later, and this machine has 550.54.15. Upgrade"),
        ("12.8", R550, None),
        ("12.8", R580, None),
        ("13.0", Driver("535.104.05", "13.0"), None),  # With NVIDIA's compatibility package.
        ("13.0", None, None),
    ],
)
def test_a_build_of_torch_is_held_against_the_driver(cuda, driver, said):
    problem = build_problem(TorchBuild("2.13.0", cuda), driver)

    assert said in problem if said else problem is None


@pytest.mark.parametrize(
    ("capability", "fits"),
    [((7, 0), False), ((7, 5), True), ((8, 9), True), ((11, 0), False), ((13, 0), True)],
)
def test_a_gpu_needs_code_of_its_generation(capability, fits):
    device = Device("Card", 0, capability, ("sm_75", "sm_86", "sm_90a", "sm_100", "compute_120"))

    assert (device_problem(device) is None) == fits


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", "Upgrade"),
        ("Found no NVIDIA driver on your system.", "LD_LIBRARY_PATH"),
        ("CUDA error: no kernel image is available for execution on the device", "Install"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "Stop what"),
        ("No CUDA GPUs are available", "nvidia-smi -L"),
        ("CUDA unknown error", "dmesg"),
    ],
)
def test_an_error_of_torchs_keeps_its_words_and_gets_a_remedy(error, remedy):
    problem = device_problem(Device(error=error))

    assert problem.startswith(error)
    assert remedy in problem


def test_the_real_torch_says_why_it_has_no_device():
    import torch

    assert installed_torch() == TorchBuild(torch.__version__, torch.version.cuda)
    assert re.search("not compiled with CUDA|NVIDIA driver|No CUDA GPUs", first_device().error)


def test_the_workers_image_looks_where_gke_has_the_driver():
    finding = no_gpu_finding(NoGpu("nvidia-smi is not on PATH", has_gke_driver=True))
    dockerfile = (ROOT / "workers" / "Dockerfile").read_text()

    remedy = re.findall(rf"({GKE_DRIVER}/\w+) to (\w+)", finding.text)
    assert [variable for _, variable in remedy] == ["PATH", "LD_LIBRARY_PATH"]
    for folder, variable in remedy:
        assert re.search(rf"^ENV.* {variable}=\S*{folder}", dockerfile, re.MULTILINE)


@pytest.mark.parametrize(
    ("text", "is_memory", "is_gpu"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True, True),
        ("CUDA error: out of memory", True, True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True, True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True, True),
        ("Triton Error [CUDA]: out of memory", True, True),
        ("CUDA failure 2: out of memory", True, True),
        ("CUDA error: an illegal memory access was encountered", False, True),
        ("DefaultCPUAllocator: can't allocate memory", True, False),
        ("No such file: cuda.safetensors", False, False),
    ],
)
def test_errors_are_told_apart(text, is_memory, is_gpu):
    error = RuntimeError(text)

    assert (is_out_of_memory(error), is_gpu_error(error)) == (is_memory, is_gpu)
