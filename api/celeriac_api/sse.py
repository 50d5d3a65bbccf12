"""Answering with server-sent events."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

# No blank line follows it: after an id, the `openai` client would take that for an empty event.
HEARTBEAT = b": ping\n"

# The second keeps nginx from holding events back.
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def frame(data: Any, event: str | None = None, id: str | None = None) -> bytes:
    """`data` goes as JSON. A `msgspec.Raw` goes as it is."""
    return format_sse_event(data_str=msgspec.json.encode(data).decode(), event=event, id=id)


class EventStream(EventSourceResponse):
    """Takes the next frame only once the socket has room, so a slow reader piles nothing up."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        headers: Mapping[str, str] | None = None,
        on_leave: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        """`on_leave` is awaited if the response ends before the frames do."""
        super().__init__(frames, headers={**_HEADERS, **(headers or {})})
        self._frames = frames
        self._on_leave = on_leave
        self._is_complete = False

    async def stream_response(self, send: Send) -> None:
        await super().stream_response(send)
        self._is_complete = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._frames):
                await super().__call__(scope, receive, send)
        finally:
            if self._on_leave and not self._is_complete:
                await self._on_leave()
