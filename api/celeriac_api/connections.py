"""Bounds the time and the memory that a client can take outside any route.

uvicorn only closes connections that are idle between requests. A timer for each request would
slow every job, so the server looks at all its connections once a second instead.
"""

import asyncio
import socket
import sys
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import Response

from celeriac.errors import CeleriacError, TooLarge
from celeriac_api.one_write import OneWriteProtocol
from celeriac_api.problems import error_response
from celeriac_api.reading import MAX_BODY_BYTES

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED = 1000
MIN_BYTES_PER_S = 1024
_PACE_S, _PARTS_AT_ONCE = 0.001, 2


class RequestTimeout(CeleriacError):
    code = "request_timeout"


class Pacer:
    """Lets refused bodies be read a part at a time. All at once, they would fill the event loop."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()

    def add(self, resume: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(_PACE_S, self._resume_some)
        self._waiting.append(resume)

    def _resume_some(self) -> None:
        for _ in range(min(len(self._waiting), _PARTS_AT_ONCE)):
            self._waiting.popleft()()
        if self._waiting:
            asyncio.get_running_loop().call_later(_PACE_S, self._resume_some)


def seconds_behind(before: float, body_bytes: int) -> float:
    """How far a sender lags the slowest allowed rate, one second later. It can't save time up."""
    return max(0.0, before + 1 - body_bytes / MIN_BYTES_PER_S)


def drop_readers_that_stop(listener: socket.socket, timeout_s: int) -> None:
    """Only the kernel can tell a slow reader from one that has stopped. Connections inherit it."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_s * 1000)


class BoundedProtocol(OneWriteProtocol):
    def __init__(self, timeout_s: int, pacer: Pacer, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout_s = timeout_s
        self._pacer = pacer
        self._is_in_body = False
        self._head_bytes = 0
        """Since the last end of a head or part of a body, so trailers count too."""
        self._new_body_bytes = 0
        self._discarded_bytes = 0
        self._behind_s = 0.0
        self._closes_after_body = False

    def data_received(self, data: bytes) -> None:
        room = MAX_HEAD_BYTES - self._head_bytes
        if len(data) > room > 0 and not self._is_in_body:
            self.data_received(data[:room])
            if not self.transport.is_closing():
                self.data_received(data[room:])
            return
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes >= MAX_HEAD_BYTES:
            self._end_with(TooLarge(f"The URL and headers are over {MAX_HEAD_BYTES >> 10} KiB."))
        elif len(self.pipeline) > MAX_PIPELINED:
            self.transport.close()
        elif self._is_in_body and self.cycle.response_complete:
            self._pace_discarding(len(data))

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._is_in_body, self._head_bytes, self._behind_s = True, 0, 0.0
        # Closing on unread data resets the connection, and a sender would lose its answer.
        self._closes_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._discarded_bytes <= MAX_BODY_BYTES:  # A refused body can't go on for ever.
            self._new_body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body, self._head_bytes, self._behind_s = False, 0, 0.0
        self._new_body_bytes = self._discarded_bytes = 0
        super().on_message_complete()
        if self._closes_after_body:
            self.cycle.keep_alive = False
            if self.cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_in_body and self.cycle.response_complete and not self.transport.is_closing():
            self._pace_discarding(len(self.cycle.body))
            self.cycle.body = bytearray()

    def check_progress(self) -> None:
        """Call it once a second. Time counts only while the gateway is waiting for the client."""
        body_bytes, self._new_body_bytes = self._new_body_bytes, 0
        if not self._waits_for_client() and not body_bytes:
            return
        self._behind_s = seconds_behind(self._behind_s, body_bytes)
        if self._behind_s <= (timeout_s := self._timeout_s):
            return
        if self._is_in_body:
            message = f"The body came at under {MIN_BYTES_PER_S} bytes a second for {timeout_s} s."
            self._end_with(RequestTimeout(message))
        else:
            self.transport.close()

    def _waits_for_client(self) -> bool:
        if self.cycle and not self.cycle.response_complete:
            is_held_up = self.cycle.waiting_for_100_continue or self.flow.read_paused
            return self._is_in_body and not (is_held_up or self.pipeline)
        if self._is_in_body or self._head_bytes or not self.cycle:
            return True
        # It is idle. uvicorn has no timer for that if a refused body came after its answer.
        self.timeout_keep_alive_task = self.timeout_keep_alive_task or self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
        return False

    def _pace_discarding(self, size: int) -> None:
        self._discarded_bytes += size
        if not self.flow.read_paused:
            self.flow.pause_reading()
            self._pacer.add(self._resume_reading)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _end_with(self, error: CeleriacError) -> None:
        if self._is_in_body:
            path, may_answer = self.cycle.scope["path"], not self.cycle.response_started
        else:
            path, may_answer = "", not self.cycle or self.cycle.response_complete
        if may_answer and not self.pipeline:
            self.transport.write(_last_answer(error_response(error, path)))
        self.transport.close()


def _last_answer(response: Response) -> bytes:
    status = HTTPStatus(response.status_code)
    lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
    lines += map(b": ".join, response.raw_headers)
    return b"\r\n".join([*lines, b"", response.body])
