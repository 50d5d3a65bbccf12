"""Profiles a model in a process of its own, with the device and the threads of a replica."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from celeriac._processes import describe_exit, python_command
from celeriac._repository import ModelEntry, Repository
from celeriac.errors import ConfigError
from celeriac_workers.doctor.host import fitted_to_torch
from celeriac_workers.planning.advice import Host, Profile
from celeriac_workers.worker import machine
from celeriac_workers.worker.placement import device_for, plan_slots, threads_each
from celeriac_workers.worker.process import replica_environment, replica_threads


class Order(msgspec.Struct):
    folder: str
    manifest_json: str
    device: str
    samples: dict[str, msgspec.Raw]
    """Inputs, by what a message should call them. If there are none, the examples are used."""


def measure(
    entry: ModelEntry, repository: Repository, samples: Mapping[str, msgspec.Raw]
) -> tuple[Profile, Host]:
    """`samples` stand in for the manifest's examples. The repository decides the threads."""
    manifest = entry.manifest
    if manifest.runtime == "pipeline":
        raise ConfigError(f"{entry.name} is a pipeline. Plan each of the models that it calls.")
    gpus, cores = machine.visible_gpus(), machine.cores()
    manifests = {name: other.manifest for name, other in repository.models.items()}
    manifests = fitted_to_torch(manifests, len(gpus))
    threads = replica_threads(threads_each(cores, plan_slots(manifests, len(gpus)), manifests))
    kind, _, index = device_for(manifests[entry.name], len(gpus)).partition(":")
    usable = [] if kind == "cpu" else gpus[int(index) : int(index) + 1] if index else gpus
    mask = max(usable, key=lambda gpu: gpu.free_bytes).mask if usable else ""
    device = "cuda" if usable else "cpu"

    folder = str(entry.folder or Path.cwd())
    order = Order(folder, manifest.model_dump_json(), device, dict(samples))
    child = subprocess.run(
        python_command("celeriac_workers.planning"),
        input=msgspec.json.encode(order),
        stdout=subprocess.PIPE,
        env=replica_environment(threads, mask),
    )
    found = (
        msgspec.json.decode(child.stdout, type=Profile | str)
        if child.stdout
        else f"Its process {describe_exit(child.returncode)}."
    )
    if isinstance(found, str):
        raise ConfigError(f"{entry.name} could not be measured. {found}")
    return found, Host(device, threads, cores, len(usable))
