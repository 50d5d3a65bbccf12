"""The stream of a chat or a completion: the events of its choices' jobs, as chunks."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import msgspec

from celeriac._jobs import Ended
from celeriac._openai.calls import Json
from celeriac._openai.generation import ChoicesCall
from celeriac._queue.lookup import Live
from celeriac_api import sse
from celeriac_api.gateway import Gateway
from celeriac_api.job_events import Done, Event, Restart, Text, job_events
from celeriac_api.openai.running import Frames, restarted

_DONE = sse.frame(msgspec.Raw(b"[DONE]"))


async def chunks(gateway: Gateway, call: ChoicesCall, jobs: Sequence[Live | Ended]) -> Frames:
    has_usage = bool(call.stream_options and call.stream_options.include_usage)
    head = call.head(jobs[0].record, call.chunk_object) | ({"usage": None} if has_usage else {})
    begun: set[int] = set()
    ended: dict[int, Ended] = {}
    async with aclosing(_interleaved(gateway, jobs)) as events:
        async for index, event in events:
            choices: list[Json] = []
            match event:
                case Text(text):
                    choices = [call.delta(text)]
                case Done(job):
                    choices, ended[index] = call.closing(index, job), job
                case Restart() if index in begun:
                    raise restarted()
            if choices and index not in begun:
                begun.add(index)
                choices = call.opening(index) + choices
            yield [sse.frame(head | {"choices": [{"index": index} | it]}) for it in choices]
    usage = {"choices": [], "usage": call.usage([ended[index] for index in sorted(ended)])}
    yield [sse.frame(head | usage), _DONE] if has_usage else [_DONE]


async def _interleaved(
    gateway: Gateway, jobs: Sequence[Live | Ended]
) -> AsyncGenerator[tuple[int, Event], None]:
    """Each event with its job's index."""
    if len(jobs) == 1:  # Tasks and a queue would add two turns of the event loop to each piece.
        async with aclosing(job_events(gateway, jobs[0])) as events:
            async for event in events:
                yield 0, event
        return

    arrivals: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue(len(jobs))

    async def forward(index: int) -> None:
        try:
            async with aclosing(job_events(gateway, jobs[index])) as events:
                async for event in events:
                    await arrivals.put((index, event))
        except Exception as error:
            await arrivals.put(error)

    tasks, left = [asyncio.create_task(forward(index)) for index in range(len(jobs))], len(jobs)
    try:
        while left:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            left -= isinstance(arrival[1], Done)
            yield arrival
    finally:
        for task in tasks:
            task.cancel()
