"""The memory that a gateway gives to request bodies, and the time that it gives to large ones."""

import asyncio
import time

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from celeriac.errors import GatewayBusy

_SMALL_BYTES, _MEDIUM_BYTES = 256 * 2**10, 4 * 2**20
# How far a request of each size may fill the budget. The rest is kept for smaller ones.
_MEDIUM_SHARE, _LARGE_SHARE = 7 / 8, 3 / 4
# A request counts as at most this, or one that is within every limit might never be served.
_LARGEST_SHARE = 1 / 2
_PARTS_PER_TICK = 8


def ceiling(total: int, wanted: int) -> float:
    """How much of the budget may be in use once a request has the bytes that it wants."""
    if wanted <= _SMALL_BYTES:
        return total
    return total * (_MEDIUM_SHARE if wanted <= _MEDIUM_BYTES else _LARGE_SHARE)


class BodyBudget:
    """Middleware, so that a request's reservation ends with it, however it ends."""

    def __init__(self, app: ASGIApp, total: int) -> None:
        self.total = total
        self.largest = int(total * _LARGEST_SHARE)
        self.used = 0
        self._app = app
        self.turn = asyncio.Lock()
        self._parts = asyncio.Semaphore(_PARTS_PER_TICK)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["reservation"] = reservation = Reservation(self)
        try:
            await self._app(scope, receive, send)
        finally:
            self.used -= reservation.size

    async def pace(self) -> None:
        """Call it between a body's parts. However many bodies come, a tick then stays short."""
        async with self._parts:
            await asyncio.sleep(0)


class Reservation:
    """One request's part of the budget."""

    __slots__ = ("budget", "size")

    def __init__(self, budget: BodyBudget) -> None:
        self.budget = budget
        self.size = 0

    def resize(self, size: int) -> None:
        """Raises GatewayBusy if it can't grow that far."""
        budget = self.budget
        size = min(size, budget.largest)
        used = budget.used + size - self.size
        if size > self.size and used > ceiling(budget.total, size):
            raise GatewayBusy
        budget.used, self.size = used, size

    def add(self, size: int) -> None:
        self.resize(self.size + size)

    async def take_turn(self) -> None:
        """Call it before work on the whole body, such as parsing, which holds the event loop.

        A thread would not help, as parsers hold the GIL. So large requests do such work one at a
        time, and after each piece the other requests have the loop for as long as it took.
        """
        if self.size > _MEDIUM_BYTES:
            await self.budget.turn.acquire()
            loop, started = asyncio.get_running_loop(), time.monotonic()
            release = self.budget.turn.release
            loop.call_soon(lambda: loop.call_later(time.monotonic() - started, release))


def reservation_of(request: Request) -> Reservation:
    reservation: Reservation = request.scope["reservation"]
    return reservation
