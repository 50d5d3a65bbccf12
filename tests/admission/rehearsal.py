"""A model under overload on a virtual clock: the real meter and rule, and admit.lua's checks."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from celeriac._admission import allowance
from celeriac._cost import Cost, Demand
from celeriac._eta import Backlog, Batch, Supply, queued_eta_s
from celeriac._meter import Meter
from celeriac_workers.planning.simulation import capacity

REPORT_EVERY_S = 0.2
SIMULATED = Cost(0.25, 0.002, 32)
GENERATOR = Cost(0.008, 0.0008, 32, spread=0.1, continuous=True, join_s=0.012, steps=36)


def forced_length(rng):
    """A job's steps, and its max_new_tokens."""
    return (steps := rng.randint(8, 64)), steps


def free_length(rng):
    return min(96, max(2, round(rng.gammavariate(4, 9)))), 96


def same_length(_rng):
    return 36, 36


@dataclass(eq=False)
class Job:
    created_s: float
    steps: int
    limit: int | None
    eta_s: float | None = None
    tolerance: int | None = None
    made: int = 0
    latency_s: float = float("inf")

    @property
    def demand(self):
        return Demand(step_limit=self.limit)


@dataclass(eq=False)
class Replica:
    jobs: list = field(default_factory=list)
    claimed_s: float = 0


class Rehearsal:
    """`truth` is what the model really costs, and its `spread` the noise of each step."""

    def __init__(self, truth, replicas=1, draw_job=lambda rng: (1, None)):
        self.truth, self.draw_job, self.rng = truth, draw_job, random.Random(0)
        self.meter, self.capacity = Meter(truth.continuous), replicas * capacity(truth)
        self.replicas = [Replica() for _ in range(replicas)]
        self.cost, self.reported_s = None, 0
        self.queue, self.accepted, self.steps_ending, self.order = deque(), [], [], count()

    def run(self, load, seconds, deadline_s=None, max_jobs=10_000):
        """Offer `load` times the capacity. Gives the jobs accepted after a tenth of the time."""
        self.deadline_s, now = deadline_s or float("inf"), 0
        while (now := now + self.rng.expovariate(load * self.capacity)) < seconds:
            self._work_until(now)
            if len(self.queue) < max_jobs:
                self._submit(Job(now, *self.draw_job(self.rng)), deadline_s)
        self._work_until(float("inf"))
        return [job for job in self.accepted if job.created_s > seconds / 10]

    def _submit(self, job, deadline_s):
        now = job.created_s
        if cost := self._reported_cost(now):
            supply = Supply(cost, len(self.replicas))
            batches = tuple(Batch(len(r.jobs), now - r.claimed_s) for r in self.replicas if r.jobs)
            backlog = Backlog((0, len(self.queue), 0), batches)
            if deadline_s:
                allowed = allowance(supply, backlog, deadline_s, job.demand)
                live = [*self.queue, *(other for r in self.replicas for other in r.jobs)]
                tolerances = [other.tolerance for other in live if other.tolerance is not None]
                if live and len(live) > min([allowed.max_load, *tolerances]):
                    return
                job.tolerance = allowed.max_load if allowed.is_tight else None
            job.eta_s = queued_eta_s(supply, backlog, len(self.queue), job.demand)
        self.queue.append(job)
        self.accepted.append(job)
        if idle := next((replica for replica in self.replicas if not replica.jobs), None):
            self._step(idle, now)

    def _reported_cost(self, now):
        if not self.cost or now > self.reported_s + REPORT_EVERY_S:
            running = [(job.demand, job.made) for replica in self.replicas for job in replica.jobs]
            self.cost, self.reported_s = self.meter.cost(self.truth.max_batch, 0, running), now
        return self.cost

    def _work_until(self, until_s):
        while self.steps_ending and self.steps_ending[0][0] <= until_s:
            now, _, replica, seconds = heapq.heappop(self.steps_ending)
            self.meter.add_step(len(replica.jobs), seconds)
            for job in replica.jobs:
                job.made += 1
                if job.made == job.steps:
                    job.latency_s = now - job.created_s
                    self.meter.add_job(job.demand, job.steps)
                elif not self._is_wanted(job, now):
                    self.meter.add_job(job.demand, job.made, has_ended=False)
            replica.jobs = [j for j in replica.jobs if j.made < j.steps and self._is_wanted(j, now)]
            self._step(replica, now)

    def _step(self, replica, now):
        truth, held = self.truth, len(replica.jobs)
        while self.queue and len(replica.jobs) < truth.max_batch:
            if self._is_wanted(job := self.queue.popleft(), now):
                replica.jobs.append(job)
        if joined := len(replica.jobs) - held:
            replica.claimed_s = now
            self.meter.add_join([Demand()] * joined, truth.join_s * joined)
        if replica.jobs:
            seconds = truth.step_s(len(replica.jobs)) * self.rng.lognormvariate(0, truth.spread)
            end = now + truth.join_s * joined + seconds
            heapq.heappush(self.steps_ending, (end, next(self.order), replica, seconds))

    def _is_wanted(self, job, now):
        return now - job.created_s < self.deadline_s
