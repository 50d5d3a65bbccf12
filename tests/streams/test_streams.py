"""Streams through a real gateway and Redis, from replicas that a test moves step by step."""

import json
import signal
import socket
import subprocess
from contextlib import closing
from itertools import islice

import pytest

from celeriac import AsyncClient, Client, JobFailed, StreamRestarted, UnknownModel, WaitTimeout
from celeriac._processes import allow_many_connections
from celeriac._queue import keys, leases
from celeriac._queue.event_log import PAGE
from celeriac._queue.settlements import Outcome
from celeriac_workers.replica.yielding import MAX_YIELDS
from tests.harness import CELERIAC, eventually
from tests.queue.parts import MODEL, on_a_queue
from tests.queue.replicas import Counting, replica_of
from tests.streams.reading import events, first_texts, names, parse, text_of

FREELY = 10**9
AWKWARD = "é{}\r\n\ndata: 🥬"


def counted(goal, form="{} "):
    return "".join(map(form.format, range(goal)))


async def queue_streamed(queue, goal, **fields):
    return (await queue.submit(goal, streamed=True, **fields)).record.id


async def begun_on_a_lost_replica(queue, goal, steps, **options):
    """Gives a job that is queued again, and what a reader saw of its first steps."""
    job_id, engine = await queue_streamed(queue, goal), Counting(steps, **options)
    async with replica_of(queue, engine, "lost"):
        seen = first_texts(queue.stack.api, job_id, steps)
        await leases.release(queue.redis, leases.Exit("lost", "stopped"))
    return job_id, seen


async def answered(queue, output):
    """Gives the id of a job that ended with this output, and never had a log."""
    job_id, consumer = (await queue.submit(takes_file=True)).record.id, await queue.replica()
    await consumer.exchange(MODEL, 1, 0)
    consumer.finish(job_id, Outcome("succeeded", output=json.dumps(output).encode()))
    await consumer.settle(queue.redis)
    return job_id


@on_a_queue
async def test_a_streamed_post_answers_with_each_piece_and_then_the_job(queue):
    api = queue.stack.api
    async with replica_of(queue, Counting(FREELY, AWKWARD)):
        for response in (api.predict(MODEL, 5, stream=True), api.submit(MODEL, 5, stream=True)):
            *texts, done = [it for it in parse(response.iter_lines()) if it.name != "queued"]

            assert [it.data for it in texts] == [{"text": AWKWARD.format(n)} for n in range(5)]
            assert (done.name, done.data) == ("done", api.get(response.headers["location"]).json())


@on_a_queue
async def test_every_id_resumes_exactly_from_the_log_the_result_and_history(queue):
    stack, job_id = queue.stack, await queue_streamed(queue, 6)
    async with replica_of(queue, Counting(FREELY, AWKWARD)):
        *texts, done = [it for it in events(stack.api, job_id) if it.id]

    def check(most_pieces):
        for count, last_id in enumerate([None, *(it.id for it in texts)]):
            rest = list(events(stack.api, job_id, last_id))
            assert text_of(texts[:count] + rest) == counted(6, AWKWARD)
            assert names(rest) == ["text"] * min(6 - count, most_pieces) + ["done"]
            assert rest[-1] == done

    check(most_pieces=6)
    assert 0 < stack.redis.ttl(keys.EVENTS + job_id) <= 600
    stack.redis.delete(keys.EVENTS + job_id)
    check(most_pieces=1)
    keeper = stack.keeper(CELERIAC_RESULT_TTL_S="1")
    eventually(lambda: not stack.redis.keys("celery-task-meta-*"))
    keeper.stop()
    check(most_pieces=1)
    after_done = stack.api.get(f"/v1/jobs/{job_id}/events", headers={"Last-Event-ID": done.id})
    assert after_done.status_code == 204


