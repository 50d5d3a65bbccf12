"""The Prometheus metrics, from one reading of Redis. Pure."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from celeriac._admission import Limit
from celeriac._cluster import Cluster, ModelState
from celeriac._jobs import LEVELS
from celeriac._queue.metrics import BUCKETS_PER_DOUBLING, Histogram, Readings, upper_bound

_FINAL_STATES = ("succeeded", "failed", "canceled", "expired")
_TIME_DOUBLINGS = 22  # From a millisecond to over an hour.
_SIZE_DOUBLINGS = 10
_TIMES = {
    "queue": "How long succeeded jobs waited.",
    "run": "How long succeeded jobs ran.",
    "latency": "From acceptance to the result, for succeeded jobs.",
}


class Metrics(Collector):
    def __init__(self, cluster: Cluster, readings: Readings) -> None:
        self._cluster = cluster
        self._readings = readings
        self._counts = {name: latest for name, (latest, _) in readings.models.items()}

    def collect(self) -> Iterator[Metric]:
        yield from self._backlogs()
        yield from self._counters()
        yield from self._histograms()
        yield from self._system()

    def _backlogs(self) -> Iterator[Metric]:
        total = _gauge("backlog_jobs", "Jobs that are queued or running.", "model")
        queued = _gauge("queued_jobs", "Jobs that are queued.", "model", "priority")
        running = _gauge("running_jobs", "Jobs that replicas hold.", "model")
        oldest = _gauge("oldest_queued_seconds", "The age of the oldest queued job.", "model")
        replicas = _gauge("replicas", "Live replicas.", "model", "state")
        for model in self._counts:
            backlog = self._cluster.backlog(model)
            total.add_metric([model], sum(backlog.queued) + backlog.running)
            running.add_metric([model], backlog.running)
            oldest.add_metric([model], backlog.oldest_s or 0)
            for priority, count in zip(LEVELS, backlog.queued, strict=True):
                queued.add_metric([model, priority], count)
            states = [replica.models[model].state for replica in self._cluster.replicas(model)]
            for state in get_args(ModelState):
                replicas.add_metric([model, state], states.count(state))
        yield from (total, queued, running, oldest, replicas)

    def _counters(self) -> Iterator[Metric]:
        admissions = _counter("admissions", "Jobs accepted, or refused by a limit.", "result")
        ended = _counter("jobs", "Jobs that reached a final state.", "status")
        busy = _counter("replica_busy_seconds", "Time for which replicas held jobs.")
        restarts = _counter("replica_restarts", "Replicas that crashed, hung or were lost.")
        for model, counters in self._counts.items():
            for result in ("accepted", *get_args(Limit)):
                admissions.add_metric([model, result], counters[f"admitted:{result}"])
            for status in _FINAL_STATES:
                ended.add_metric([model, status], counters[f"ended:{status}"])
            busy.add_metric([model], counters["busy_us"] / 1e6)
            restarts.add_metric([model], counters["restarts"])
        yield from (admissions, ended, busy, restarts)

    def _histograms(self) -> Iterator[Metric]:
        for name, meaning in _TIMES.items():
            yield self._histogram(name, f"{name}_seconds", meaning, _TIME_DOUBLINGS, 0.001)
        meaning = "The size of the batch that each succeeded job ran in."
        yield self._histogram("batch", "batch_size", meaning, _SIZE_DOUBLINGS, 1)

    def _histogram(
        self, field: str, name: str, meaning: str, doublings: int, unit: float
    ) -> Metric:
        family = HistogramMetricFamily(f"celeriac_{name}", meaning, labels=["model"])
        for model, counters in self._counts.items():
            histogram = counters.histogram(field)
            family.add_metric(
                [model], _cumulative(histogram, doublings, unit), histogram.total * unit
            )
        return family

    def _system(self) -> Iterator[Metric]:
        readings = self._readings
        for name, meaning, value in (
            ("redis_memory_ratio", "The share of Redis's memory in use.", readings.memory),
            ("unarchived_jobs", "Ended jobs that are not in SQL yet.", readings.unarchived),
            ("pending_webhooks", "Webhooks that are not delivered yet.", readings.webhooks),
        ):
            yield GaugeMetricFamily(f"celeriac_{name}", meaning, value)
        cpu = _gauge("gateway_cpu_ratio", "The share of a core that a gateway uses.", "gateway")
        for gateway in readings.gateways:
            cpu.add_metric([gateway.name], gateway.cpu)
        yield cpu


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"celeriac_{name}", meaning, labels=labels)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"celeriac_{name}", meaning, labels=["model", *labels])


def _cumulative(histogram: Histogram, doublings: int, unit: float) -> list[tuple[str, float]]:
    edges = range(0, doublings * BUCKETS_PER_DOUBLING + 1, BUCKETS_PER_DOUBLING)
    counts = histogram.buckets.items()
    finite = [
        (str(round(upper_bound(edge) * unit, 3)), sum(n for bucket, n in counts if bucket <= edge))
        for edge in edges
    ]
    return [*finite, ("+Inf", histogram.count)]
