"""Runs a call on each item of a stream, a bounded number at once, with the results in order."""

import asyncio
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
)
from concurrent.futures import Future
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

READ_AHEAD = 4
"""Items held for each call in flight, so that the rest go on past one that is slow."""


def limited(
    call: Callable[[Item], Awaitable[Result]], concurrency: int
) -> Callable[[Item], Coroutine[Any, Any, Result]]:
    if concurrency < 1:
        raise ValueError("concurrency must be at least 1")
    slots = asyncio.Semaphore(concurrency)

    async def in_a_slot(item: Item) -> Result:
        async with slots:
            return await call(item)

    return in_a_slot


def is_due(pending: deque[asyncio.Task[Result]] | deque[Future[Result]], concurrency: int) -> bool:
    """Whether to hand over the oldest result before reading another item."""
    return len(pending) >= concurrency * READ_AHEAD or (bool(pending) and pending[0].done())


async def in_order(
    call: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    concurrency: int,
) -> AsyncGenerator[Result, None]:
    start = limited(call, concurrency)
    pending: deque[asyncio.Task[Result]] = deque()
    try:
        async for item in items if isinstance(items, AsyncIterable) else _as_async(items):
            pending.append(asyncio.create_task(start(item)))
            while is_due(pending, concurrency):
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _as_async(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
