"""The kinds of load. Each `run` gives a `rate` of good answers, their `p50_ms`, and the counts of
requests `sent` and `failed`. Its `seed` chooses the requests."""

import itertools
import math
import statistics
from dataclasses import dataclass

from benchmarks import load, wrk

REQUESTS, TOKENS, ON_TIME = "req/s", "output tokens/s", "on-time answers/s"
_SHED = {408, 429, 503, 504}


@dataclass(frozen=True)
class ClosedLoop:
    """Clients share out the workload's requests, timed from the first to the last answer."""

    clients: int
    count: int | None = None
    """Of requests. By default, as many as the workload draws."""
    unit: str = REQUESTS

    @property
    def name(self):
        return f"{self.clients} client{'s' * (self.clients > 1)}"

    def run(self, server, workload, scale, seed):
        count = math.ceil((self.count or len(workload.requests)) * scale)
        requests = _draw(workload, seed, count)
        replies = server.closed_loop(requests, self.clients)
        outputs = server.keep_outputs(requests, replies)
        rate = load.throughput(replies)
        if self.unit == TOKENS and outputs:
            rate *= statistics.mean(output["tokens"] for output in outputs)
        figures = _figures(rate, [reply for reply in replies if reply.status == 200], replies)
        return figures if server.has_latencies else figures | {"p50_ms": None}


@dataclass(frozen=True)
class Overload:
    """Poisson arrivals, from callers who hang up at their deadline."""

    deadline_s: float
    seconds: float
    offered: float = 0
    unit = ON_TIME

    @property
    def name(self):
        return f"{self.offered:.1f} req/s offered, {self.deadline_s:g} s deadline"

    def run(self, server, workload, scale, seed):
        # A peer has no place for a deadline in a request, so its settings hold it.
        deadline = {"deadline_s": self.deadline_s} if server.contender.server == "celeriac" else {}
        requests = workload.draw(seed)
        posts = [server.post(request | deadline) for request in requests]
        seconds = self.seconds * scale
        replies = load.open_loop(
            server.port,
            lambda number: posts[number % len(posts)],
            [(self.offered, seconds)],
            seed,
            timeout_s=self.deadline_s,
        )
        server.keep_outputs(requests, replies)
        good = [it for it in replies if it.status == 200 and it.latency_s <= self.deadline_s]
        return _figures(len(good) / seconds, good, replies)


@dataclass(frozen=True)
class Wrk:
    """A closed loop of one request, sent by wrk."""

    connections: int
    seconds: int = 3
    unit = REQUESTS

    @property
    def name(self):
        return f"{self.connections} connection{'s' * (self.connections > 1)}"

    def run(self, server, workload, scale, seed):
        # wrk reads no bodies, so the answers are checked just before, over as many connections.
        replies = server.closed_loop(workload.requests, self.connections)
        server.keep_outputs(workload.requests, replies)
        seconds = math.ceil(self.seconds * scale)
        body = server.dialect.body(workload.request(seed))
        return wrk.run(server.port, server.dialect.path, body, self.connections, seconds)


def warm_up(server, workload, clients):
    """One request from each client."""
    # A request keeps its own lengths, from which Celeriac learns what to expect.
    requests = [workload.briefly | request for request in workload.warm_up_requests[:clients]]
    for reply in server.closed_loop(requests, clients):
        if reply.status != 200 and reply.status not in _SHED:
            raise SystemExit(f"{server.contender.label} answers {reply.status}: {reply.body[:500]}")


def _draw(workload, seed, count):
    seeds = itertools.chain([seed], (f"{seed}.{more}" for more in itertools.count()))
    return list(itertools.islice(itertools.chain.from_iterable(map(workload.draw, seeds)), count))


def _figures(rate, good, replies):
    p50_ms = 1000 * load.percentile([reply.latency_s for reply in good], 0.5) if good else None
    return {
        "rate": rate,
        "p50_ms": p50_ms,
        "sent": len(replies),
        "failed": len(replies) - len(good),
    }
