"""HTTP load on loopback. It shares cores with the server, so it speaks HTTP at little cost."""

import asyncio
import gc
import itertools
import json
import math
import random
import time
from dataclasses import dataclass

import httptools
import uvloop

_TIMEOUT_S = 330


@dataclass(slots=True)
class Reply:
    number: int
    """Which request this answers, from 0."""
    sent_s: float
    """When the request was due, from the start of the load."""
    latency_s: float
    status: int
    """0 if the connection failed or the answer never came."""
    body: bytes

    def json(self):
        return json.loads(self.body)


def post(path, document, **headers):
    """The bytes of a request. Underscores in a header's name stand for dashes."""
    body = json.dumps(document).encode()
    headers = {"content_type": "application/json", "content_length": len(body), **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{lines}\r\n".encode() + body


def get(path):
    return f"GET {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n".encode()


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.answer, self.chunks = transport, None, []
        self.parser = httptools.HttpResponseParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        if not self.parser.should_keep_alive():
            self.transport.close()
        self.give(self.parser.get_status_code())

    def connection_lost(self, _error):
        self.give(0)

    def give(self, status):
        if self.answer and not self.answer.done():
            self.answer.set_result((status, b"".join(self.chunks)))
        self.chunks = []


class Pool:
    """Keep-alive connections to one port, as many as are needed at once."""

    def __init__(self, port):
        self._port, self._idle = port, []

    async def send(self, request, timeout_s=_TIMEOUT_S):
        """Gives the status and the body."""
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        try:
            connection = (
                self._idle.pop()
                if self._idle
                else (await loop.create_connection(_Connection, "127.0.0.1", self._port))[1]
            )
        except OSError:
            return 0, b""
        connection.answer = loop.create_future()
        connection.transport.write(request)
        timer = loop.call_later(timeout_s, connection.transport.abort)
        answer = await connection.answer
        timer.cancel()
        self._idle.append(connection)
        return answer

    def close(self):
        for connection in self._idle:
            connection.transport.close()


def closed_loop(port, request_for, clients, seconds=math.inf, count=math.inf):
    """Each client sends `request_for(number)` when its last is answered, until either limit."""
    assert min(seconds, count) < math.inf

    async def run():
        pool, replies, numbers, start = Pool(port), [], itertools.count(), time.perf_counter()

        async def client():
            while (sent_s := time.perf_counter() - start) < seconds and (
                number := next(numbers)
            ) < count:
                answer = await pool.send(request_for(number))
                replies.append(Reply(number, sent_s, time.perf_counter() - start - sent_s, *answer))

        await asyncio.gather(*(client() for _ in range(clients)))
        pool.close()
        return replies

    return _uncollected(run())


def open_loop(port, request_for, phases, seed=0, timeout_s=_TIMEOUT_S):
    """Poisson arrivals through `phases` of (rate, seconds), whatever the server does.

    Latency counts from when a request was due, so a late sender can't hide a slow server.
    """

    async def run():
        pool, replies, pending, start = Pool(port), [], set(), time.perf_counter()

        async def send(number, due_s):
            answer = await pool.send(request_for(number), timeout_s)
            replies.append(Reply(number, due_s, time.perf_counter() - start - due_s, *answer))

        for number, due_s in enumerate(_arrivals(phases, random.Random(seed))):
            # The loop's timers count whole milliseconds, so a request may leave that much early.
            if (early_s := due_s - (time.perf_counter() - start)) > 0.001:
                await asyncio.sleep(early_s)
            task = asyncio.create_task(send(number, min(due_s, time.perf_counter() - start)))
            pending.add(task)
            task.add_done_callback(pending.discard)
        await asyncio.gather(*pending)
        pool.close()
        return replies

    return _uncollected(run())


def _uncollected(coroutine):
    """A pause of this process's collector would count as the server's latency."""
    gc.disable()
    try:
        return uvloop.run(coroutine)
    finally:
        gc.enable()


def _arrivals(phases, rng):
    end_s = 0.0
    for rate, seconds in phases:
        due_s, end_s = end_s, end_s + seconds
        while (due_s := due_s + rng.expovariate(rate)) < end_s:
            yield due_s


def percentile(values, share):
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def throughput(replies):
    """Answers with status 200 per second, from the first request to the last answer."""
    span_s = max(reply.sent_s + reply.latency_s for reply in replies)
    return sum(reply.status == 200 for reply in replies) / span_s