@on_a_queue
async def test_a_job_that_asked_for_no_stream_begins_one_for_its_first_reader(queue):
    api, engine = queue.stack.api, Counting(steps=3)
    job_id = api.queue(MODEL, 20)
    async with replica_of(queue, engine):
        eventually(lambda: engine.steps == 3)
        stream = events(api, job_id)
        first = next(stream)
        engine.allowed.release(17)
        rest = list(stream)

    assert first.data["text"] == counted(3)
    assert text_of([first, *rest]) == counted(20)
    assert queue.stack.redis.ttl(keys.EVENTS + job_id) > 0


@on_a_queue
async def test_any_model_gives_the_text_of_its_output_and_no_other(queue):
    for output, text in [({"text": "ab"}, "ab"), ({"text": 5}, ""), ("ab", ""), (None, "")]:
        stream = list(events(queue.stack.api, await answered(queue, output)))

        assert (text_of(stream), stream[-1].data["output"]) == (text, output)


@on_a_queue
async def test_a_waiting_reader_sees_its_position_fall_and_its_job_canceled_or_expired(queue):
    api = queue.stack.api
    ahead, job_id = api.queue(MODEL, 1), api.queue(MODEL, 1)
    stream = events(api, job_id)

    assert next(stream) == ("queued", {"position": 1, "eta_s": None}, None)
    api.post(f"/v1/jobs/{ahead}/cancel")
    assert next(stream).data["position"] == 0
    api.post(f"/v1/jobs/{job_id}/cancel")
    assert [it.data["status"] for it in stream] == ["canceled"]
    *_, done = events(api, api.queue(MODEL, 1, deadline_s=0.2))
    assert done.data["status"] == "expired"


@on_a_queue
async def test_a_bad_id_is_refused_before_any_event(queue):
    api = queue.stack.api
    path = f"/v1/jobs/{api.queue(MODEL, 1)}/events"

    assert api.get("/v1/jobs/nothing/events").json()["code"] == "unknown_job"
    assert api.predict("nothing", 1, stream=True).json()["code"] == "unknown_model"
    for last_id in ("3", "-1-00000000", "1-xyz", "9" * 5000 + "-00000000"):
        problem = api.get(path, headers={"Last-Event-ID": last_id}).json()
        assert (problem["status"], problem["detail"][:13]) == (422, "Last-Event-ID")


@on_a_queue
async def test_a_model_that_cant_continue_restarts_only_the_readers_whose_text_is_void(queue):
    api = queue.stack.api
    job_id, seen = await begun_on_a_lost_replica(queue, 9, steps=3, gives_tokens=False)
    live = events(api, job_id)
    assert [it for it in islice(live, 4) if it.id] == seen
    with Client(api.url) as client:
        texts = client.job(job_id).stream()
        assert list(islice(texts, 3)) == ["0 ", "1 ", "2 "]

        async with replica_of(queue, Counting(FREELY, "<{}>", gives_tokens=False)):
            restart, *rest = [it for it in live if it.id]
        with pytest.raises(StreamRestarted) as raised:
            next(texts)

    assert (restart.name, restart.data, raised.value.job_id) == ("restart", {"attempt": 2}, job_id)
    assert text_of(rest) == counted(9, "<{}>")
    assert list(events(api, job_id)) == list(events(api, job_id, restart.id)) == rest
    assert list(events(api, job_id, rest[3].id)) == rest[4:]
    queue.stack.redis.delete(keys.EVENTS + job_id)
    assert names(events(api, job_id, seen[-1].id)) == ["restart", "text", "done"]
    assert text_of(rest[:4] + list(events(api, job_id, rest[3].id))) == counted(9, "<{}>")


@on_a_queue
async def test_another_version_begins_again_which_a_reader_of_the_same_text_never_learns(queue):
    job_id, seen = await begun_on_a_lost_replica(queue, 9, steps=3)
    engine = Counting(FREELY)
    async with replica_of(queue, engine, version="other"):
        rest = list(events(queue.stack.api, job_id, seen[-1].id))

    assert engine.resumed_from == [[]]
    assert (text_of(seen + rest), set(names(rest))) == (counted(9), {"text", "done"})


