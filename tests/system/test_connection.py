"""Many calls on one connection to Redis."""

import asyncio
import signal

import msgspec
import pytest
import uvloop
from redis.exceptions import ResponseError

from celeriac._queue import async_connection
from celeriac._queue.async_connection import AsyncConnection
from celeriac.errors import StoreUnavailable
from tests.harness import eventually


@pytest.fixture
def server(stack):
    return stack.start_redis()


@pytest.fixture
def with_connection(stack, server):
    async def run(scenario):
        connection = AsyncConnection(stack.redis_access)
        try:
            return await scenario(connection)
        finally:
            connection.close()

    return lambda scenario: uvloop.run(run(scenario))


def test_each_caller_gets_its_own_reply_among_errors_and_callers_that_left(with_connection):
    async def scenario(connection):
        await connection.command("PING")
        commands = [("ECHO", "left"), ("ECHO", "a" * 3_000_000), ("NO-SUCH",), ("GET", "none")]
        calls = [asyncio.create_task(connection.command(*words)) for words in commands]
        await asyncio.sleep(0)
        calls[0].cancel()
        return await asyncio.gather(*calls, connection.command("ECHO", "z"), return_exceptions=True)

    left, long, error, nothing, last = with_connection(scenario)

    assert isinstance(left, asyncio.CancelledError)
    assert isinstance(error, ResponseError)
    assert (long, nothing, last) == (b"a" * 3_000_000, None, b"z")


def test_a_call_behind_a_blocking_command_gets_its_own_reply_when_that_ends(with_connection, stack):
    async def scenario(connection):
        await connection.script("backlogs", models=["m"])
        call = asyncio.create_task(
            connection.script_after(("BLPOP", "wakeup", 0), "backlogs", models=["m"])
        )
        await asyncio.to_thread(eventually, lambda: stack.redis.info()["blocked_clients"])
        stack.redis.lpush("model.m", "message")
        stack.redis.lpush("wakeup", 1)
        return await call, await connection.command("ECHO", "next")

    (woken, backlogs), reply = with_connection(scenario)

    assert (woken, reply) == ([b"wakeup", b"1"], b"next")
    assert msgspec.msgpack.decode(backlogs)[0]["queued"] == [1, 0, 0]


def test_a_silent_redis_fails_the_calls_and_their_late_replies_reach_nobody(
    with_connection, server, monkeypatch
):
    monkeypatch.setattr(async_connection, "TIMEOUT_S", 1)

    async def scenario(connection):
        await connection.command("PING")
        server.send(signal.SIGSTOP)
        late = [connection.command("ECHO", "late") for _ in range(3)]
        failures = await asyncio.gather(*late, return_exceptions=True)
        server.send(signal.SIGCONT)
        return failures, await connection.command("ECHO", "fresh")

    failures, reply = with_connection(scenario)

    assert [type(failure) for failure in failures] == [StoreUnavailable] * 3
    assert reply == b"fresh"
