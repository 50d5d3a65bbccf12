"""A worker's replica processes, kept in line with its catalog. Nothing here touches Redis."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Mapping

from celeriac._cluster import ModelInfo
from celeriac._jobs import JobError
from celeriac._processes import backoff_s
from celeriac._settings import Settings
from celeriac_workers.doctor.host import fitted_to_torch
from celeriac_workers.replica.link import Assignment
from celeriac_workers.worker import machine
from celeriac_workers.worker.catalog import Catalog
from celeriac_workers.worker.placement import (
    GpuLoad,
    Plan,
    Slot,
    pick_gpu,
    plan_slots,
    threads_each,
)
from celeriac_workers.worker.process import ReplicaProcess

log = logging.getLogger(__name__)

_DEFAULT_MEMORY_SHARE = 0.5
_MAX_DEATHS_IN_LOAD = 3
_STEADY_AFTER_S = 30.0
# A load that has taken this long no longer holds up the next.
_STAGGER_S = 3.0


def handed_over(
    old: Mapping[str, ModelInfo], successors: Mapping[str, ModelInfo | None]
) -> list[str]:
    """The models that an outdated replica may stop serving.

    `successors` has the planned models, with None while their new replica is still starting.
    """

    def may_leave(name: str) -> bool:
        if name not in successors or old[name].state != "ready":
            return True
        successor = successors[name]
        return successor is not None and successor.state in ("ready", "unloaded")

    return [name for name in old if may_leave(name)]


class ReplicaSet:
    def __init__(self, settings: Settings) -> None:
        self.replicas: list[ReplicaProcess] = []
        self.slots: dict[Slot, Plan] = {}
        self._settings = settings
        self._gpus = machine.visible_gpus()
        self._cores = machine.cores()
        self._budget = settings.memory_budget or int(machine.memory_bytes() * _DEFAULT_MEMORY_SHARE)
        self._catalog = Catalog()
        self._revisions: dict[Slot, object] = {}
        self._threads = 1
        self._failures: Counter[Slot] = Counter()
        self._not_before: dict[Slot, float] = {}
        self._deaths_in_load: dict[str, list[str]] = {}

    def plan(
        self, catalog: Catalog, chosen: Mapping[str, int] | None = None, restarts: int = 0
    ) -> None:
        manifests = {name: entry.manifest for name, entry in catalog.entries.items()}
        manifests = fitted_to_torch(manifests, len(self._gpus))
        self._catalog, self._deaths_in_load = catalog, {}
        self.slots = plan_slots(manifests, len(self._gpus), chosen)
        self._threads = threads_each(self._cores, self.slots, manifests)
        self._revisions = {
            slot: (restarts, plan.device, [catalog.assigned[name] for name in plan.models])
            for slot, plan in self.slots.items()
        }

    @property
    def is_ready(self) -> bool:
        """Whether every slot is taken, and no model is loading or has failed to."""
        states = {info.state for replica in self.replicas for info in replica.models.values()}
        return len(self.replicas) >= len(self.slots) and states <= {"ready", "unloaded"}

    def reconcile(self) -> bool:
        """Start what is missing and retire what is outdated. Says whether anything changed."""
        current = {
            r.slot: r
            for r in self.replicas
            if r.models and r.revision == self._revisions.get(r.slot)
        }
        changed = False
        for replica in self.replicas:
            if replica.models and current.get(replica.slot) is not replica:
                leaving = handed_over(replica.models, self._successors(replica, current))
                replica.retire(leaving)
                changed |= bool(leaving)
                if leaving and not replica.models and not replica.has_started:
                    replica.dismiss()

        now = time.monotonic()
        starting = sum(not r.has_started and now - r.started_at < _STAGGER_S for r in self.replicas)
        vacant = [
            slot
            for slot in self.slots
            if slot not in current and self._not_before.get(slot, 0) <= now
        ]
        for slot in sorted(vacant, key=lambda slot: slot.index)[
            : max(0, max(2, self._cores // 2) - starting)
        ]:
            self.replicas.append(self._start(slot))
            changed = True
        return changed

    def remove(self, replica: ReplicaProcess) -> JobError | None:
        """Clear up after an exit. Gives what to blame on the jobs that the replica held."""
        self.replicas.remove(replica)
        blame = replica.close()
        if blame is None:
            return None
        was_steady = replica.has_served or time.monotonic() - replica.started_at > _STEADY_AFTER_S
        self._failures[replica.slot] = 1 if was_steady else self._failures[replica.slot] + 1
        pause_s = backoff_s(self._failures[replica.slot])
        self._not_before[replica.slot] = time.monotonic() + pause_s
        if replica.loading:
            self._deaths_in_load.setdefault(replica.loading, []).append(blame.message)
        for name, info in replica.models.items():
            if info.state == "ready":
                self._deaths_in_load.pop(name, None)
        log.warning(
            "Replica %d of %s is replaced in %g s. %s",
            replica.pid,
            replica.slot.group,
            pause_s,
            blame.message,
        )
        return blame

    def _successors(
        self, old: ReplicaProcess, current: Mapping[Slot, ReplicaProcess]
    ) -> dict[str, ModelInfo | None]:
        """Each model's successor is in the old replica's own slot, or else in its first slot."""
        successors: dict[str, ModelInfo | None] = {}
        for slot in sorted(self.slots, key=lambda slot: (slot != old.slot, slot.index)):
            new = current.get(slot)
            for name in self.slots[slot].models:
                successors.setdefault(
                    name, new.models.get(name) if new and new.has_started else None
                )
        return successors

    def _start(self, slot: Slot) -> ReplicaProcess:
        plan, entries = self.slots[slot], self._catalog.entries
        in_use = {
            name for r in self.replicas for name, info in r.models.items() if info.state == "ready"
        }
        unloadable = {
            name: deaths[-1]
            for name in plan.models
            if len(deaths := self._deaths_in_load.get(name, [])) >= _MAX_DEATHS_IN_LOAD
        }
        gpu = self._gpu_for(slot, plan)
        assignment = Assignment(
            replica_id=secrets.token_hex(6),
            redis=self._settings.redis,
            files_url=self._settings.files_url,
            result_ttl_s=self._settings.result_ttl_s,
            log_level=self._settings.log_level,
            log_format=self._settings.log_format,
            device="cpu" if gpu is None else "cuda",
            models=[self._catalog.assigned[name] for name in plan.models],
            preload=[
                name for name in plan.models if entries[name].manifest.preload or name in in_use
            ],
            unloadable=unloadable,
            memory_budget=self._budget
            // max(1, sum(len(plan.models) > 1 for plan in self.slots.values())),
        )
        mask = "" if gpu is None else self._gpus[gpu].mask
        return ReplicaProcess(assignment, slot, self._revisions[slot], gpu, mask, self._threads)

    def _gpu_for(self, slot: Slot, plan: Plan) -> int | None:
        if plan.device == "cpu" or not self._gpus:
            return None
        if plan.device != "cuda":
            index = int(plan.device.removeprefix("cuda:"))
            return index if index < len(self._gpus) else None
        free_bytes = {gpu.mask: gpu.free_bytes for gpu in machine.visible_gpus()}
        loads = []
        for index, gpu in enumerate(self._gpus):
            there = [r for r in self.replicas if r.gpu == index and r.slot != slot and r.models]
            siblings = sum(r.slot.group == slot.group for r in there)
            loading = sum(not r.has_started for r in there)
            loads.append(GpuLoad(siblings, loading, len(there), free_bytes.get(gpu.mask, 0)))
        return pick_gpu(loads)
