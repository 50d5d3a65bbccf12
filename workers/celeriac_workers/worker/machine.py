"""What this machine, or its container, has to offer."""

import os
import subprocess
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    mask: str
    """The value of CUDA_VISIBLE_DEVICES that shows this GPU alone."""
    free_bytes: int = 0


def visible_gpus() -> list[Gpu]:
    """Asks nvidia-smi, because touching CUDA here would cost this process a context."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus_within(mask, _installed_gpus() if mask != "" else [])


def gpus_within(mask: str | None, installed: list[Gpu]) -> list[Gpu]:
    if mask is None:
        return installed
    # CUDA ignores everything from the first invalid entry on, as with "-1".
    entries = takewhile(
        lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")),
        (entry.strip() for entry in mask.split(",")),
    )

    def free_bytes(entry: str) -> int:
        matches = (
            gpu for i, gpu in enumerate(installed) if entry == str(i) or gpu.mask.startswith(entry)
        )
        return next((gpu.free_bytes for gpu in matches), 0)

    return [Gpu(entry, free_bytes(entry)) for entry in entries]


def _installed_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=4
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(", ") for line in listing.splitlines() if line.startswith("GPU-"))
    return [
        Gpu(uuid, int(mebibytes) << 20 if mebibytes.isdecimal() else 0)
        for uuid, _, mebibytes in rows
    ]


def cores() -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    match _cgroup("cpu.max").split():
        case [quota, period] if quota.isdecimal():
            return max(1, min(count, int(quota) // int(period)))
    return count


def memory_bytes() -> int:
    limits = [_cgroup("memory.max"), _cgroup("memory/memory.limit_in_bytes")]
    return min(
        [psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())]
    )


def _cgroup(name: str) -> str:
    file = _CGROUP / name
    return file.read_text().strip() if file.exists() else ""
