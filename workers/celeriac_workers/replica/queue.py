"""A replica's view of Redis. It waits out outages, keeping its outcomes until they are written."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from celeriac.errors import StoreUnavailable
from celeriac.fleet import Fleet
from celeriac.logs import Outage
from celeriac.store import keys, leases, registry
from celeriac.store.connection import SoleStore
from celeriac.store.leases import Claim, Outcome
from celeriac.store.scripts import Command

log = logging.getLogger(__name__)

T = TypeVar("T")

JOBS_FAILED_AT_ONCE = 100
_RETRY_S = 0.1


def is_served_elsewhere(fleet: Fleet, model: str, replica_id: str) -> bool:
    """For a replica that can't load the model itself, and would otherwise fail its jobs."""
    return any(
        replica.models[model].state in ("ready", "loading") and replica.id != replica_id
        for replica in fleet.replicas(model)
    )


class Queue:
    def __init__(self, url: str, replica_id: str, held: Callable[[], Iterable[str]]) -> None:
        self._store = SoleStore(url)
        self._replica_id = replica_id
        self._held = held
        self._outage = Outage(log, "Redis")
        self.unsettled: list[Outcome] = []

    def exchange(self, model: str, room: int, holding: int) -> Claim:
        """Settle the unsettled outcomes and claim up to `room` jobs."""
        call = leases.exchange(self._replica_id, self.unsettled, model, room, holding)
        claim = self._persist(lambda: self._with_messages(self._store.run(call)))
        self.unsettled = []
        return claim

    def next_bell(self, models: Sequence[str], wait_s: float) -> str | None:
        """The first of these models that may have work."""
        if not models:
            time.sleep(wait_s)
            return None
        bells = [keys.BELL_PREFIX + model for model in models]
        command: Command = (
            ("BLPOP", *bells, wait_s) if wait_s else ("LMPOP", len(bells), *bells, "LEFT")
        )
        try:
            return _model_of(self._store.command(*command))
        except StoreUnavailable:
            time.sleep(min(wait_s, _RETRY_S))
            return None

    def claim_at_bell(
        self, models: Sequence[str], wait_s: float, model: str, room: int
    ) -> tuple[str | None, Claim]:
        """`next_bell`, then a claim for an idle `model` whichever rang, in one round trip."""
        wait = ("BLPOP", *(keys.BELL_PREFIX + name for name in models), wait_s)
        claim = leases.exchange(self._replica_id, [], model, room, holding=0)
        try:
            rung, claimed = self._store.run_after(wait, claim)
            return _model_of(rung), self._with_messages(claimed)
        except StoreUnavailable as error:
            self._outage.begin(error)
            # It may have claimed jobs, and an exchange hands them back.
            return None, self.exchange(model, room, holding=0)

    def is_served_elsewhere(self, model: str) -> bool:
        fleet = self._persist(lambda: self._store.run(registry.survey()))
        return is_served_elsewhere(fleet, model, self._replica_id)

    def _with_messages(self, claim: Claim) -> Claim:
        for index, (record, _) in enumerate(claim.jobs):
            if record.stored and not record.stock:
                claim.jobs[index] = (
                    record,
                    self._store.command("GET", keys.message(record.id)) or b"",
                )
        return claim

    def _persist(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                if self._outage.is_on:
                    known = [*self._held(), *(outcome.id for outcome in self.unsettled)]
                    self._store.run(leases.disown(self._replica_id, known))
                    self._outage.end()
                return attempt()
            except StoreUnavailable as error:
                self._outage.begin(error)
                time.sleep(_RETRY_S)


def _model_of(rung: list[bytes] | None) -> str | None:
    return rung[0].decode().removeprefix(keys.BELL_PREFIX) if rung else None
