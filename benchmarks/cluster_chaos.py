"""Chaos on several hosts, with Redis, a replica, three Sentinels and PostgreSQL.

python -m benchmarks.cluster_chaos [--jobs 1000000] [--faults 300] [--seed 1] [--durability replica]

It needs Linux, root and iproute2. The callers reach the gateways over loopback.
"""

import argparse
import asyncio
import random
import signal
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import uvloop

from benchmarks import chaos
from benchmarks.hosts import Disk, Network, enter_own_namespaces
from benchmarks.processes import signal_all, tree
from benchmarks.report import Report
from celeriac._processes import allow_many_connections
from tests.harness import CELERIAC, Stack, eventually
from tests.postgres import start_postgres
from tests.redis_pair import RedisPair

REDIS_HOSTS, WORKER_HOSTS = ["redis-0", "redis-1"], ["worker-0", "worker-1"]
HOSTS = ["front", *REDIS_HOSTS, *WORKER_HOSTS, "database"]
SENTINEL_HOSTS = [*REDIS_HOSTS, "database"]
DOWN_AFTER_MS = 2000
DISK_MIB = 3072
SECONDS_PER_FAULT = 5

# Of 300 faults. Those that stop Redis are fewer, since no job moves while they last.
REDIS_FAULTS = {
    "primary killed": 6,
    "primary frozen": 3,
    "primary cut off": 3,
    "primary cut off with the gateways": 3,
    "failover by command": 4,
    "primary's disk full": 3,
    "Redis replica killed": 3,
    "Redis replica cut off": 2,
}
OTHER_FAULTS = {
    "replica killed": 73,
    "worker killed": 40,
    "worker frozen": 25,
    "worker cut off": 25,
    "gateway killed": 40,
    "keeper killed": 30,
    "Sentinel killed": 20,
    "PostgreSQL killed": 10,
    "PostgreSQL cut off": 10,
}


class Cluster:
    def __init__(self, stack, disks, seed):
        self.stack, self.rng, self.disks = stack, random.Random(seed), disks
        self.network = network = Network(HOSTS)

        def places(hosts, port):
            return [((network.address(host), port), network.on(host)) for host in hosts]

        self.pair = RedisPair(
            stack,
            places(REDIS_HOSTS, 6379),
            places(SENTINEL_HOSTS, 26379),
            DOWN_AFTER_MS,
            needs_replica=stack.environment["CELERIAC_DURABILITY"] == "replica",
        )
        self.postgres = start_postgres(stack, network.address("database"), network.on("database"))
        stack.environment["CELERIAC_DATABASE_URL"] = self.postgres.url
        self.gateways, self.keeper = [stack.gateway(), stack.gateway()], stack.keeper()
        self.workers = {
            host: stack.start(host, [*network.on(host), *CELERIAC, "worker", stack.repository])
            for host in WORKER_HOSTS
        }
        self.gateways[0].api.await_ready("digest", replicas=len(self.workers))
        self.recoveries, self.faults_begun = defaultdict(list), 0
        self._outages = 0  # Counts the starts and ends of Redis's faults, so it is odd during one.
        # One fault at a time for each part. The others' faults overlap it.
        self._locks = defaultdict(threading.Lock)
        self._cutting = threading.Lock()

    def run(self, kinds):
        with ThreadPoolExecutor(len(kinds)) as pool:
            runs = []
            for kind in kinds:
                time.sleep(self.rng.uniform(0.2, 1.8) * SECONDS_PER_FAULT)
                runs.append(pool.submit(self._inflict, kind, random.Random(self.rng.random())))
        for run in runs:
            run.result()

    def _inflict(self, kind, rng):
        part = "Redis" if kind in REDIS_FAULTS else kind.split()[0].replace("replica", "worker")
        number = rng.randrange(2) if part in ("worker", "gateway") else 0
        with self._locks[part, number]:
            if part == "Redis":
                eventually(self.pair.can_fail_over, 180)
            self.faults_begun += 1
            strike = {"Redis": self._redis, "worker": self._worker}.get(part, self._other)
            if part == "Redis":
                self._time_outage(kind, *strike(kind, number, rng), rng)
                return
            outages = self._outages
            mend, has_recovered = strike(kind, number, rng)
            if mend:
                time.sleep(rng.uniform(*chaos.FREEZE_S))
                mend()
            began = time.monotonic()
            eventually(has_recovered, 180)
            # Skip a recovery that overlapped a Redis outage, which would dominate its time.
            if outages == self._outages and not outages % 2:
                self.recoveries[kind].append(time.monotonic() - began)

    def _time_outage(self, kind, mend, has_recovered, rng):
        """From the fault's start, since a failover may end the outage before the fault ends."""
        began, self._outages = time.monotonic(), self._outages + 1
        mending = threading.Timer(
            rng.uniform(*chaos.FREEZE_S) if mend else 0, mend or (lambda: None)
        )
        mending.start()
        time.sleep(0.5)  # A full disk shows only once the log's last page is full.
        eventually(has_recovered, 180)
        self.recoveries[kind].append(time.monotonic() - began)
        self._outages += 1
        mending.join()

    # Each starts a fault. It gives a function that ends it, or None, and a test for recovery.

    def _redis(self, kind, _number, _rng):
        primary = self.pair.primary()
        number = self.pair.servers.index(primary)
        replica, host = self.pair.servers[1 - number], REDIS_HOSTS[number]
        mend = None
        match kind:
            case "primary killed":
                primary.stop(signal.SIGKILL)
                mend = primary.start
            case "primary frozen":
                mend = _freeze(primary)
            case "primary cut off":
                mend = self._cut([host])
            case "primary cut off with the gateways":
                mend = self._cut([host, "front"])
            case "failover by command":
                eventually(self.pair.fail_over)
                return None, lambda: self.pair.primary() is replica and self._is_serving()
            case "primary's disk full":
                free = self.disks[number].fill()

                def mend():
                    # Stopped first, it loses what it had acknowledged and could not write.
                    primary.stop(signal.SIGKILL)
                    free()
                    primary.start()

            case "Redis replica killed":
                _restart(replica)
            case "Redis replica cut off":
                mend = self._cut([REDIS_HOSTS[1 - number]])
        return mend, self._is_serving

    def _worker(self, kind, number, _rng):
        worker = self.workers[host := WORKER_HOSTS[number]]
        victims, mend = eventually(worker.descendants), None
        match kind:
            case "replica killed":
                with suppress(psutil.NoSuchProcess):
                    victims[0].kill()
            case "worker killed":
                _restart(worker)
            case "worker frozen":
                mend = _freeze(worker)
            case "worker cut off":
                mend = self._cut([host])

        def has_a_ready_replica():
            pids = {process.pid for process in worker.descendants()}
            pids -= set() if mend else {victim.pid for victim in victims}
            return any(it["pid"] in pids for it in self.gateways[0].api.replicas("digest"))

        return mend, has_a_ready_replica

    def _other(self, kind, number, rng):
        oldest, mend = [], None
        match kind:
            case "gateway killed":
                _restart(gateway := self.gateways[number])
                return None, lambda: gateway.api.get("/readyz").is_success
            case "Sentinel killed":
                _restart(sentinel := rng.choice(self.pair.sentinels))
                return None, lambda: self.pair.is_watching(sentinel)
            case "keeper killed":
                _restart(self.keeper)
            case "PostgreSQL killed":
                self.postgres.stop(signal.SIGQUIT)
                self.postgres.start()
            case "PostgreSQL cut off":
                mend = self._cut(["database"], ["front"])
        return mend, lambda: chaos.is_archived(self.stack, oldest)

    def _is_serving(self):
        return self.gateways[0].api.predict("digest", "probe", wait_s=1).status_code == 200

    def _cut(self, *sides):
        with self._cutting:
            heal = self.network.cut(*sides)

        def mend():
            with self._cutting:
                heal()

        return mend


