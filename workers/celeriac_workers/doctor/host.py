"""Examines this machine: its cores, its memory, its GPUs, torch and the CPU kernels."""

import os
import shutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from celeriac._manifest import CHECKPOINT_RUNTIMES, Manifest
from celeriac.errors import ConfigError
from celeriac_workers.doctor import diagnosis
from celeriac_workers.doctor.diagnosis import Finding
from celeriac_workers.doctor.torch_probe import (
    ProbeError,
    TorchBuild,
    first_device,
    installed_torch,
    probe,
)
from celeriac_workers.kernels import build, library
from celeriac_workers.worker import machine


def examine_host(uses_torch: bool, is_thorough: bool) -> Iterator[Finding]:
    """`is_thorough` computes on each GPU, and imports torch even if there is none."""
    memory = f"{machine.memory_bytes() / 2**30:.1f} GiB"
    yield Finding("Machine", f"{machine.cores()} cores and {memory} of memory may be used.")
    gpus, torch = machine.visible_gpus(), installed_torch() if uses_torch else None
    if gpus:
        yield Finding("GPUs", ", ".join(gpu.mask for gpu in gpus) + ".")
    else:
        yield diagnosis.no_gpu_finding(_no_gpu())
    if torch:
        yield from _torch_findings(torch, gpus, is_thorough)
        yield _kernels()
    elif uses_torch:
        yield Finding("torch", "Not installed. Text and speech models need the transformers extra.")


def fitted_to_torch(manifests: Mapping[str, Manifest], gpus: int) -> dict[str, Manifest]:
    """Turns `device: auto` into `cpu` for torch's models, if its version rules the GPUs out."""
    on_cpu = {
        name: manifest.model_copy(update={"device": "cpu"})
        for name, manifest in manifests.items()
        if manifest.device == "auto" and manifest.runtime in CHECKPOINT_RUNTIMES
    }
    return dict(manifests) | (on_cpu if gpus and on_cpu and _build_problem() else {})


def require_usable_gpu() -> None:
    """For a replica that is about to load a torch model on its GPU."""
    if problem := _build_problem() or diagnosis.device_problem(first_device()):
        raise ConfigError(f"torch can't use its GPU. {problem}")


@cache
def _build_problem() -> str | None:
    torch = installed_torch()
    return diagnosis.build_problem(torch, machine.driver()) if torch else None


def _torch_findings(
    torch: TorchBuild, gpus: list[machine.Gpu], is_thorough: bool
) -> Iterator[Finding]:
    driver = machine.driver() if gpus else None
    if gpus and (problem := diagnosis.build_problem(torch, driver)):
        text = f"It can use no GPU, so models with `device: auto` run on the CPU. {problem}"
        yield Finding("torch", text, is_problem=True)
        return
    try:
        devices = probe([gpu.mask for gpu in gpus], is_thorough) if gpus or is_thorough else []
    except ProbeError as error:
        yield Finding("torch", f"It doesn't work: {error}. Install it again.", is_problem=True)
        return
    yield Finding("torch", diagnosis.describe_torch(torch, driver))
    for index, device in enumerate(devices):
        yield diagnosis.device_finding(index, device)


def _no_gpu() -> diagnosis.NoGpu:
    # A mask that is set names its GPUs, so here it names none.
    if "CUDA_VISIBLE_DEVICES" in os.environ or os.environ.get("NVIDIA_VISIBLE_DEVICES") == "none":
        return diagnosis.NoGpu("", is_deliberate=True)
    try:
        machine.installed_gpus()
        cause = "nvidia-smi lists none"
    except machine.NvidiaSmiError as error:
        cause = str(error)
    gke_tools = Path(diagnosis.GKE_DRIVER, "bin")
    return diagnosis.NoGpu(
        cause,
        has_hardware=machine.has_nvidia_hardware(),
        has_gke_driver=bool(shutil.which("nvidia-smi", path=gke_tools)),
    )


def _kernels() -> Finding:
    try:
        names = library.available()
    except OSError as error:
        text = f"They can't be loaded: {error}. Install libgomp and libstdc++, then Celeriac again."
        return Finding("CPU kernels", text, is_problem=True)
    if names:
        return Finding("CPU kernels", f"{names[0]}.")
    if build.is_for_this_platform() and not any(build.HERE.glob("*.so")):
        text = "Not built, so text models are slower. Install g++, then install Celeriac again."
        return Finding("CPU kernels", text, is_problem=True)
    return Finding("CPU kernels", "None, since they need x86-64 Linux with AVX2. torch serves.")