@on_a_queue
async def test_a_log_that_loses_its_end_as_in_a_failover_is_continued_from_what_is_left(queue):
    job_id, engine = await queue_streamed(queue, 9), Counting(steps=5)
    async with replica_of(queue, engine):
        stream = (it for it in events(queue.stack.api, job_id) if it.id)
        seen = list(islice(stream, 5))
        queue.stack.redis.ltrim(keys.EVENTS + job_id, 0, 2)
        engine.allowed.release()
        eventually(lambda: len(engine.resumed_from) == 2)
        engine.allowed.release(9)
        rest = list(stream)

    assert engine.resumed_from == [[], [0, 1]]
    assert (text_of(seen + rest), set(names(rest))) == (counted(9), {"text", "done"})


@on_a_queue
async def test_a_stalled_reader_holds_up_no_job_and_then_misses_nothing(queue):
    api, goal, form = queue.stack.api, 8 * PAGE, "{:>9000}"
    job_id = await queue_streamed(queue, goal)
    with closing(events(api, job_id)) as stream:
        assert next(stream).name == "queued"
        async with replica_of(queue, Counting(FREELY, form)):
            await queue.producer.find(job_id, wait_s=60)
        *texts, done = stream

    assert [it.data["text"] for it in texts if it.id] == list(map(form.format, range(goal)))
    assert done.data["status"] == "succeeded"


@on_a_queue
async def test_a_thousand_open_streams_add_no_connection_to_redis(queue):
    allow_many_connections()
    stack, job_id = queue.stack, queue.stack.api.queue(MODEL, 1)
    before = stack.redis.info("stats")["total_connections_received"]
    readers = [socket.create_connection(("127.0.0.1", stack.api.port), 60) for _ in range(1000)]
    for reader in readers:
        reader.sendall(f"GET /v1/jobs/{job_id}/events HTTP/1.1\r\nhost: x\r\n\r\n".encode())
    files = [reader.makefile("rb") for reader in readers]

    assert all(b"event: queued\n" in lines for lines in files)
    stack.api.post(f"/v1/jobs/{job_id}/cancel")
    assert all(b"event: done\n" in lines for lines in files)
    # The test's own producer may still be connecting.
    assert stack.redis.info("stats")["total_connections_received"] - before <= 2
    for each in (*files, *readers):
        each.close()


@on_a_queue
async def test_the_client_goes_on_through_a_gateway_that_stops(queue):
    gateway, engine, waits = queue.stack.gateway_process, Counting(steps=2), []
    with Client(gateway.api.url) as client:
        job = client.submit(MODEL, 6)
        with pytest.raises(WaitTimeout):
            list(job.stream(timeout_s=0.3, on_queued=lambda *place: waits.append(place)))
        async with replica_of(queue, engine):
            stream = job.stream()
            texts = list(islice(stream, 2))
            gateway.stop()
            engine.allowed.release(4)
            gateway.start()
            texts += stream

    assert texts == [f"{n} " for n in range(6)]
    assert (job.status, job.output, waits) == ("succeeded", {"text": counted(6)}, [(0, None)])
    assert "Traceback" not in gateway.log()


@on_a_queue
async def test_leaving_a_stream_cancels_only_a_job_that_the_caller_has_no_id_for(queue):
    api, engine = queue.stack.api, Counting(FREELY)

    def running():
        return [job["id"] for job in api.get("/v1/jobs?status=running").json()["jobs"]]

    async with replica_of(queue, engine):
        with Client(api.url) as client:
            job = client.submit(MODEL, -1)
            assert next(job.stream()).startswith("0 ")
            assert next(client.stream(MODEL, -1)) == "0 "
        async with AsyncClient(api.url) as client:
            async for _ in client.stream(MODEL, -1):
                break
        try:
            assert running() == [job.id]
        finally:
            for job_id in running():
                api.post(f"/v1/jobs/{job_id}/cancel")


