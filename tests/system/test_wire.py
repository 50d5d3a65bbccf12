"""Many calls on one connection to Redis."""

import asyncio
import signal

import pytest
import uvloop
from redis.exceptions import ResponseError

from celeriac.errors import StoreUnavailable
from celeriac.store import connection, intake
from celeriac.store.connection import AsyncStore
from tests.harness import eventually


@pytest.fixture
def server(stack):
    return stack.start_redis()


@pytest.fixture
def with_store(stack, server):
    async def run(scenario):
        store = AsyncStore(stack.redis_url)
        try:
            return await scenario(store)
        finally:
            store.close()

    return lambda scenario: uvloop.run(run(scenario))


def test_each_caller_gets_its_own_reply_among_errors_and_callers_that_left(with_store):
    async def scenario(store):
        await store.command("PING")
        commands = [("ECHO", "left"), ("ECHO", "a" * 3_000_000), ("NO-SUCH",), ("GET", "none")]
        calls = [asyncio.create_task(store.command(*words)) for words in commands]
        await asyncio.sleep(0)
        calls[0].cancel()
        return await asyncio.gather(*calls, store.command("ECHO", "z"), return_exceptions=True)

    left, long, error, nothing, last = with_store(scenario)

    assert isinstance(left, asyncio.CancelledError)
    assert isinstance(error, ResponseError)
    assert (long, nothing, last) == (b"a" * 3_000_000, None, b"z")


def test_a_call_behind_a_blocking_command_gets_its_own_reply_when_that_ends(with_store, stack):
    async def scenario(store):
        await store.run(intake.backlogs(["m"]))
        call = asyncio.create_task(store.run(intake.backlogs(["m"]), after=("BLPOP", "bell", 0)))
        await asyncio.to_thread(eventually, lambda: stack.redis.info()["blocked_clients"])
        stack.redis.lpush("model.m", "message")
        stack.redis.lpush("bell", 1)
        return await call, await store.command("ECHO", "next")

    (backlog,), reply = with_store(scenario)

    assert (backlog.queued, reply) == ((1, 0, 0), b"next")


def test_a_silent_redis_fails_the_calls_and_their_late_replies_reach_nobody(
    with_store, server, monkeypatch
):
    monkeypatch.setattr(connection, "_TIMEOUT_S", 1)

    async def scenario(store):
        await store.command("PING")
        server.send(signal.SIGSTOP)
        late = [store.command("ECHO", "late") for _ in range(3)]
        failures = await asyncio.gather(*late, return_exceptions=True)
        server.send(signal.SIGCONT)
        return failures, await store.command("ECHO", "fresh")

    failures, reply = with_store(scenario)

    assert [type(failure) for failure in failures] == [StoreUnavailable] * 3
    assert reply == b"fresh"
