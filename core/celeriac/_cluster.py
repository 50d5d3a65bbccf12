"""A snapshot of the models, the replicas that serve them, and their backlogs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from celeriac._cost import Cost, mean_cost
from celeriac._eta import Backlog, Supply, as_rival

ModelState = Literal["unloaded", "loading", "ready", "failed"]


class Canary(msgspec.Struct, frozen=True):
    """Another model, which gets a share of this one's new jobs."""

    model: str
    share: float


class ModelSpec(msgspec.Struct, frozen=True):
    """What gateways need to know of a model."""

    name: str
    runtime: str
    max_jobs: int
    max_bytes: int
    deadline_s: float | None = None
    step_limit: int | None = None
    hub_id: str | None = None
    """The Hugging Face id that it was loaded from, which OpenAI's clients may call it by."""
    task: str | None = None
    """For the `openai` runtime, the runtime whose inputs and outputs it has."""
    canary: Canary | None = None

    @property
    def acts_as(self) -> str:
        return self.task or self.runtime


class ModelInfo(msgspec.Struct, omit_defaults=True):
    """A model in one replica."""

    state: ModelState
    error: str | None = None
    version: str | None = None
    cost: Cost | None = None


class ReplicaInfo(msgspec.Struct):
    id: str
    worker: str
    pid: int
    device: str
    models: dict[str, ModelInfo]


class Cluster:
    def __init__(
        self,
        specs: Iterable[ModelSpec] = (),
        replicas: Sequence[ReplicaInfo] = (),
        backlogs: Mapping[str, Backlog] | None = None,
        paused: Iterable[str] = (),
    ) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self._backlogs = backlogs or {}
        self._paused = frozenset(paused)
        self._replicas: dict[str, list[ReplicaInfo]] = defaultdict(list)
        for replica in replicas:
            for model in replica.models:
                self._replicas[model].append(replica)
        self._supplies: dict[str, Supply | None] = {}

    def replicas(self, model: str) -> Sequence[ReplicaInfo]:
        return self._replicas.get(model, ())

    def backlog(self, model: str) -> Backlog:
        return self._backlogs.get(model) or Backlog()

    def is_paused(self, model: str) -> bool:
        return model in self._paused

    def is_ready(self, model: str) -> bool:
        return any(replica.models[model].state == "ready" for replica in self.replicas(model))

    def is_served_elsewhere(self, model: str, replica_id: str) -> bool:
        """For a replica that can't load the model itself, and would otherwise fail its jobs."""
        return any(
            replica.models[model].state in ("ready", "loading") and replica.id != replica_id
            for replica in self.replicas(model)
        )

    def supply(self, model: str) -> Supply | None:
        """What serves the jobs that wait. None if their wait can't be predicted."""
        return None if model in self._paused else self.running_supply(model)

    def running_supply(self, model: str) -> Supply | None:
        """None until a live replica has measured the model."""
        if model not in self._supplies:
            self._supplies[model] = self._shared_supply(model)
        return self._supplies[model]

    def _shared_supply(self, model: str) -> Supply | None:
        own = self._own_supply(model)
        if own is None:
            return None
        rivals = tuple(
            as_rival(supply, backlog)
            for other, backlog in self._backlogs.items()
            if other != model
            and other not in self._paused
            and any(other in replica.models for replica in self.replicas(model))
            and (supply := self._own_supply(other))
        )
        return Supply(own.cost, own.replicas, rivals)

    def _own_supply(self, model: str) -> Supply | None:
        infos = [replica.models[model] for replica in self.replicas(model)]
        costs = [info.cost for info in infos if info.cost and info.state != "failed"]
        ready = sum(info.state == "ready" for info in infos)
        return Supply(mean_cost(costs), max(ready, 1)) if costs else None
