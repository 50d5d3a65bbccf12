"""How much memory a generator may fill with its key-value caches."""

import os
from contextlib import suppress
from pathlib import Path

import torch

CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def cache_capacity(device: torch.device) -> int:
    """In bytes. Call it with the weights loaded."""
    if device.type == "cuda":
        # Activations need room too, and so may other replicas.
        return int(0.4 * torch.cuda.mem_get_info(device)[0])
    # Linux kills a process rather than refuse it memory, and other replicas share the machine.
    return _host_memory() // 4


def _host_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(path.read_text()))
    return min(limits)
