"""HTTP to the upstream, and what each kind of failure means for a job."""

import socket
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import Any

import aiohttp
import msgspec

from celeriac._client.sse import EventParser
from celeriac.errors import CeleriacError, InvalidInput

Json = dict[str, Any]

_AWAY_OR_BUSY = (408, 429, 502, 503, 504, 529)
_INPUT_FAULTS = (400, 413, 422)
# As OpenAI and Celeriac, llama.cpp, vLLM and SGLang say it.
_TOO_LONG = ("context_length_exceeded", "exceed_context_size", "context length")
_CONNECT_S = 5
_MAX_QUOTE_LENGTH = 500
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class UpstreamError(CeleriacError):
    """Asking again would not help."""


class Broken(UpstreamError):
    """The upstream took the request and then failed, which the request may have caused."""


class Unavailable(Exception):
    """The upstream is away or busy, which says nothing of the request."""

    def __init__(self, cause: str, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class Upstream:
    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        self._url = url
        self._api_key = api_key
        self._model = model

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at its first use, since that needs a running event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_socket_with_keepalive),
            # A busy upstream may hold a request in silence for any time.
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, path: str, body: Json) -> Json:
        async with self._request(path, body | {"model": await self._model_name()}) as response:
            return _document(await response.read())

    async def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """Closing it closes the connection, which is how these servers learn of a cancel."""
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        body = body | streamed | {"model": await self._model_name()}
        async with self._request(path, body) as response:
            if response.content_type != "text/event-stream":
                raise UpstreamError(f"The upstream sent {response.content_type}, not a stream.")
            parser = EventParser()
            try:
                async for data in response.content.iter_any():
                    for event in parser.feed(data):
                        if event.data not in (b"", b"[DONE]"):
                            yield _document(event.data)
            except Unavailable:  # Too late to send it again as if nothing had come.
                raise cut_off() from None

    async def _model_name(self) -> str:
        if self._model is None:
            async with self._request("/models", None) as response:
                names = [str(it["id"]) for it in _document(await response.read()).get("data", ())]
            if len(names) != 1:
                listed = ", ".join(names)[:_MAX_QUOTE_LENGTH] or "none"
                raise UpstreamError(f"Set options.model to one of the upstream's models: {listed}.")
            (self._model,) = names
        return self._model

    @asynccontextmanager
    async def _request(self, path: str, body: Json | None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            try:
                response = await self._send(path, body)
            except (aiohttp.ServerDisconnectedError, ConnectionResetError, aiohttp.ClientOSError):
                # The upstream may only have closed a kept connection just as it was used again.
                response = await self._send(path, body)
            content = b"" if response.status == 200 else await response.read()
        except aiohttp.ClientSSLError as error:
            raise UpstreamError(f"TLS to the upstream failed: {error.os_error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        async with response:
            if response.status != 200:
                raise refusal(response.status, response.headers, content)
            try:
                yield response
            except aiohttp.ClientError:
                raise cut_off() from None

    async def _send(self, path: str, body: Json | None) -> aiohttp.ClientResponse:
        if body is None:
            return await self._session.get(self._url + path, allow_redirects=False)
        data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        return await self._session.post(self._url + path, data=data, allow_redirects=False)


def cut_off() -> Broken:
    return Broken("The upstream's answer was cut off.")


def refusal(status: int, headers: Mapping[str, str], content: bytes) -> Exception:
    said = _message(content)
    if status in (401, 403):
        # Some servers quote the key in their message.
        return UpstreamError(f"The upstream answered {status}. Check options.api_key_env.")
    if status in _INPUT_FAULTS:
        is_too_long = any(sign.encode() in content for sign in _TOO_LONG)
        lead = "The input is too long for the upstream" if is_too_long else "The upstream refused"
        return InvalidInput(f"{lead}: {said}")
    message = f"The upstream answered {status}: {said}"
    if headers.get("x-should-retry") == "false":
        return UpstreamError(message)
    if status in _AWAY_OR_BUSY:
        return Unavailable(f"It answered {status}.", _retry_after_s(headers))
    return Broken(message) if status >= 500 else UpstreamError(message)


def _document(content: bytes) -> Json:
    try:
        document: Json = msgspec.json.decode(content, type=Json)
    except ValueError:
        raise UpstreamError("The upstream's answer is not a JSON object.") from None
    if error := document.get("error"):  # How a stream tells of a late failure.
        code = error.get("code") if isinstance(error, dict) else None
        is_input_fault = isinstance(error, dict) and error.get("type") == "invalid_request_error"
        raise refusal(code if type(code) is int else 400 if is_input_fault else 500, {}, content)
    return document


def _message(content: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        document = msgspec.json.decode(content, type=Json)
        return str(document.get("error", document)["message"])[:_MAX_QUOTE_LENGTH]
    return " ".join(content.decode(errors="replace").split())[:_MAX_QUOTE_LENGTH]


def _retry_after_s(headers: Mapping[str, str]) -> float:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) * unit_s
    return 0


def _socket_with_keepalive(target: Any) -> socket.socket:
    """Tells a host that has vanished from one that is slow."""
    sock = socket.socket(*target[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock
