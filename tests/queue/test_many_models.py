"""Metrics of more models than Redis is asked about at once."""

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from celeriac._queue import metrics, registry
from celeriac_api.metrics import Metrics
from tests.queue.parts import SPEC, on_a_queue


@on_a_queue
async def test_each_of_many_models_has_the_histogram_that_prometheus_would_write(queue):
    names = [f"m{n}" for n in range(60)]
    await registry.register(queue.redis, [replace(SPEC, name=name) for name in names])
    buckets, stock = [2**n for n in range(11)], CollectorRegistry()
    sizes = Histogram("celeriac_batch_size", "", ["model"], registry=stock, buckets=buckets)
    for n, name in enumerate(names):
        for size in (1, n + 1, 40 * n + 2):
            queue.stack.redis.rpush("celeriac:samples", f"{name} succeeded 5 5 {size}")
            sizes.labels(name).observe(size)

    readings = await metrics.read(queue.redis, with_older=False)
    ours = Metrics(await queue.producer.read_cluster(), readings).text().splitlines()

    theirs = generate_latest(stock).splitlines()
    expected = {line for line in theirs if b"{" in line and b"_created" not in line}
    assert len(expected) == 60 * 14
    assert expected <= set(ours)
