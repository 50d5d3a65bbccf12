"""Turns the requests of one event-loop tick into one round trip."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Generic, TypeVar

Item = TypeVar("Item")
Reply = TypeVar("Reply")

_MAX_ITEMS = 256


class Coalescer(Generic[Item, Reply]):
    """One call is in flight at a time. Whatever arrives meanwhile goes into the next."""

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Reply]]]) -> None:
        self._send = send
        self._pending: deque[tuple[Item, asyncio.Future[Reply]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Reply]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Reply] = loop.create_future()
        self._pending.append((item, future))
        if self._sender is None:
            # It works for all callers, so it must not inherit the first one's context.
            self._sender = loop.create_task(self._flush(), context=Context())
        return future

    async def _flush(self) -> None:
        while self._pending:
            batch = [self._pending.popleft() for _ in range(min(len(self._pending), _MAX_ITEMS))]
            try:
                replies = await self._send([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), reply in zip(batch, replies, strict=True):
                    if not future.done():
                        future.set_result(reply)
        self._sender = None
