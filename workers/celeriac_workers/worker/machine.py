"""What this machine, or its container, has to offer."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

_GPU_QUERY = ("--query-gpu=uuid,memory.free,mig.mode.current", "--format=csv,noheader,nounits")
_NVIDIA_SMI_TIMEOUT_S = 4


@dataclass(frozen=True)
class Gpu:
    mask: str
    """The value of CUDA_VISIBLE_DEVICES that shows this GPU, or this MIG slice, alone."""
    free_bytes: int = 0


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: str
    """The latest CUDA that it runs, which a compatibility package may have raised."""


class NvidiaSmiError(Exception):
    pass


def visible_gpus() -> list[Gpu]:
    """Asks nvidia-smi, because touching CUDA here would cost this process a context."""
    mask, installed = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    if mask != "":
        with suppress(NvidiaSmiError):
            installed = installed_gpus()
    return gpus_within(mask, installed)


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


def installed_gpus() -> list[Gpu]:
    """A GPU in MIG mode counts as its slices, since CUDA can use nothing else of it."""
    gpus: list[Gpu] = []
    lines = [line for line in _nvidia_smi(*_GPU_QUERY).splitlines() if line.startswith("GPU-")]
    tree = _nvidia_smi("-L") if any(line.endswith("Enabled") for line in lines) else ""
    for line in lines:
        uuid, mebibytes, *_ = line.split(", ")
        if line.endswith("Enabled"):
            below = tree.partition(f"{uuid})")[2].partition("\nGPU ")[0]
            gpus += map(Gpu, re.findall(r"UUID: (MIG-.+)\)", below))
        else:
            gpus.append(Gpu(uuid, int(mebibytes) << 20 if mebibytes.isdecimal() else 0))
    return gpus


def driver() -> Driver | None:
    with suppress(NvidiaSmiError):
        if found := re.search(r"Driver Version: (\S+)\s+CUDA Version: ([\d.]+)", _nvidia_smi()):
            return Driver(*found.groups())
    return None


def has_nvidia_hardware(root: Path = Path("/")) -> bool:
    """Whether or not it has a driver, and whether or not this container may use it."""
    return any(root.glob("dev/nvidia[0-9]*")) or any(
        _read(device / "vendor") == "0x10de" and _read(device / "class").startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )


def cores(root: Path = Path("/")) -> int:
    limits = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    for group in _cgroups("cpu", root):
        v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or v1
        if quota.isdecimal():
            limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def memory_bytes(root: Path = Path("/")) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_read(group / name) for group in _cgroups("memory", root) for name in names]
    return min([_total_memory(root), *(int(limit) for limit in limits if limit.isdecimal())])


def _total_memory(root: Path) -> int:
    # An LXC container shows its own size in this file, and its host's to sysconf.
    if found := re.search(r"MemTotal:\s+(\d+) kB", _read(root / "proc/meminfo")):
        return int(found[1]) << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroups(controller: str, root: Path) -> list[Path]:
    """This process's groups and those above them, under cgroup v1 and v2. Each may set a limit."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            folders += [mount / group for group in (own, *own.parents)]
    return folders


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments],
            capture_output=True,
            text=True,
            timeout=_NVIDIA_SMI_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise NvidiaSmiError("nvidia-smi is not on PATH") from None
    except OSError as error:
        raise NvidiaSmiError(f"nvidia-smi can't be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise NvidiaSmiError(f"nvidia-smi gave no answer in {_NVIDIA_SMI_TIMEOUT_S} s") from None
    if done.returncode:
        said = (done.stdout + done.stderr).strip().partition("\n")[0].partition(". ")[0]
        raise NvidiaSmiError(f"nvidia-smi failed: {said.rstrip('.')}")
    return done.stdout


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
