"""Decide what each step reads, within the cache's capacity. Jobs are served oldest first."""

import math
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from celeriac_workers.runtimes.generation.cache import Cache
from celeriac_workers.runtimes.generation.job import Job
from celeriac_workers.runtimes.generation.prefixes import BLOCK_TOKENS, Prefixes
from celeriac_workers.runtimes.networks.step import Chunk

# A job starts only if the cache then has room for this many more steps of every row. Without
# that, it would often be preempted at once, and its prompt read in vain.
HEADROOM_STEPS = 4
# The share of its capacity that the pool starts with. Prefixes that no job uses stay in the pool,
# and never make it grow.
FIRST_SHARE = 1 / 16
# The share of a size that ran out of memory which is tried next.
BACK_OFF = 0.75


@dataclass
class Plan:
    encoding: list[Job] = field(default_factory=list)
    """Jobs whose input goes through the encoder first."""
    chunks: list[Chunk] = field(default_factory=list)
    choosing: list[Job] = field(default_factory=list)
    """Jobs whose rows get logits, in their order."""
    prompt_tokens: int = 0
    """Those that give no logits, an encoder's included."""


class Scheduler:
    def __init__(self, cache: Cache, capacity: int, prompt_tokens_per_step: int) -> None:
        self.capacity = capacity
        """In slots. A job that runs alone may go beyond it."""
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.is_backed_up = False
        """Whether the last step left a job waiting."""
        self._cache = cache
        self._prefixes = Prefixes()
        self._prompt_tokens_per_step = prompt_tokens_per_step
        self._max_rows = math.inf
        self._limits_before: WeakKeyDictionary[Job, tuple[int, float]] = WeakKeyDictionary()
        self._pool_size = max(1, int(FIRST_SHARE * capacity))

    def enqueue(self, job: Job) -> None:
        place = sum(it.is_urgent for it in self.waiting) if job.is_urgent else len(self.waiting)
        self.waiting.insert(place, job)

    def plan(self) -> Plan:
        """Takes the slots that the step will write, and adds them to the rows' tables."""
        plan, waiting, index = Plan(), len(self.waiting), 0
        # Urgent jobs have their first step to themselves, which makes it as short as it can be.
        while self.waiting and self.waiting[0].is_urgent and self._start_next(plan):
            self.running[-1].is_urgent = False
            self._add(self.running[-1], plan)
            waiting, index = 0, len(self.running)
        while index < len(self.running):
            job = self.running[index]
            if len(self.running) > 1 and self._slots_wanted(job, plan) > self._available():
                self._preempt_youngest()
            else:
                self._add(job, plan)
                index += 1
        while 0 < len(self.waiting) <= waiting and self._start_next(plan):
            self._add(self.running[-1], plan)
        self.is_backed_up = bool(self.waiting)
        if self._pool_size > self._cache.size:
            self._cache.resize(self._pool_size)
        return plan

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
            self.is_backed_up &= bool(self.waiting)
        else:
            self.running.remove(job)
            self._release(job)

    def back_off(self) -> None:
        """After memory ran out in mid-step: drop the whole cache, and go on with less at once."""
        for job in self.running:
            self._limits_before.setdefault(job, (self.capacity, self._max_rows))
        if len(self.running) > 1:
            self.capacity = int(BACK_OFF * min(self.capacity, self._pool_size))
            self._max_rows = BACK_OFF * sum(job.task.decoding.rows for job in self.running)
        while self.running:
            self._preempt_youngest()
        self._cache.clear()
        self._prefixes, self._pool_size = Prefixes(), 1

    def blame(self, job: Job) -> None:
        """It was this job that took too much memory, and not the size of its batches."""
        self.capacity, self._max_rows = self._limits_before[job]

    def _available(self) -> int:
        return self.capacity - self._cache.taken + self._prefixes.unused_slots

    def _start_next(self, plan: Plan) -> bool:
        if plan.prompt_tokens >= self._prompt_tokens_per_step:
            return False
        job = self.waiting[0]
        tokens = job.search.rows[0].tokens
        # The last token is always read, for its logits.
        blocks = [] if job.has_encoder else self._prefixes.acquire(job.caller, tokens[:-1])
        needed = len(job.encoder_input) + len(tokens) - BLOCK_TOKENS * len(blocks)
        rows = sum(len(it.search.rows) for it in (*self.running, job))
        fits = rows <= self._max_rows and needed + HEADROOM_STEPS * rows <= self._available()
        if self.running and not fits:
            self._prefixes.release(blocks)
            return False

        self.running.append(self.waiting.popleft())
        job.blocks, job.slots = blocks, [slot for block in blocks for slot in block.slots]
        job.search.rows[0].slots = np.array(job.slots, dtype=np.int64)
        if job.has_encoder:
            job.encoded = np.array(self._take(job, len(job.encoder_input)))
            plan.encoding.append(job)
            plan.prompt_tokens += len(job.encoder_input)
        return True

    def _unread(self, job: Job, plan: Plan) -> tuple[int, int]:
        """How many tokens of the job's first row are not in the cache, and how many to read now."""
        row = job.search.rows[0]
        unread = len(row.tokens) - len(row.slots)
        return unread, min(unread, max(1, self._prompt_tokens_per_step - plan.prompt_tokens))

    def _slots_wanted(self, job: Job, plan: Plan) -> int:
        return max(self._unread(job, plan)[1], len(job.search.rows))

    def _add(self, job: Job, plan: Plan) -> None:
        search = job.search
        unread, count = self._unread(job, plan)
        is_last = count == unread
        # Until their first new token a job's rows are equal, so the first is read for them all.
        rows = search.rows if search.steps else search.rows[:1]
        outputs = len(search.rows) // len(rows) if is_last else 0
        for row in rows:
            tokens = row.tokens[len(row.slots) : len(row.slots) + count]
            row.slots = np.concatenate((row.slots, self._take(job, count)))
            plan.chunks.append(Chunk(tokens, row.slots, job.encoded, outputs))
        for row in search.rows[len(rows) :]:
            row.slots = rows[0].slots
        plan.prompt_tokens += count - is_last
        if is_last:
            plan.choosing.append(job)
        if not job.has_encoder:
            # Even a job of this same step can use them: each layer stores before it attends.
            self._prefixes.publish(job.caller, job.blocks, job.known_tokens, job.slots)

    def _take(self, job: Job, count: int) -> list[int]:
        cache = self._cache
        if (missing := cache.taken + count - self._pool_size) > 0:
            cache.free(self._prefixes.evict(missing))
        slots = cache.take(count)
        if cache.taken > self._pool_size:
            limit = max(self.capacity, job.most_slots)
            self._pool_size = max(cache.taken, min(2 * cache.taken, limit))
        job.slots += slots
        return slots

    def _preempt_youngest(self) -> None:
        job = self.running.pop()
        self._release(job)
        job.forget_slots()
        self.waiting.appendleft(job)

    def _release(self, job: Job) -> None:
        self._cache.free(job.slots[BLOCK_TOKENS * len(job.blocks) :])
        self._prefixes.release(job.blocks)
