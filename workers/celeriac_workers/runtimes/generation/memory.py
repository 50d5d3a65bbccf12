"""How much memory a generator may fill with its key-value caches."""

import torch

from celeriac_workers.worker import machine


def cache_capacity(device: torch.device) -> int:
    """In bytes. Call it with the weights loaded."""
    if device.type == "cuda":
        # Activations need room too, and so may other replicas.
        return int(0.4 * torch.cuda.mem_get_info(device)[0])
    # Linux kills a process rather than refuse it memory, and other replicas share the machine.
    return machine.memory_bytes() // 4
