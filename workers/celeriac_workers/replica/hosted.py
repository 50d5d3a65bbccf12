"""A model in a replica: whether it is loaded, and the jobs that it holds."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from celeriac import values
from celeriac.cost import Cost
from celeriac.errors import CeleriacError, ConfigError
from celeriac.fleet import ModelInfo, ModelState
from celeriac.jobs import Record
from celeriac.manifest import Manifest
from celeriac.store.leases import Outcome
from celeriac_workers.replica.link import AssignedModel
from celeriac_workers.replica.loader import load_model
from celeriac_workers.replica.metered import Metered, run_to_end
from celeriac_workers.replica.outcomes import describe, failed, open_job, outcome_of
from celeriac_workers.runtimes.base import Failure, Request, Result

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 2.0
_LAST_RETRY_S = 60.0
# A generator's steps are all alike, so a long answer to an example would only delay its start.
_GENERATOR_WARM_UP_S = 1.0


class Hosted:
    """The life of a model in a replica, whatever runs it."""

    def __init__(self, assigned: AssignedModel, on_change: Callable[["Hosted"], None]) -> None:
        self.name = assigned.name
        self.folder = Path(assigned.folder)
        self.manifest = Manifest.model_validate_json(assigned.manifest_json)
        self.state: ModelState = "unloaded"
        self.error: str | None = None
        self.version: str | None = None
        self.signature: dict[str, Any] | None = None
        self.retry_at = 0.0
        self._retry_s = _FIRST_RETRY_S
        self._on_change = on_change

    def info(self) -> ModelInfo:
        return ModelInfo(self.state, self.error, self.version)

    def may_load(self) -> bool:
        return self.state != "ready" and time.monotonic() >= self.retry_at

    def give_up(self, cause: str, for_s: float = _LAST_RETRY_S) -> None:
        self.retry_at = time.monotonic() + for_s
        self._set_state("failed", cause)

    def load_failure(self, job_id: str) -> Outcome:
        return failed(job_id, "load_failed", f"{self.name} could not be loaded: {self.error}")

    @contextmanager
    def loading(self) -> Iterator[None]:
        started, last_error = time.monotonic(), self.error
        log.log(logging.DEBUG if last_error else logging.INFO, "Loading %s.", self.name)
        self._set_state("loading")
        try:
            yield
        except Exception as error:
            if describe(error) != last_error:
                trace = None if isinstance(error, CeleriacError) else error
                log.error("%s could not be loaded: %s", self.name, describe(error), exc_info=trace)
            self.give_up(describe(error), self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        else:
            log.info("%s is ready after %.1f s.", self.name, time.monotonic() - started)
            self._retry_s = _FIRST_RETRY_S
            self._set_state("ready")

    def _set_state(self, state: ModelState, error: str | None = None) -> None:
        self.state, self.error = state, error
        self._on_change(self)


class HostedModel(Hosted):
    """A model that an engine runs, one step at a time."""

    def __init__(self, assigned: AssignedModel, on_change: Callable[[Hosted], None]) -> None:
        super().__init__(assigned, on_change)
        self.engine: Metered | None = None
        self.held: dict[str, Record] = {}
        self._unjoined: dict[str, Request] = {}
        self._with_canvas: set[str] = set()
        self._last_cost: Cost | None = None

    def info(self) -> ModelInfo:
        cost = (self.engine.cost() if self.engine is not None else None) or self._last_cost
        return ModelInfo(self.state, self.error, self.version, cost)

    def load(self, device: str) -> None:
        with self.loading():
            loaded = load_model(self.manifest, self.folder, device)
            engine = Metered(
                loaded.engine, self.manifest.batch.max_size, self.manifest.batch.max_wait_s
            )
            warm_up(engine, self.manifest)
            self.engine, self.version, self.signature = engine, loaded.version, loaded.signature

    def unload(self) -> None:
        self._last_cost, self.engine = self.info().cost, None
        self._set_state("unloaded")

    def room(self) -> int:
        if self.engine is None or any(record.suspect for record in self.held.values()):
            return 0
        return max(0, self.engine.room() - len(self._unjoined))

    def hold(self, record: Record, message: bytes, now: float) -> Outcome | None:
        """Take a claimed job. Gives its outcome if it can't run."""
        if self.engine is None:
            return self.load_failure(record.id)
        if record.id in self.held:  # Its lease ran out, and this replica got it again.
            return None
        opened = open_job(record, message, self.manifest.params, now)
        if isinstance(opened, Outcome):
            return opened
        self.held[record.id] = record
        self._unjoined[record.id], has_canvas = opened
        if has_canvas:
            self._with_canvas.add(record.id)
        return None

    def drop(self, job_id: str) -> None:
        del self.held[job_id]
        self._with_canvas.discard(job_id)
        if self._unjoined.pop(job_id, None) is None and self.engine is not None:
            self.engine.drop(job_id)

    def step(self) -> list[tuple[Record, Outcome]]:
        assert self.engine is not None
        results: list[Result] = []
        if self._unjoined:
            results += self.engine.join(list(self._unjoined.values()))
            self._unjoined.clear()
        if self.engine:
            results += self.engine.step()
        ended = [
            (self.held.pop(r.id), outcome_of(r, self.version, r.id in self._with_canvas))
            for r in results
        ]
        self._with_canvas &= self.held.keys()
        return ended


def example_requests(engine: Metered, manifest: Manifest) -> list[Request]:
    examples = [
        values.decode(values.encode(example)) for example in manifest.examples
    ] or engine.examples
    return [
        Request(f"example {n}", example, dict(manifest.params))
        for n, example in enumerate(examples, 1)
    ]


def warm_up(engine: Metered, manifest: Manifest) -> None:
    """Run the examples, then the first again: that run is warm, and gives the first ETAs."""
    requests = example_requests(engine, manifest)
    limit_s = _GENERATOR_WARM_UP_S if engine.continuous else math.inf
    for batch in (requests, requests[:1]):
        for result in run_to_end(engine, batch, limit_s):
            if isinstance(result, Failure):
                raise ConfigError(f"warm-up failed on {result.id}: {describe(result.error)}")
