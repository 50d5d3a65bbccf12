"""The Prometheus metrics, from one reading of Redis. Pure."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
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
_TOKEN_TIMES = {
    "first_token": ("time_to_first_token_seconds", "From acceptance to a job's first token."),
    "per_token": ("time_per_output_token_seconds", "A job's mean time for each later token."),
}
_GENERATORS = ("seq2seq", "text-generation")


class Metrics(Collector):
    def __init__(self, cluster: Cluster, readings: Readings) -> None:
        self._cluster = cluster
        self._readings = readings
        self._counts = {name: latest for name, (latest, _) in readings.models.items()}

    def collect(self) -> Iterator[Metric]:
        yield from self._backlogs()
        yield from self._counters()
        yield from self._system()

    def text(self) -> bytes:
        return generate_latest(self) + "".join(self._histograms()).encode()

    def _backlogs(self) -> Iterator[Metric]:
        total = _gauge("backlog_jobs", "Jobs that are running, or queued and not paused.", "model")
        paused = _gauge("paused", "1 while the model is paused.", "model")
        queued = _gauge("queued_jobs", "Jobs that are queued.", "model", "priority")
        running = _gauge("running_jobs", "Jobs that replicas hold.", "model")
        oldest = _gauge("oldest_queued_seconds", "The age of the oldest queued job.", "model")
        replicas = _gauge("replicas", "Live replicas.", "model", "state")
        for model in self._counts:
            backlog, is_paused = self._cluster.backlog(model), self._cluster.is_paused(model)
            # Autoscalers follow it, and more replicas would not shorten a paused queue.
            total.add_metric([model], backlog.running + (0 if is_paused else sum(backlog.queued)))
            paused.add_metric([model], is_paused)
            running.add_metric([model], backlog.running)
            oldest.add_metric([model], backlog.oldest_s or 0)
            for priority, count in zip(LEVELS, backlog.queued, strict=True):
                queued.add_metric([model, priority], count)
            states = [replica.models[model].state for replica in self._cluster.replicas(model)]
            for state in get_args(ModelState):
                replicas.add_metric([model, state], states.count(state))
        yield from (total, paused, queued, running, oldest, replicas)

    def _counters(self) -> Iterator[Metric]:
        admissions = _counter("admissions", "Jobs accepted, or refused by a limit.", "result")
        ended = _counter("jobs", "Jobs that reached a final state.", "status")
        busy = _counter("replica_busy_seconds", "Time for which replicas held jobs.")
        restarts = _counter("replica_restarts", "Replicas that crashed, hung or were lost.")
        tokens = _counter("tokens", "Tokens of succeeded jobs, read or generated.", "type")
        for model, counters in self._counts.items():
            for kind in ("input", "output"):
                tokens.add_metric([model, kind], counters[f"{kind}_tokens"])
            for result in ("accepted", *get_args(Limit)):
                admissions.add_metric([model, result], counters[f"admitted:{result}"])
            for status in _FINAL_STATES:
                ended.add_metric([model, status], counters[f"ended:{status}"])
            busy.add_metric([model], counters["busy_us"] / 1e6)
            restarts.add_metric([model], counters["restarts"])
        yield from (admissions, ended, busy, restarts, tokens)

    def _histograms(self) -> Iterator[str]:
        models, specs = self._counts, self._cluster.specs
        for name, meaning in _TIMES.items():
            yield self._histogram(models, name, f"{name}_seconds", meaning, _TIME_DOUBLINGS, 0.001)
        meaning = "The size of the batch that each succeeded job ran in."
        yield self._histogram(models, "batch", "batch_size", meaning, _SIZE_DOUBLINGS, 1)
        generators = [it for it in models if it in specs and specs[it].acts_as in _GENERATORS]
        for field, (name, meaning) in _TOKEN_TIMES.items():
            yield self._histogram(generators, field, name, meaning, _TIME_DOUBLINGS, 0.001)

    def _histogram(
        self,
        models: Iterable[str],
        field: str,
        name: str,
        meaning: str,
        doublings: int,
        unit: float,
    ) -> str:
        """Buckets are most of the lines, and `generate_latest` takes ten times as long for one."""
        name = f"celeriac_{name}"
        bounds = [upper_bound(n * BUCKETS_PER_DOUBLING) * unit for n in range(doublings + 1)]
        edges = [*(str(round(bound, 3)) for bound in bounds), "+Inf"]
        lines = [f"# HELP {name} {meaning}\n# TYPE {name} histogram\n"]
        for model in models:  # A model's name needs no escaping.
            histogram, label = self._counts[model].histogram(field), f'model="{model}"'
            counts = _cumulative(histogram, doublings)
            lines += [
                f'{name}_bucket{{le="{edge}",{label}}} {count}\n'
                for edge, count in zip(edges, counts, strict=True)
            ]
            lines.append(f"{name}_count{{{label}}} {counts[-1]}\n")
            lines.append(f"{name}_sum{{{label}}} {histogram.total * unit}\n")
        return "".join(lines)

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


def _cumulative(histogram: Histogram, doublings: int) -> list[float]:
    """The count up to 1, up to each doubling of it, and in all."""
    counts = [0.0] * (doublings + 2)
    for bucket, count in histogram.buckets.items():
        counts[min(-(-bucket // BUCKETS_PER_DOUBLING), doublings + 1)] += count
    return list(accumulate(counts))
