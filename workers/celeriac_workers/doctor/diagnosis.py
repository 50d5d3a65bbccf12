"""From facts about a machine's GPUs and its torch, to causes and remedies. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from celeriac_workers.doctor.torch_probe import Device, TorchBuild
from celeriac_workers.worker.machine import Driver

GKE_DRIVER = "/usr/local/nvidia"

# By CUDA's major version. A driver runs every minor version of it.
_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}
_TORCH_BUILDS = "https://pytorch.org/get-started"


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    is_problem: bool = False
    """Its text then ends in a remedy."""


@dataclass(frozen=True)
class NoGpu:
    """What is known of a machine on which a worker finds no GPU."""

    cause: str
    is_deliberate: bool = False
    has_hardware: bool = False
    has_gke_driver: bool = False


def describe_torch(torch: TorchBuild, driver: Driver | None) -> str:
    if torch.hip:
        return f"{torch.version}, built for ROCm {torch.hip}."
    if not torch.cuda:
        return f"{torch.version}, built for CPUs only."
    here = f" This machine has {driver.version}." if driver else ""
    return f"{torch.version}, built for CUDA {torch.cuda}, which needs {_needed(torch.cuda)}.{here}"


def build_problem(torch: TorchBuild, driver: Driver | None) -> str | None:
    """Why this torch can use none of a machine's GPUs, as far as versions tell."""
    if not torch.cuda and not torch.hip:
        wanted = f"CUDA {_major(driver.cuda)}" if driver else "CUDA"
        return (
            f"torch {torch.version} is built for CPUs only. "
            f"Install a build for {wanted}, from {_TORCH_BUILDS}."
        )
    if torch.cuda and driver and _major(driver.cuda) < _major(torch.cuda):
        return (
            f"torch {torch.version} needs {_needed(torch.cuda)}, and this machine has "
            f"{driver.version}. Upgrade the driver, or install a torch built for CUDA "
            f"{_major(driver.cuda)}, from {_TORCH_BUILDS}."
        )
    return None


def device_problem(device: Device) -> str | None:
    if device.error is not None:
        return f"{device.error.rstrip('.')}. {_remedy(device.error.lower())}"
    if not _has_code_for(device.capability, device.architectures):
        major, minor = device.capability
        return (
            f"{device.name} is sm_{major}{minor}, and this torch has code only for "
            f"{', '.join(device.architectures)}. Install a build that has it, from "
            f"{_TORCH_BUILDS}, or leave this GPU out of CUDA_VISIBLE_DEVICES."
        )
    return None


def device_finding(index: int, device: Device) -> Finding:
    if problem := device_problem(device):
        return Finding(f"cuda:{index}", f"torch can't use it. {problem}", is_problem=True)
    return Finding(f"cuda:{index}", f"{device.name}, {device.memory_bytes / 2**30:.0f} GiB.")


def no_gpu_finding(facts: NoGpu) -> Finding:
    if facts.is_deliberate or not (facts.has_hardware or facts.has_gke_driver):
        return Finding("GPUs", "None, so models run on the CPU.")
    if facts.has_gke_driver:
        remedy = f"Add {GKE_DRIVER}/bin to PATH, and {GKE_DRIVER}/lib64 to LD_LIBRARY_PATH"
    elif "mismatch" in facts.cause:
        remedy = "Restart the machine, whose driver was upgraded while it ran"
    elif "no answer" in facts.cause:
        remedy = "Keep the driver loaded with nvidia-persistenced, then restart the worker"
    elif "lists none" in facts.cause:
        remedy = "If it is in MIG mode, create its slices"
    else:
        remedy = "Install NVIDIA's driver, or give this container the GPU and its utilities"
    text = (
        f"This machine has one, but {facts.cause}, so models run on the CPU. {remedy}. "
        "To do without it, set CUDA_VISIBLE_DEVICES to nothing."
    )
    return Finding("GPUs", text, is_problem=True)


def _remedy(error: str) -> str:
    if "no kernel image" in error or "not compiled with cuda" in error:
        return f"Install a build of torch for this GPU, from {_TORCH_BUILDS}."
    if "too old" in error or "insufficient" in error:
        return f"Upgrade the driver, or install a torch for an earlier CUDA, from {_TORCH_BUILDS}."
    if "no nvidia driver" in error:
        return (
            f"Add the folder of libcuda.so.1 to LD_LIBRARY_PATH ({GKE_DRIVER}/lib64 on GKE). "
            "A container also needs NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
    if "out of memory" in error or "alloc_failed" in error or "busy" in error:
        return "Stop what is using this GPU, or leave it out of CUDA_VISIBLE_DEVICES."
    if "no cuda gpus" in error:
        return "Check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`."
    return (
        "Look for its cause in `nvidia-smi` and `dmesg`, or leave it out of CUDA_VISIBLE_DEVICES."
    )


def _has_code_for(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    return not built or any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def _needed(cuda: str) -> str:
    first = _FIRST_DRIVERS.get(_major(cuda))
    return f"driver {first} or later" if first else f"a driver for CUDA {_major(cuda)}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])
