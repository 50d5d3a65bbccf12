"""Sends jobs while it kills and freezes processes, then checks what became of each job.

python -m benchmarks.chaos [--jobs 100000] [--kills 84] [--seed 1] [--durability process|disk]
"""

import argparse
import asyncio
import hashlib
import json
import random
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import uvloop

from benchmarks import load
from benchmarks.processes import signal_all, tree
from benchmarks.report import Report
from celeriac._processes import allow_many_connections
from tests.harness import Stack, eventually

KINDS = ["replica", "worker", "gateway", "keeper", "redis", "frozen worker", "frozen redis"]
FREEZE_S = 7, 12
"""Longer than a lease, and than any call's timeout."""
SECONDS_PER_KILL = 2.5
CALLERS, READERS = 512, 128
MOST_TRIES = 600


class Callers:
    """They submit at an even pace, wait for each job, and remember the first outcome they see.

    Half of them wait in the request that submits, and half poll.
    """

    def __init__(self, ports, seed):
        self.pools = [load.Pool(port) for port in ports]
        self.rng = random.Random(seed)
        self.inputs = {}
        self.first_outcomes = {}
        """A digest of each, so that a million fit in memory."""
        self.claimed_again = 0

    async def ask(self, request):
        """Tries the gateways until one gives an answer that is about the job."""
        for tries in range(MOST_TRIES):
            status, body = await self.rng.choice(self.pools).send(request, timeout_s=40)
            if status not in (0, 429, 503):
                return status, json.loads(body)
            await asyncio.sleep(self.rng.uniform(0, 0.1 * min(tries + 1, 10)))
        raise TimeoutError(f"No gateway answers: {body}")

    async def submit_all(self, jobs, seconds):
        numbers, start = iter(range(jobs)), time.monotonic()

        async def call():
            for n in numbers:
                await asyncio.sleep(start + seconds * n / jobs - time.monotonic())
                text = f"input {n}"
                path = "/v1/models/digest/" + ("jobs" if n % 2 else "predict")
                status, job = await self.ask(load.post(path, {"input": text}, idempotency_key=n))
                job = job.get("job", job)
                assert "id" in job, (status, job)
                self.inputs[job["id"]] = text
                await self.wait_for(job)

        await asyncio.gather(*(call() for _ in range(CALLERS)))

    async def wait_for(self, job):
        """A job that is unknown, or not done after two minutes, counts as lost."""
        for _ in range(4):
            if "id" in job and not job["finished_at"]:
                _, job = await self.ask(load.get(f"/v1/jobs/{job['id']}?wait_s=30"))
        if job.get("finished_at"):
            self.first_outcomes[job["id"]] = digest_of(job)

    async def judge_all(self):
        """Reads each job again. Gives the count of each kind of fault."""
        inputs, faults = iter(self.inputs.items()), Counter()

        async def read():
            for job_id, text in inputs:
                _, job = await self.ask(load.get(f"/v1/jobs/{job_id}"))
                self.claimed_again += job.get("attempts", 0) > 1
                if fault := judge(text, self.first_outcomes.get(job_id), job):
                    faults[fault] += 1

        await asyncio.gather(*(read() for _ in range(READERS)))
        return faults


