"""The counts that the scripts keep. They are in Redis, so every gateway reports the same."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from celeriac.store.scripts import Call, call

BUCKETS_PER_DOUBLING = 4


class GatewayLoad(msgspec.Struct):
    name: str
    cpu: float
    """The share of one core that its event loop uses."""


class Readings(msgspec.Struct):
    now: float
    models: list[tuple[str, list[tuple[str, float]], list[tuple[str, float]]]]
    """Each model's name, its tally, and a copy of that from 10 to 20 seconds ago."""
    gateways: list[GatewayLoad]
    memory: float
    unarchived: int
    webhooks: int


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


class Tally:
    def __init__(self, fields: Iterable[tuple[str, float]]) -> None:
        self._fields = dict(fields)

    def __getitem__(self, field: str) -> float:
        return self._fields.get(field, 0)

    def since(self, earlier: "Tally") -> "Tally":
        return Tally((field, value - earlier[field]) for field, value in self._fields.items())

    def histogram(self, name: str) -> Histogram:
        buckets = {
            int(bucket): count
            for field, count in self._fields.items()
            if (bucket := field.removeprefix(f"{name}:")).isdecimal()
        }
        return Histogram(buckets, self[f"{name}:sum"] / 1000)


def upper_bound(bucket: float) -> float:
    return float(2 ** (bucket / BUCKETS_PER_DOUBLING))


def read() -> Call[Readings]:
    return call("read_tallies", msgspec.msgpack.Decoder(Readings).decode)


def report_gateway(name: str, cpu: float, ttl_s: float) -> Call[bool]:
    """Gives False if Redis had no report from it: one of the two is new, or was long away."""
    return call("report_gateway", bool, name=name, cpu=round(cpu, 3), ttl_s=ttl_s)