def _restart(process):
    process.stop(signal.SIGKILL)
    process.start()


def _freeze(process):
    frozen = tree(process)
    signal_all(frozen, signal.SIGSTOP)
    return lambda: signal_all(frozen, signal.SIGCONT)


def draw_faults(count, rng):
    """In the tables' proportions, and each kind at least once."""
    table = REDIS_FAULTS | OTHER_FAULTS
    share = count / sum(table.values())
    kinds = [kind for kind, times in table.items() for _ in range(max(1, round(times * share)))]
    return rng.sample(kinds, len(kinds))


def run_chaos(stack, disks, jobs, faults, seed, durability):
    chaos.add_model(stack, batch={"max_size": 256}, queue={"max_jobs": 100_000})
    stack.environment["CELERIAC_DURABILITY"] = durability
    cluster = Cluster(stack, disks, seed)
    kinds = draw_faults(faults, cluster.rng)
    callers = chaos.Callers([gateway.api.port for gateway in cluster.gateways], seed)

    async def run():
        await asyncio.gather(
            callers.submit_all(jobs, (len(kinds) + 1) * SECONDS_PER_FAULT),
            asyncio.to_thread(cluster.run, kinds),
        )
        await asyncio.to_thread(chaos.await_archived, stack)
        return await callers.judge_all()

    allow_many_connections()
    return uvloop.run(run()), callers, cluster


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--durability", choices=["process", "replica"], default="replica")
    parser.add_argument("--logs", type=Path, help="a folder to keep the processes' logs in")
    arguments = vars(parser.parse_args())
    enter_own_namespaces()
    with Report() as report, ExitStack() as contexts:
        folder = arguments.pop("logs") or contexts.enter_context(tempfile.TemporaryDirectory())
        stack = Stack(folder)
        disks = [
            contexts.enter_context(closing(Disk(stack.folder / host, DISK_MIB)))
            for host in REDIS_HOSTS
        ]
        contexts.enter_context(stack)
        faults, callers, cluster = run_chaos(stack, disks, **arguments)
        faults["keys left in Redis"] = len(stack.leftovers())
        chaos.report_on(report, faults, callers, arguments["jobs"], cluster.recoveries)
        report.figure("faults", cluster.faults_begun)
        report.figure("failovers", cluster.pair.failovers())


if __name__ == "__main__":
    main()
