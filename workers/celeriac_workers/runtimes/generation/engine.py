"""The loop that all generators share: jobs join and leave between steps."""

import logging
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from celeriac_workers.kernels.interface import indexes
from celeriac_workers.runtimes.base import Engine, Failure, Piece, Request, Result, is_out_of_memory
from celeriac_workers.runtimes.generation.cache import Cache
from celeriac_workers.runtimes.generation.codec import too_large
from celeriac_workers.runtimes.generation.job import Job
from celeriac_workers.runtimes.generation.sampler import Choices, choose
from celeriac_workers.runtimes.generation.scheduler import Plan, Scheduler
from celeriac_workers.runtimes.networks.decoder import EncoderDecoder, Forward, Network
from celeriac_workers.runtimes.networks.step import step_of

logger = logging.getLogger(__name__)

# Enough to keep the device busy, and few enough that running jobs hardly wait for a long prompt.
PROMPT_TOKENS_PER_STEP = {"cpu": 256, "cuda": 4096}

NewJob = Callable[[Request, int], Job]
"""From a request, and the most slots that a job may take. It raises to refuse the request."""


class GenerationEngine(Engine):
    def __init__(
        self, network: Network, forward: Forward, new_job: NewJob, max_jobs: int, cache_bytes: int
    ) -> None:
        """`forward` is the network's own, or stands in for it."""
        self._network = network
        self._forward = forward
        self._new_job = new_job
        self._max_jobs = max_jobs
        self._cache = Cache(network.cache_shapes, network.dtype, network.device)
        self._largest_job = cache_bytes // self._cache.bytes_per_slot
        per_step = PROMPT_TOKENS_PER_STEP[network.device.type]
        self._scheduler = Scheduler(self._cache, self._largest_job, per_step)
        self._jobs: dict[str, Job] = {}
        self._advanced: list[Job] = []
        self._failed_alone: Job | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def room(self) -> int:
        # While some can't start yet, further jobs are better left to other replicas.
        return 0 if self._scheduler.is_backed_up else max(0, self._max_jobs - len(self))

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        refused = []
        for request in requests:
            try:
                job = self._new_job(request, self._largest_job)
            except Exception as error:
                refused.append(Failure(request.id, error))
            else:
                self._jobs[job.id] = job
                # A job may come with all of its tokens, and then needs no step.
                if not job.search.result:
                    self._scheduler.enqueue(job)
        return refused

    @torch.inference_mode()
    def step(self) -> list[Result]:
        self._advanced, self.prompt_s = [], 0.0
        try:
            choices = self._run(self._scheduler.plan())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return self._recover()

        for job in self._scheduler.running:
            job.batch_size = max(job.batch_size, len(self._scheduler.running))
        for job, own in choices.items():
            job.extend(own)
            self._advanced.append(job)
            if job.search.result:
                self._scheduler.remove(job)
        ended = [job for job in self._jobs.values() if job.search.result]
        return [self._finish(job) for job in ended]

    def pieces(self) -> list[Piece]:
        return [piece for job in self._advanced if (piece := job.piece())]

    def generating(self) -> list[str]:
        return [job.id for job in self._advanced]

    def drop(self, job_id: str) -> None:
        if (job := self._jobs.pop(job_id, None)) and not job.search.result:
            self._scheduler.remove(job)

    def _finish(self, job: Job) -> Result:
        del self._jobs[job.id]
        try:
            return job.finish()
        except Exception as error:
            # A tokenizer that fails on one job's tokens has done the others no harm.
            self._advanced = [other for other in self._advanced if other is not job]
            return Failure(job.id, error)

    def _clock(self, plan: Plan) -> float:
        if plan.prompt_tokens and self._network.device.type == "cuda":
            torch.cuda.synchronize()  # Or it would time only the launches.
        return time.perf_counter()

    def _run(self, plan: Plan) -> Choices:
        if not plan.chunks:
            return {}
        network, layers, started = self._network, self._cache.layers, time.perf_counter()
        if isinstance(network, EncoderDecoder) and plan.encoding:
            slots = np.concatenate([job.slots[: len(job.encoder_input)] for job in plan.encoding])
            inputs = [job.encoder_input for job in plan.encoding]
            network.encode(inputs, indexes(slots, network.device), layers)
        encoded = self._clock(plan)

        step = step_of(plan.chunks, network.device)
        logits = self._forward(step, layers)
        prompt_share = 1 - sum(chunk.outputs > 0 for chunk in plan.chunks) / len(step.tokens)
        self.prompt_s = encoded - started + prompt_share * (self._clock(plan) - encoded)
        return choose(plan.choosing, logits) if plan.choosing else {}

    def _recover(self) -> list[Result]:
        running = list(self._scheduler.running)
        self._scheduler.back_off()
        if len(running) > 1:
            mebibytes = self._scheduler.capacity * self._cache.bytes_per_slot >> 20
            message = "Out of memory with %d jobs. Fewer will run at once, in a cache of %d MiB."
            logger.warning(message, len(running), mebibytes)
            return []
        (job,) = running
        # The cache may still have been sized for a crowd, so a lone job gets a second try.
        if job is not self._failed_alone:
            self._failed_alone = job
            return []
        self.drop(job.id)
        self._scheduler.blame(job)
        return [Failure(job.id, MemoryError(str(too_large())))]
