"""One job's events, over as many connections as it takes."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec

from celeriac._client.calls import Post, job_path, output_of, warn_of
from celeriac._client.connection import Connection
from celeriac._client.errors import (
    GatewayUnreachable,
    StreamRestarted,
    UnexpectedAnswer,
    WaitTimeout,
)
from celeriac._client.retries import RetryPolicy
from celeriac._client.sse import EventParser, RawEvent
from celeriac._jobs import Job, Progress
from celeriac.errors import CeleriacError, StoreUnavailable

OnQueued = Callable[[int | None, float | None], object] | None
"""Takes a waiting job's position and ETA."""

CANCEL_S = 2.0
"""How long a caller that leaves a stream is held up for, to cancel its job."""


class Queued(msgspec.Struct):
    position: int | None
    eta_s: float | None


class Text(msgspec.Struct):
    text: str


class Restart(msgspec.Struct):
    attempt: int


Event = Queued | Text | Progress | Restart | Job
_TYPE_OF: dict[bytes, type[Event]] = {
    b"queued": Queued,
    b"text": Text,
    b"progress": Progress,
    b"restart": Restart,
    b"done": Job,
}


class Stream:
    def __init__(
        self,
        connection: Connection,
        policy: RetryPolicy,
        job: str | Post,
        on_done: Callable[[Job], None] = lambda _: None,
    ) -> None:
        """`job` is an id, or the request that queues the job."""
        self.is_done = False
        self._on_done = on_done
        self.job_id = job if isinstance(job, str) else None
        self._post = job if isinstance(job, Post) else None
        self._body = b""
        self._connection = connection
        self._policy = policy
        self._response: aiohttp.ClientResponse | None = None
        self._parser = EventParser()
        self._events: deque[RawEvent] = deque()
        self._last_id = ""
        self._cancels = self._post is not None

    async def next(self) -> Event:
        """The job comes last."""
        while not self._events:
            await self._receive()
        name, data, _ = self._events.popleft()
        try:
            event = msgspec.json.decode(data, type=_TYPE_OF[name])
        except ValueError as error:
            raise UnexpectedAnswer(f"{self._connection.url} sent a bad event: {error}") from None
        if isinstance(event, Job):
            self.is_done, self._cancels = True, False
            self._on_done(event)
        return event

    def text_of(self, event: Event, on_queued: OnQueued) -> str:
        """For a caller that takes only text. Raises if that can't add up to the job's output."""
        if isinstance(event, Queued) and on_queued:
            on_queued(event.position, event.eta_s)
        elif isinstance(event, Job) and event.error:
            output_of(event)
        elif isinstance(event, Job):
            warn_of(event)
        elif isinstance(event, Restart):
            message = f"Job {self.job_id} began its text again, so the text so far is void."
            raise self._handed_over(StreamRestarted(message))
        return event.text if isinstance(event, Text) else ""

    async def close(self) -> None:
        """Cancels a job that this stream queued, unless its caller has been given its id."""
        self._disconnect()
        if self._cancels and self.job_id:
            path = job_path(self.job_id) + "/cancel"
            with suppress(CeleriacError):
                await self._connection.request("POST", path, Job, RetryPolicy(0, time.monotonic()))
        self._cancels = False
        self._connection.on_close.discard(self.close)

    async def _receive(self) -> None:
        if self._post and not self._body:
            self._body = await self._post.body.complete(self._connection, self._policy)
        try:
            # Each call gets its own time for retries, as anything that arrives ends an outage.
            await self._connection.retrying(self._policy, self._receive_once)
        except (GatewayUnreachable, StoreUnavailable) as error:
            if self.job_id is None:
                raise
            if time.monotonic() + error.retry_after_s >= self._policy.until:
                message = f"Job {self.job_id} had not ended when the wait ran out. It goes on."
                raise self._handed_over(WaitTimeout(message)) from None
            self._cancels = False
            error.add_note(f"Job {self.job_id} was accepted, and can be looked up later.")
            raise

    async def _receive_once(self, left_s: float) -> None:
        try:
            with self._connection.network_errors():
                response = self._response = self._response or await self._open(left_s)
                async with asyncio.timeout(self._policy.until - time.monotonic()):
                    if not (chunk := await response.content.readany()):
                        raise aiohttp.ServerDisconnectedError
        except BaseException:
            self._disconnect()
            raise
        for event in self._parser.feed(chunk):
            self._last_id = self._last_id if event.id is None else event.id.decode("latin-1")
            if event.name in _TYPE_OF:  # A later gateway may have more kinds.
                self._events.append(event)

    async def _open(self, left_s: float) -> aiohttp.ClientResponse:
        self._parser = EventParser()
        if self.job_id is None and self._post:
            path, _, headers = self._post
            response = await self._connection.open_events("POST", path, self._body, headers, left_s)
            self.job_id = response.headers.get("Location", "").rpartition("/")[2]
            # An async generator that was left with `break` is closed later than its client.
            self._connection.on_close.add(self.close)
            return response
        path = job_path(self.job_id or "") + "/events"
        headers = {"Last-Event-ID": self._last_id} if self._last_id else {}
        return await self._connection.open_events("GET", path, None, headers, left_s)

    def _disconnect(self) -> None:
        if response := self._response:
            self._response = None
            response.release()

    def _handed_over(self, error: StreamRestarted | WaitTimeout) -> CeleriacError:
        error.job_id, self._cancels = self.job_id or "", False
        return error
