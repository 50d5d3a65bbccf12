"""Duties that fall due with time. Workers and keepers both do them, so neither is needed."""

import time
from collections.abc import Sequence

from celeriac.errors import StoreUnavailable
from celeriac.store.connection import Store
from celeriac.store.leases import RENEW_EVERY_S
from celeriac.store.scripts import call

_SWEEP_EVERY_S = 1.0
# While Redis is away no lease can be renewed. Live workers get this long to catch up.
_GRACE_S = 2 * RENEW_EVERY_S


class Upkeep:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reap_from = time.monotonic() + _GRACE_S
        self._last_tick = time.monotonic()
        self._next_sweep = 0.0

    def tick(self, watched: Sequence[str] = ()) -> bool:
        """Do a bounded share of what is due, and say whether more is.

        `watched` are the models whose idle replicas should be woken for stock clients' messages.
        """
        now = time.monotonic()
        if now - self._last_tick > RENEW_EVERY_S:
            self._reap_from = now + _GRACE_S
        self._last_tick = now
        try:
            more = self._store.run(call("tick", bool, reap=now >= self._reap_from, watched=watched))
            if now >= self._next_sweep:
                unswept = self._store.run(call("sweep", bool))
                self._next_sweep = now if unswept else now + _SWEEP_EVERY_S
                more = more or unswept
        except StoreUnavailable:
            self._reap_from = time.monotonic() + _GRACE_S
            raise
        return more
