"""A job's token counts, from a runtime's answer to everywhere that the job is shown."""

import json

import msgspec

from celeriac import Client
from celeriac._cluster import ReplicaInfo
from celeriac._jobs import Job, Record, decode_record, document
from celeriac._queue import leases
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.consumer import Consumer
from celeriac_workers.replica.outcomes import open_job, outcome_of
from celeriac_workers.runtimes.base import Answer, Usage
from tests.harness import eventually
from tests.system.test_webhooks import LOOPBACK, SECRET, Receiver

REPLICA = ReplicaInfo("replica", "worker", pid=0, device="cpu", models={})


def test_a_runtime_learns_the_caller_and_the_caller_learns_the_usage(stack):
    stack.add_puppet("chat")
    stack.environment |= LOOPBACK | {"CELERIAC_WEBHOOK_SECRET": SECRET}
    stack.start_redis()
    stack.migrate()
    key = stack.run("keys", "create", "alice").stdout.strip()
    stack.keeper()
    api = stack.gateway().api
    api.headers["Authorization"] = f"Bearer {key}"
    redis = BlockingConnection(stack.redis_access)
    consumer = Consumer(REPLICA.id, redis)

    with Receiver() as receiver, Client(api.url, api_key=key) as client:
        job = client.submit("chat", "Hello", webhook=receiver.url + "/hook")
        assert job.usage is None
        # This test is the replica.
        redis.run(leases.renew(redis, [REPLICA], announce=False))
        (claimed,) = redis.run(consumer.exchange("chat", room=1, holding=0)).jobs
        request = open_job(claimed, {}, redis.now())
        answer = Answer(request.id, "Hi", batch_size=1, usage=Usage(7, 0))
        consumer.finish(request.id, outcome_of(answer, "v1"))
        redis.run(consumer.settle(redis))
        job.result()
        delivered, _ = eventually(lambda: receiver.received["/hook"])[0]

    usage = {"input_tokens": 7, "output_tokens": 0}
    assert request.caller == "alice"
    assert (job.usage.input_tokens, job.usage.output_tokens) == (7, 0)
    assert json.loads(delivered)["usage"] == usage
    assert eventually(lambda: api.get("/v1/jobs").json()["jobs"])[0]["usage"] == usage
    assert "usage" in api.get("/openapi.json").json()["components"]["schemas"]["Job"]["properties"]


def test_records_and_documents_from_before_usage_still_open():
    record = decode_record(b'{"id": "a", "model": "m", "level": 2, "size": 1}')
    older = json.loads(msgspec.json.encode(document(record)))
    del older["usage"]

    assert record == Record("a", "m", 2, 1)
    assert msgspec.json.decode(json.dumps(older), type=Job).usage is None
