"""HTTP to one gateway, with retries.

On aiohttp, because httpx's pool spends time on every open connection for each request, and
waiting jobs hold hundreds. Proxy variables are not read.
"""

import asyncio
import os
import random
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import aiohttp
from yarl import URL

from celeriac._client.errors import GatewayUnreachable, UnexpectedAnswer, read_answer
from celeriac._client.retries import RetryPolicy
from celeriac._jobs import Job
from celeriac.errors import CeleriacError, ConfigError

T = TypeVar("T")
Body = bytes | aiohttp.Payload | None

_DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_S = 5
_ANSWER_S = 60
"""For sending a request and reading its answer, on top of the wait that it asks for."""
_LAST_ANSWER_S = 2
"""The same, once the caller's time is up."""
_SILENT_STREAM_S = 20
"""A gateway sends a heartbeat every 5 s."""


class Connection:
    def __init__(self, url: str | None, api_key: str | None) -> None:
        self.url = _checked_url(url or os.environ.get("CELERIAC_URL") or _DEFAULT_URL)
        self._headers = {"Content-Type": "application/json"}
        if api_key := (api_key or os.environ.get("CELERIAC_API_KEY", "")).strip():
            if not re.fullmatch(r"[!-~]+", api_key):
                raise ConfigError("The API key has a space or a character that no key has.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.on_retry: Callable[[CeleriacError], None] = lambda _: None
        self.on_close: set[Callable[[], Awaitable[None]]] = set()
        # A session works only on the loop that made it, and a forked child has a loop of its own.
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    async def request(
        self,
        method: str,
        path: str,
        answer: type[T],
        policy: RetryPolicy,
        *,
        query: Mapping[str, str] | None = None,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        wait_s: float = 0,
    ) -> T:
        """With `wait_s`, the gateway is asked to wait that long, or for what time is left."""

        async def send(left_s: float) -> T:
            held_s = min(wait_s, left_s)
            target = f"{path}?wait_s={held_s:.3f}" if wait_s else path
            return await self.ask(
                method, target, answer, left_s, held_s, query=query, body=body, headers=headers
            )

        return await self.retrying(policy, send)

    async def ask(
        self,
        method: str,
        path: str,
        answer: type[T],
        left_s: float,
        extra_s: float,
        *,
        query: Mapping[str, str] | None = None,
        body: Body = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """One try of a request that may take `extra_s` longer than most."""
        url, total_s = self.url + path, min(extra_s + _ANSWER_S, left_s + _LAST_ANSWER_S)
        timeout = aiohttp.ClientTimeout(total=total_s, sock_connect=_CONNECT_S)
        with self.network_errors():
            async with await self._send(method, url, query, body, headers, timeout) as response:
                content = await response.read()
        return read_answer(answer, self.url, response.status, response.headers, content)

    async def open(self, path: str) -> aiohttp.ClientResponse:
        """Gives the answer to a GET, whose body is still to be read. Use it in `network_errors`."""
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_ANSWER_S)
        return await self._send("GET", self.url + path, None, None, None, timeout)

    async def open_events(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], left_s: float
    ) -> aiohttp.ClientResponse:
        """Gives an event stream whose body is still to be read. Use it in `network_errors`."""
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_SILENT_STREAM_S)
        async with asyncio.timeout(min(_ANSWER_S, left_s + _LAST_ANSWER_S)):
            response = await self._send(method, self.url + path, None, body, headers, timeout)
            if response.status == 200 and response.content_type == "text/event-stream":
                return response
            read_answer(Job, self.url, response.status, response.headers, await response.read())
        raise UnexpectedAnswer(f"{self.url} did not answer with events.")

    async def retrying(self, policy: RetryPolicy, attempt: Callable[[float], Awaitable[T]]) -> T:
        """`attempt` takes the seconds that the caller has left."""
        failing_since: float | None = None
        while True:
            try:
                return await attempt(max(0.0, policy.until - time.monotonic()))
            except CeleriacError as error:
                now = time.monotonic()
                failing_since = failing_since or now
                pause_s = policy.pause_s(error, now - failing_since, now, random.random())
                if pause_s is None:
                    raise
                self.on_retry(error)
                if policy.outwaits(error):
                    failing_since = None  # An outage that follows gets its full time.
            await asyncio.sleep(pause_s)

    async def close(self) -> None:
        await asyncio.gather(*(close() for close in self.on_close))
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()

    @contextmanager
    def network_errors(self) -> Iterator[None]:
        """Raises aiohttp's errors as ours."""
        try:
            yield
        except aiohttp.ClientSSLError as error:
            raise ConfigError(f"TLS to {self.url} failed: {error.os_error}") from error
        except aiohttp.ClientResponseError as error:
            raise UnexpectedAnswer(f"{self.url} did not answer in HTTP.") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise GatewayUnreachable(f"No gateway answers at {self.url}: {_why(error)}.") from error

    async def _send(
        self,
        method: str,
        url: str,
        query: Mapping[str, str] | None,
        body: Body,
        headers: Mapping[str, str] | None,
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        if "opentelemetry.trace" in sys.modules:  # Or else the application can have no span.
            from celeriac._tracing.propagation import current_headers

            headers = {**current_headers(), **(headers or {})}
        return await self._session().request(
            method,
            url,
            params=query,
            data=body,
            headers=headers,
            timeout=timeout,
            allow_redirects=False,
        )

    def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), headers=self._headers
            )
        return self._sessions[loop]


def _checked_url(text: str) -> str:
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    has_extras = url.raw_user or url.raw_password or url.query_string or url.fragment
    if url.scheme not in ("http", "https") or not url.raw_host or has_extras:
        # The URL stays out of the message, since it may hold a password.
        raise ConfigError(
            f"The gateway's URL must look like {_DEFAULT_URL}, with no login and no query."
        )
    return str(url).rstrip("/")


def _why(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host's name can't be resolved"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection was lost"
