"""Decide which jobs run: let them join between steps, within the memory that there is."""

import logging
from collections.abc import Sequence
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import (
    Answer,
    Engine,
    Failure,
    Request,
    Result,
    is_out_of_memory,
)
from celeriac_workers.runtimes.seq2seq.batch import Batch, Job
from celeriac_workers.runtimes.seq2seq.search import can_search
from celeriac_workers.runtimes.text.generator import Generator

logger = logging.getLogger(__name__)

# A call to `generate` holds up the running batch, which gets this many steps between two calls.
STEPS_BETWEEN_CALLS = 32
# The share of a size that ran out of memory which is tried next.
BACK_OFF = 0.75


class Seq2SeqEngine(Engine):
    """A job is waiting to start, running in the batch, or set aside for `generate`."""

    def __init__(
        self, batch: Batch, generator: Generator, max_jobs: int, budget_bytes: int
    ) -> None:
        self.examples = generator.examples
        self._generator = generator
        self._batch = batch
        self._max_jobs = max_jobs
        self._max_jobs_per_call = max_jobs
        self._budget_bytes = budget_bytes
        self._steps_since_call = 0
        self._failed_alone: Job | None = None
        # Each oldest first.
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._set_aside: list[Job] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running) + len(self._set_aside)

    def room(self) -> int:
        # While some can't start yet, further jobs are better left to other replicas.
        return 0 if self._waiting else max(0, self._max_jobs - len(self))

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        refused = []
        for request in requests:
            try:
                job = Job(request.id, *self._generator.prepare(request.input, request.params))
            except InvalidInput as error:
                refused.append(Failure(request.id, error))
            else:
                (self._waiting if can_search(job.decoding) else self._set_aside).append(job)
        try:
            self._start_waiting()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._start_over()
        return refused

    def step(self) -> list[Result]:
        batch_has_work = bool(self._running or self._waiting)
        if self._set_aside and (
            not batch_has_work or self._steps_since_call >= STEPS_BETWEEN_CALLS
        ):
            self._steps_since_call = 0
            return self._call_generate()
        self._steps_since_call += 1
        return self._decode() if batch_has_work else []

    def drop(self, job_id: str) -> None:
        for jobs in (self._waiting, self._running, self._set_aside):
            for job in [job for job in jobs if job.id == job_id]:
                jobs.remove(job)
                if jobs is self._running:
                    self._batch.remove(job)

    def _decode(self) -> list[Result]:
        try:
            self._start_waiting()
            ended = self._batch.step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # The cache may still have been sized for a crowd, so a lone job gets a second try.
            hopeless = self._running == [self._failed_alone]
            self._start_over()
            return [_too_large(self._waiting.pop(0))] if hopeless else []
        for job, _ in ended:
            self._running.remove(job)
        output = self._generator.decodings.output
        return [_answer(job, output(sequences, job.decoding)) for job, sequences in ended]

    def _start_waiting(self) -> None:
        """First come, first served, so that small jobs can't starve a large one.

        A few at a time: encoding a crowd of long inputs at once would outlast a step's timeout.
        """
        starting, tokens = [], 0
        while (
            self._waiting and tokens < self._batch.tokens_per_add and self._fits(self._waiting[0])
        ):
            starting.append(self._waiting.pop(0))
            tokens += len(starting[-1].prompt.tokens)
            self._running.append(starting[-1])
        if starting:
            self._batch.add(starting, self._budget_bytes)

    def _fits(self, job: Job) -> bool:
        if not self._running:
            return True
        return self._batch.footprint([*self._running, job]) <= self._budget_bytes

    def _start_over(self) -> None:
        """Memory ran out part-way through a change to the cache, so none of it is kept."""
        if len(self._running) == 1:
            self._failed_alone = self._running[0]
        elif self._running:
            self._budget_bytes = int(BACK_OFF * self._batch.footprint(self._running))
            logger.warning(
                "Out of memory with %d jobs. The cache is now held to %d MiB.",
                len(self._running),
                self._budget_bytes >> 20,
            )
        self._batch.clear()
        self._waiting = self._running + self._waiting
        self._running = []

    def _call_generate(self) -> list[Result]:
        """Serve the oldest job that was set aside, and those that can share its call."""
        calls = self._generator.plan([(job.prompt, job.decoding) for job in self._set_aside])
        call = sorted(min(calls, key=min))[: self._max_jobs_per_call]
        jobs = [self._set_aside[index] for index in call]
        results: list[Result]
        try:
            outputs = self._generator.generate([job.prompt for job in jobs], jobs[0].decoding)
        except InvalidInput as error:
            results = [Failure(job.id, error) for job in jobs]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(jobs) > 1:
                self._max_jobs_per_call = int(BACK_OFF * len(jobs))
                return []
            results = [_too_large(jobs[0])]
        else:
            for job in jobs:
                job.batch_size = len(jobs)
            results = [_answer(job, output) for job, output in zip(jobs, outputs, strict=True)]
        self._set_aside = [job for job in self._set_aside if job not in jobs]
        return results


def _answer(job: Job, output: dict[str, Any]) -> Answer:
    return Answer(job.id, output, job.batch_size, job.prompt.warnings)


def _too_large(job: Job) -> Failure:
    return Failure(
        job.id,
        MemoryError(
            "Out of memory with this job alone. Shorten its input, or lower 'max_new_tokens', "
            "'num_beams' or 'num_return_sequences'."
        ),
    )
