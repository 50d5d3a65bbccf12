"""Counters and histograms. They are in Redis, so every gateway reports the same.

Each settlement leaves a short sample in a list. Upkeep, and whoever reads the metrics, sums those
up here and adds the sums to the counters.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from celeriac._queue.connection import Connection
from celeriac._queue.lookup import CHUNK

BUCKETS_PER_DOUBLING = 4
# Each has hundreds of counters, and jobs wait while Redis reads them.
_MODELS_PER_CALL = 25


class GatewayLoad(msgspec.Struct):
    name: str
    cpu: float
    """The share of one core that its event loop uses."""


@dataclass(frozen=True)
class Histogram:
    """Of milliseconds or of jobs. Bucket n counts the values up to `upper_bound(n)`."""

    buckets: dict[int, float]
    total: float

    @property
    def count(self) -> float:
        return sum(self.buckets.values())

    def quantile(self, share: float) -> float | None:
        left = share * self.count
        for bucket, count in sorted(self.buckets.items()):
            if 0 < left <= count:
                return upper_bound(bucket - 1 + left / count)
            left -= count
        return None


class Counters(dict[str, float]):
    def __missing__(self, field: str) -> float:
        return 0

    def since(self, earlier: "Counters") -> "Counters":
        return Counters({field: value - earlier[field] for field, value in self.items()})

    def histogram(self, name: str) -> Histogram:
        prefix, total = f"{name}:", f"{name}:sum"
        buckets = {
            int(field[len(prefix) :]): count
            for field, count in self.items()
            if field.startswith(prefix) and field != total
        }
        return Histogram(buckets, self[total] / 1000)


@dataclass(frozen=True)
class Readings:
    now: float
    models: dict[str, tuple[Counters, Counters]]
    """Each model's counters, and a copy of them from 10 to 20 seconds ago."""
    gateways: list[GatewayLoad]
    memory: float
    unarchived: int
    webhooks: int


def upper_bound(bucket: float) -> float:
    return float(2 ** (bucket / BUCKETS_PER_DOUBLING))


def sum_up(samples: Iterable[str]) -> Mapping[str, Counter[str]]:
    """A sample is "MODEL STATUS", or "MODEL busy MICROSECONDS". Sums are in thousandths.

    A success adds its microseconds queued and run, and its batch size. Then come, as far as it has
    them, its input and output tokens, and its microseconds to the first token and for each later.
    """
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    observed: dict[str, list[list[str]]] = defaultdict(list)
    for sample in samples:
        model, kind, *figures = sample.split()
        if kind == "busy":
            sums[model]["busy_us"] += int(figures[0])
        elif figures:
            observed[model].append(figures)
        else:
            sums[model][f"ended:{kind}"] += 1
    for model, rows in observed.items():
        queue, run, batch, read, generated, first_token, per_token = (
            [int(row[n]) for row in rows if len(row) > n] for n in range(7)
        )
        latency = list(map(int.__add__, queue, run))
        histograms = {
            "queue": queue,
            "run": run,
            "latency": latency,
            "batch": [n * 1000 for n in batch],
        }
        if first_token:
            histograms |= {"first_token": first_token, "per_token": per_token}
        if read:
            sums[model].update(input_tokens=sum(read), output_tokens=sum(generated))
        sums[model]["ended:succeeded"] += len(rows)
        for name, values in histograms.items():
            sums[model][f"{name}:sum"] += sum(values)
            sums[model].update(
                {f"{name}:{n}": count for n, count in Counter(map(_bucket, values)).items()}
            )
    return sums


def _bucket(thousandths: int) -> int:
    return (
        math.ceil(math.log2(thousandths / 1000) * BUCKETS_PER_DOUBLING) if thousandths > 1000 else 0
    )


async def add_samples(redis: Connection) -> None:
    """Brings the counters up to the moment of the call."""
    added, items = await redis.script("add_samples", count=0)
    while items:
        sums = sum_up(map(bytes.decode, items))
        is_last, expected = len(items) < CHUNK, added + len(items)
        added, items = await redis.script(
            "add_samples", added=added, count=len(items), increments=sums
        )
        if is_last and added >= expected:
            return


async def read(redis: Connection, with_older: bool = True) -> Readings:
    """Without `with_older`, the counters' older copies are left empty."""
    await add_samples(redis)
    listed, reports, gauges = await redis.script("read_metrics")
    names, models, now = sorted(map(bytes.decode, listed)), {}, redis.now()
    for start in range(0, len(names), _MODELS_PER_CALL):
        some = names[start : start + _MODELS_PER_CALL]
        rows = await redis.script("read_counters", models=some, with_older=with_older)
        for model, (accepted, *copies) in zip(some, rows, strict=True):
            latest, older = map(_counters, copies)
            latest["admitted:accepted"] += accepted
            models[model] = latest, older
    gateways = [
        GatewayLoad(report["name"], report["cpu"])
        for report in map(msgspec.json.decode, reports)
        if report["until_at"] > now
    ]
    return Readings(now, models, gateways, *msgspec.msgpack.decode(gauges))


def _counters(hash: list[bytes]) -> Counters:
    return Counters(zip(map(bytes.decode, hash[::2]), map(float, hash[1::2]), strict=True))


async def report_gateway(redis: Connection, name: str, cpu: float, ttl_s: float) -> bool:
    """Gives False if Redis had no report from it: one of the two is new, or was long away."""
    return bool(await redis.script("report_gateway", name=name, cpu=round(cpu, 3), ttl_s=ttl_s))
