"""Which replicas a worker runs, and on which devices. Pure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from celeriac._manifest import Manifest

# Small CPU models, which share processes unless they name a group of their own.
_SHARING_RUNTIMES = ("sklearn", "mlflow")
_CPU_RUNTIMES = (*_SHARING_RUNTIMES, "pipeline", "openai")


@dataclass(frozen=True)
class Slot:
    """One replica of a group, whose process may be replaced."""

    group: str
    index: int


@dataclass(frozen=True)
class Plan:
    models: tuple[str, ...]
    device: str
    """`cpu`, `cuda` for any visible GPU, or `cuda:N`."""


@dataclass(frozen=True)
class GpuLoad:
    siblings: int = 0
    """Replicas of the same group."""
    loading: int = 0
    """Replicas whose memory isn't counted yet."""
    replicas: int = 0
    free_bytes: int = 0


def plan_slots(
    manifests: Mapping[str, Manifest], gpus: int, chosen: Mapping[str, int] | None = None
) -> dict[Slot, Plan]:
    """`chosen` has an operator's numbers of replicas, which overrule the manifests'."""
    groups: dict[str, dict[str, Manifest]] = defaultdict(dict)
    for name, manifest in sorted(manifests.items()):
        groups[_group(name, manifest)][name] = manifest

    slots = {}
    for group, members in groups.items():
        counts = {name: (chosen or {}).get(name, _replicas(m, gpus)) for name, m in members.items()}
        for index in range(max(counts.values())):
            models = tuple(name for name in members if counts[name] > index)
            devices = {device_for(members[name], gpus) for name in models}
            # The most specific device wins: cuda:N over cuda over cpu.
            slots[Slot(group, index)] = Plan(models, max(devices))
    return slots


def device_for(manifest: Manifest, gpus: int) -> str:
    if manifest.device != "auto":
        return manifest.device
    return "cuda" if gpus and manifest.runtime not in _CPU_RUNTIMES else "cpu"


def pick_gpu(loads: Sequence[GpuLoad]) -> int:
    """Spread a group over the GPUs, and beyond that go by free memory."""
    ranks = [(load.siblings, load.loading, -load.free_bytes, load.replicas) for load in loads]
    return ranks.index(min(ranks))


def threads_each(cores: int, slots: Mapping[Slot, Plan], manifests: Mapping[str, Manifest]) -> int:
    """Replicas that load nothing until their first job, or only wait, get no share held back."""
    busy = sum(
        any(
            manifests[name].preload and manifests[name].runtime not in ("pipeline", "openai")
            for name in plan.models
        )
        for plan in slots.values()
    )
    return max(1, cores // max(busy, 1))


def _group(name: str, manifest: Manifest) -> str:
    if manifest.runtime == "pipeline":
        return name
    if manifest.group:
        return f"group {manifest.group}"
    return "small models" if manifest.runtime in _SHARING_RUNTIMES else name


def _replicas(manifest: Manifest, gpus: int) -> int:
    if manifest.replicas != "auto":
        return manifest.replicas
    return gpus if device_for(manifest, gpus) == "cuda" else 1
