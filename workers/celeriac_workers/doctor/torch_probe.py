"""What torch was built for, and what it makes of each GPU."""

import importlib.util
import multiprocessing
import os
import runpy
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import msgspec

from celeriac._processes import describe_exit, die_with_parent, python_command

_TIMEOUT_S = 120


class TorchBuild(msgspec.Struct, frozen=True):
    version: str
    cuda: str | None = None
    hip: str | None = None


class Device(msgspec.Struct, frozen=True):
    """The first GPU that a process sees."""

    name: str = ""
    memory_bytes: int = 0
    capability: tuple[int, int] = (0, 0)
    architectures: tuple[str, ...] = ()
    """Those that torch has code for, such as `sm_80` and `compute_120`."""
    error: str | None = None


class ProbeError(Exception):
    """torch itself doesn't work."""


def installed_torch() -> TorchBuild | None:
    """Reads torch's version file alone, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return TorchBuild(names["__version__"], names["cuda"], names["hip"])


def first_device(compute: bool = False) -> Device:
    """As this process sees it. Only `compute` takes a CUDA context, and so memory on the GPU."""
    import torch

    try:
        # Unlike is_available(), this raises an error that gives the cause.
        found = torch.cuda.get_device_properties(0)
        if compute:
            ones = torch.ones(8, 8, device="cuda")
            (ones @ ones).sum().item()
    except Exception as error:
        return Device(error=str(error).strip().partition("\n")[0])
    architectures = tuple(torch.cuda.get_arch_list())
    return Device(found.name, found.total_memory, (found.major, found.minor), architectures)


def probe(masks: Sequence[str], compute: bool) -> list[Device]:
    """What a replica would find under each CUDA_VISIBLE_DEVICES. It asks a child process."""
    try:
        done = subprocess.run(
            python_command(__name__),
            input=msgspec.json.encode([masks, compute]),
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise ProbeError(f"it gave no answer in {_TIMEOUT_S} s") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ProbeError(said or f"its process {describe_exit(done.returncode)}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=list[Device])


def _device_behind(mask: str, compute: bool) -> Device:
    # CUDA reads its mask once, and shows a process only one MIG slice. So each gets a fork.
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, initializer=die_with_parent) as child:
        try:
            return child.submit(first_device, compute).result()
        except BrokenProcessPool:
            return Device(error="The process that tried it crashed")


def _main() -> None:
    die_with_parent()
    masks, compute = msgspec.json.decode(sys.stdin.buffer.read())
    importlib.import_module("torch")
    print(msgspec.json.encode([_device_behind(mask, compute) for mask in masks]).decode())


if __name__ == "__main__":
    _main()
