"""A long queue must cost each operation what a short one does, and memory in proportion."""

import argparse
import statistics
import tempfile
from collections import Counter

import msgspec

from benchmarks.report import Report
from celeriac._cluster import ModelSpec, ReplicaInfo
from celeriac._jobs import new_job_id
from celeriac._queue import leases, lookup, registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.consumer import Consumer
from celeriac._queue.enqueue import EnqueueResult
from celeriac._queue.settlements import CANCELED, Outcome, pack_record
from celeriac._queue.submissions import Submission, prepare
from tests.harness import Stack

SPEC = ModelSpec("m", "python", max_jobs=10**9, max_bytes=2**40)
SUBMISSION = Submission(
    SPEC.name, msgspec.Raw(b'"A sentence of about the usual length."'), caller="key"
)
REPLICA = ReplicaInfo("replica", "worker", pid=0, device="cpu", models={})
CHUNK, BATCH, REPEATS = 500, 8, 20
# Commands whose cost grows with the keyspace, or with the list or set that they are given.
# LREM is not among them: it stops at the first placeholder, and all placeholders are alike.
SCANS = {
    *("keys", "scan", "hscan", "sscan", "zscan", "sort", "smembers"),
    *("lindex", "linsert", "lpos", "lrange", "lset"),
}
# A scan could also hide in a harmless name, as in ZRANGE 0 -1. It would take ten times as long.
MAX_TIME_RATIO = 3
MEMORY_TOLERANCE = 0.15


class Queue:
    """One model's queue, driven by the calls that gateways and replicas make."""

    def __init__(self, stack):
        self.redis, self.connection = stack.redis, BlockingConnection(stack.redis_access)
        self.run, self.consumer = self.connection.run, Consumer(REPLICA.id, self.connection)
        self.ids = []
        self.run(registry.register(self.connection, [SPEC]))
        self._empty_bytes = self._used_bytes()

    def fill(self, jobs):
        """Gives the bytes that each job takes."""
        while (missing := jobs - self.depth()) > 0:
            self.submit(min(CHUNK, missing))
        return (self._used_bytes() - self._empty_bytes) / jobs

    def depth(self):
        return sum(self.run(registry.read_cluster(self.connection)).backlog(SPEC.name).queued)

    def submit(self, count=1):
        now = self.connection.now()
        jobs = [prepare(new_job_id(), SUBMISSION, SPEC, None, now) for _ in range(count)]
        blobs = [pack_record(record) + payload for record, _, payload in jobs]
        reply = self.run(
            self.connection.script("enqueue", *blobs, requests=[job[1] for job in jobs])
        )
        results = msgspec.msgpack.decode(reply, type=list[EnqueueResult])
        assert {each.result for each in results} == {"accepted"}
        self.ids += [record.id for record, _, _ in jobs]

    # The middle of the queue is the furthest from both of its ends.
    def poll(self):
        (job,) = self.run(
            lookup.read(self.connection, [lookup.Query(self.ids[len(self.ids) // 2])])
        )
        assert job.place.position > len(self.ids) / 4, job

    def cancel(self):
        job_id = self.ids.pop(len(self.ids) // 2)
        assert self.run(lookup.interrupt_ids(self.connection, [job_id], CANCELED)) == 1

    def claim(self, room=BATCH):
        """A replica's round trip, which also settles its last batch."""
        for job_id in list(self.consumer.running):
            self.consumer.finish(job_id, Outcome("succeeded"))
        assert len(self.run(self.consumer.exchange(SPEC.name, room, 0)).jobs) == room

    def cost(self, operation):
        """The commands of `REPEATS` calls, and the median time of one inside Redis."""
        self.run(leases.renew(self.connection, [REPLICA], announce=False))
        operation(self)  # The first claim has nothing to settle.
        commands, times_us = Counter(), []
        for _ in range(REPEATS):
            self.redis.config_resetstat()
            operation(self)
            stats = self.redis.info("commandstats")
            del stats["cmdstat_config|resetstat"]
            stats.pop("cmdstat_info", None)  # Memory is read by the clock, and not for each call.
            commands += {name.removeprefix("cmdstat_"): it["calls"] for name, it in stats.items()}
            times_us.append(stats["cmdstat_fcall"]["usec"])
        return commands, statistics.median(times_us)

    def _used_bytes(self):
        return self.redis.info("memory")["used_memory"]


def measure(queue, jobs):
    job_bytes = queue.fill(jobs)
    operations = (Queue.submit, Queue.poll, Queue.cancel, Queue.claim)
    costs = {operation.__name__: queue.cost(operation) for operation in operations}
    # A running batch adds a command to submit and poll, so the next depth must start with none.
    queue.claim(room=0)
    return job_bytes, costs


def compare(report, name, short, long):
    (short_commands, short_us), (commands, long_us) = short, long
    differing = sorted((commands - short_commands) + (short_commands - commands))
    each = ", ".join(f"{it.upper()} {n / REPEATS:g}" for it, n in sorted(commands.items()))
    report.target(f"{name}: the same commands", differing or each, not differing)
    scans = sorted(SCANS & commands.keys())
    times = f"{short_us:.0f} and {long_us:.0f} microseconds in Redis"
    report.target(
        f"{name}: no scan", scans or times, not scans and long_us < MAX_TIME_RATIO * short_us
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="compared with a tenth of it")
    jobs = parser.parse_args().jobs
    if jobs < 100_000:
        parser.error("--jobs must be at least 100000, or fixed overheads blur the memory")
    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        # Rewriting an append-only file would only slow the filling and blur the memory.
        stack.start_redis("--appendonly", "no")
        queue = Queue(stack)
        (short_bytes, short), (long_bytes, long) = measure(queue, jobs // 10), measure(queue, jobs)
        report.figure("queued jobs", f"{jobs // 10:,} and {jobs:,}")
        for name in short:
            compare(report, name, short[name], long[name])
        report.target(
            "memory in proportion",
            f"{short_bytes:,.0f} and {long_bytes:,.0f} bytes a job",
            abs(long_bytes / short_bytes - 1) <= MEMORY_TOLERANCE,
        )


if __name__ == "__main__":
    main()