class Killer:
    """Kills with SIGKILL or freezes with SIGSTOP, restarts what no parent would, and times each
    recovery."""

    def __init__(self, stack, seed, durability, model="digest", workers=2):
        self.stack, self.model = stack, model
        self.rng = random.Random(seed)
        fsync = {"process": "no", "disk": "always"}[durability]
        self.processes = {
            "redis": [stack.start_redis("--appendfsync", fsync)],
            "gateway": [stack.gateway(), stack.gateway()],
            "worker": [stack.worker() for _ in range(workers)],
            "keeper": [stack.keeper()],
        }
        self.apis = [gateway.api for gateway in self.processes["gateway"]]
        self.apis[0].await_ready(model, replicas=workers)
        self.recoveries = defaultdict(list)

    def run(self, kills):
        """Recoveries overlap later kills: no kill waits for the last recovery."""
        kinds = (KINDS * kills)[:kills]
        self.rng.shuffle(kinds)
        with ThreadPoolExecutor(2 * kills) as self.pool:
            timings = []
            for kind in kinds:
                time.sleep(self.rng.uniform(0.2, 1.8) * SECONDS_PER_KILL)
                timings.append(self.pool.submit(self.time, kind, time.monotonic(), self.kill(kind)))
        for timing in timings:
            timing.result()

    def kill(self, kind):
        """Gives the condition that holds once the system has recovered."""
        if kind == "replica":
            victims = [self.rng.choice(eventually(self.replicas))]
            with suppress(psutil.NoSuchProcess):
                victims[0].kill()
            return self.jobs_taken_from(victims)
        is_frozen, kind = kind.startswith("frozen"), kind.split()[-1]
        process = self.rng.choice(self.processes[kind])
        victims = process.descendants()
        if is_frozen:
            frozen = tree(process)
            signal_all(frozen, signal.SIGSTOP)
            thawed = self.pool.submit(thaw, frozen, self.rng.uniform(*FREEZE_S))
            if kind == "worker":
                are_released = self.jobs_taken_from(victims)
                return lambda: thawed.done() or are_released()
        else:
            process.stop(signal.SIGKILL)
            process.start()
        if kind == "worker":
            return self.jobs_taken_from(victims)
        if kind == "gateway":
            return lambda: process.api.get("/readyz").is_success
        probe = []
        if kind == "redis":
            return lambda: self.apis[0].predict(self.model, "probe", wait_s=30).status_code == 200
        return lambda: is_archived(self.stack, probe)

    def replicas(self):
        return [child for worker in self.processes["worker"] for child in worker.descendants()]

    def jobs_taken_from(self, victims):
        pids = {victim.pid for victim in victims}

        def are_released():
            replicas = map(json.loads, self.stack.redis.hvals("celeriac:replicas"))
            return not any(replica["pid"] in pids for replica in replicas)

        return are_released

    def time(self, kind, killed_at, has_recovered):
        eventually(has_recovered, timeout_s=120)
        self.recoveries[kind].append(time.monotonic() - killed_at)


def is_archived(stack, oldest):
    """Whether the outcome that was first in line at the first call has left Redis's log."""
    head = stack.redis.lindex("celeriac:outcomes", 0)
    oldest[:] = oldest or ([head] if head else [])
    return not oldest or head != oldest[0]


def thaw(processes, after_s):
    time.sleep(after_s)
    signal_all(processes, signal.SIGCONT)


def digest_of(job):
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).digest()[:8]


def judge(text, first_digest, last):
    """Gives what is wrong with a job, if anything."""
    if first_digest is None or not last.get("finished_at"):
        return "lost"
    if first_digest != digest_of(last):
        return "changed outcomes"
    if last["status"] != "succeeded":
        return "failed"
    is_right = last["output"][0] == hashlib.sha256(text.encode()).hexdigest()[:16]
    return None if is_right else "wrong answers"


def add_model(stack, **manifest):
    model = Path(__file__).parent / "models" / "digest.py"
    stack.add_model("digest", [model], runtime="python", source="digest.py:Digest", **manifest)
    # Short, so that the last reading comes from SQL and checks the keeper's work too.
    stack.environment["CELERIAC_RESULT_TTL_S"] = "5"


def await_archived(stack):
    eventually(lambda: not stack.redis.exists("celeriac:outcomes", "celeriac:archived"), 600)


def run_chaos(stack, jobs, kills, seed, durability="process"):
    """Gives the count of each kind of fault, the callers, and the recovery times."""
    add_model(stack)
    killer = Killer(stack, seed, durability)
    callers = Callers([api.port for api in killer.apis], seed)

    async def run():
        await asyncio.gather(
            callers.submit_all(jobs, (kills + 1) * SECONDS_PER_KILL),
            asyncio.to_thread(killer.run, kills),
        )
        await asyncio.to_thread(await_archived, stack)
        return await callers.judge_all()

    allow_many_connections()
    faults = uvloop.run(run())
    faults["keys left in Redis"] = len(stack.leftovers())
    return +faults, callers, killer.recoveries


def report_on(report, faults, callers, jobs, recoveries):
    report.target("accepted jobs", len(callers.inputs), len(callers.inputs) == jobs)
    for name in ("lost", "wrong answers", "changed outcomes", "failed", "keys left in Redis"):
        report.target(name, faults[name], not faults[name])
    report.figure("jobs that were claimed more than once", callers.claimed_again)
    for kind, times in sorted(recoveries.items()):
        report.figure(
            f"recovery, {kind}, {len(times)} times",
            f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=84)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--durability", choices=["process", "disk"], default="process")
    arguments = parser.parse_args()
    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        faults, callers, recoveries = run_chaos(stack, **vars(arguments))
        report_on(report, faults, callers, arguments.jobs, recoveries)


if __name__ == "__main__":
    main()