@on_a_queue
async def test_the_async_client_streams_and_raises_as_predict_does(queue):
    async with AsyncClient(queue.stack.api.url) as client:
        async with replica_of(queue, Counting(FREELY, AWKWARD)):
            assert "".join([it async for it in client.stream(MODEL, 4)]) == counted(4, AWKWARD)
        job = await client.submit(MODEL, 1)
        await job.cancel()

        with pytest.raises(JobFailed, match="canceled"):
            await anext(job.stream())
        with pytest.raises(UnknownModel):
            await anext(client.stream("nothing", 1))


@on_a_queue
async def test_predict_prints_text_as_it_comes_and_ctrl_c_cancels(queue):
    stack, engine = queue.stack, Counting(steps=5)
    command = ["predict", MODEL, "3", "--stream", "--url", stack.api.url]
    async with replica_of(queue, engine):
        assert stack.run(*command).stdout == "0 1 2 \n"
        with subprocess.Popen([*CELERIAC, *command], stdout=subprocess.PIPE) as predict:
            assert predict.stdout.read(4) == b"0 1 "
            (job,) = stack.api.get("/v1/jobs?status=running").json()["jobs"]
            predict.send_signal(signal.SIGINT)

        assert stack.api.job(job["id"])["status"] == "canceled"


@on_a_queue
async def test_a_low_job_yields_to_a_high_one_and_goes_on_from_its_tokens(queue):
    api, engine = queue.stack.api, Counting(steps=3)
    low = [api.queue(MODEL, 9, priority="low") for _ in range(engine.max_jobs)]
    async with replica_of(queue, engine):
        eventually(lambda: engine.steps == 3)
        high = api.queue(MODEL, 2, priority="high")
        eventually(lambda: list(engine.jobs) == [*low[:-1], high])
        stream = events(api, low[-1])
        waiting, first = next(stream), next(stream)
        engine.allowed.release(100)
        *rest, done = stream

    assert (waiting.name, first.data["text"]) == ("queued", counted(3))
    assert engine.resumed_from[engine.max_jobs :] == [[], [0, 1, 2]]
    assert (text_of([first, *rest]), done.data["attempts"]) == (counted(9), 1)


@on_a_queue
async def test_a_job_yields_only_so_often(queue):
    api, engine = queue.stack.api, Counting(steps=0)
    engine.max_jobs, low = 1, api.queue(MODEL, 9, priority="low")
    async with replica_of(queue, engine):
        for _ in range(MAX_YIELDS):
            eventually(lambda: low in engine.jobs)
            high = api.queue(MODEL, 1, priority="high")
            eventually(lambda high=high: high in engine.jobs)
            engine.allowed.release()

        assert finishing_order(api, engine, low, "high") == ["low", "high"]


@on_a_queue
async def test_no_job_yields_to_a_normal_one_or_with_text_that_cant_be_continued(queue):
    for priority, gives_tokens in [("normal", True), ("high", False)]:
        api, engine = queue.stack.api, Counting(steps=1, gives_tokens=gives_tokens)
        engine.max_jobs, low = 1, api.queue(MODEL, 9, priority="low")
        async with replica_of(queue, engine):
            eventually(lambda engine=engine: engine.steps == 1)

            assert finishing_order(api, engine, low, priority) == ["low", priority]


def finishing_order(api, engine, low, priority):
    """Of a running low job and a newer one, once the replica has had time to notice that."""
    eventually(lambda: low in engine.jobs)
    ids, idle_steps = (
        {"low": low, priority: api.queue(MODEL, 1, priority=priority)},
        engine.idle_steps,
    )
    eventually(lambda: engine.idle_steps > idle_steps + 10)
    engine.allowed.release(100)
    return sorted(ids, key=lambda name: api.ended(ids[name])["finished_at"])
