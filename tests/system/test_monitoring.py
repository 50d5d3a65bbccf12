"""Metrics and status."""

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import load
from celeriac._queue.metrics import GatewayLoad, Histogram
from celeriac_api.answers import ModelActivity
from celeriac_api.status import bottleneck
from tests.harness import eventually


def metrics(api):
    families = text_string_to_metric_families(api.get("/metrics").text)
    return {
        (sample.name.removeprefix("celeriac_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_any_gateway_reports_the_whole_system_with_or_without_a_worker(stack):
    stack.add_puppet("m", {"call_s": 0.1}, queue={"max_jobs": 100}, batch={"max_size": 25})
    stack.start_redis()
    one, other = stack.gateway().api, stack.gateway().api
    ids = [api.queue("m", n) for n in range(50) for api in (one, other)]
    assert one.submit("m", 1).status_code == 429

    for seen in map(metrics, (one, other)):
        assert seen["backlog_jobs", "m"] == seen["admissions_total", "m", "accepted"] == 100
        assert seen["admissions_total", "m", "max_jobs"] == 1
        assert seen["oldest_queued_seconds", "m"] > 0
        assert seen["replicas", "m", "ready"] == 0
    assert one.get("/v1/status").json()["bottleneck"]["code"] == "no_worker"

    stack.worker()
    jobs = [one.ended(job_id) for job_id in ids]
    one.predict("m", {"do": "exit"})

    seen = metrics(other)
    assert (seen["jobs_total", "m", "succeeded"], seen["jobs_total", "m", "failed"]) == (100, 1)
    assert (seen["backlog_jobs", "m"], seen["replica_restarts_total", "m"]) == (0, 3)
    assert (seen["batch_size_bucket", "16.0", "m"], seen["batch_size_bucket", "32.0", "m"]) == (
        0,
        100,
    )
    assert seen["replica_busy_seconds_total", "m"] >= 0.4
    for name, timing in (("queue", "queued_s"), ("run", "run_s")):
        total_s = sum(job["timings"][timing] for job in jobs)
        assert seen[f"{name}_seconds_sum", "m"] == pytest.approx(total_s, abs=0.05)
    eventually(lambda: len(one.get("/v1/status").json()["gateways"]) == 2)
    one.predict("m", 1)
    (model,) = one.get("/v1/status").json()["models"]
    assert model["rate"] > 0
    assert 0.08 < model["p50_s"] <= model["p99_s"]


def test_every_success_is_counted_once_however_many_end_between_readings(stack):
    stack.add_puppet("a", batch={"max_size": 300}, group="g")
    stack.add_puppet("b", group="g")
    stack.start_redis()
    api = stack.gateway().api
    requests = [load.post(f"/v1/models/{model}/jobs", {"input": 1}) for model in "aaab"]
    load.closed_loop(api.port, lambda n: requests[n % 4], clients=8, count=400)

    stack.worker()
    eventually(lambda: not stack.leftovers())

    for seen in (metrics(api), metrics(api)):
        for model, count in (("a", 300), ("b", 100)):
            assert seen["jobs_total", model, "succeeded"] == count
            assert seen["queue_seconds_count", model] == seen["batch_size_count", model] == count


def test_a_quantile_lies_in_its_bucket():
    histogram = Histogram({40: 98, 44: 2}, total=0)

    assert 2**9.75 < histogram.quantile(0.5) <= 2**10
    assert 2**10.75 < histogram.quantile(0.99) <= 2**11
    assert Histogram({40: 0}, total=0).quantile(0.5) is None


@pytest.mark.parametrize(
    ("model", "cpu", "code"),
    [
        ({}, 0.5, "none"),
        ({"ready": False}, 0.5, "none"),
        ({"queued": 3, "oldest_s": 0.01, "replica_use": 0.3}, 0.5, "none"),
        ({"queued": 3, "ready": False}, 1.0, "no_worker"),
        ({"queued": 3, "oldest_s": 0.01, "replica_use": 1.0}, 0.5, "model_saturated"),
        ({"queued": 3, "oldest_s": 0.01, "replica_use": 1.0}, 1.0, "gateway_saturated"),
        ({"queued": 900, "oldest_s": 9.0}, 1.0, "model_saturated"),
    ],
)
def test_the_bottleneck_is_named(model, cpu, code):
    unknown = dict.fromkeys(field.name for field in msgspec.structs.fields(ModelActivity))
    activity = ModelActivity(**unknown | {"name": "m", "ready": True, "replicas": []} | model)

    assert bottleneck([activity], [GatewayLoad("g", cpu)]).code == code
