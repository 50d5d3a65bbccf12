"""The jobs that are being decoded together, and their places in the caches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from celeriac_workers.runtimes.seq2seq.cache import allocated_tokens
from celeriac_workers.runtimes.seq2seq.network import Layout, Network
from celeriac_workers.runtimes.seq2seq.rules import Row
from celeriac_workers.runtimes.seq2seq.search import Search, advance, start_search
from celeriac_workers.runtimes.text.decoding import Decoding
from celeriac_workers.runtimes.text.padding import encoder_batches
from celeriac_workers.runtimes.text.reader import Prompt

# A step holds a row's float32 logits about three times over.
BYTES_PER_LOGIT = 12


@dataclass(eq=False, slots=True)
class Job:
    id: str
    prompt: Prompt
    decoding: Decoding
    batch_size: int = 1
    """The most jobs that it has shared a step with, itself included."""


class Batch:
    """A job has one slot in the cross-attention cache, and one per row in the decoder's own.

    After an exception, only `clear` may be called.
    """

    def __init__(self, network: Network, end_tokens: Sequence[int]) -> None:
        self._network = network
        self._end_tokens = end_tokens
        self._own, self._cross = network.new_cache(), network.new_cache()
        self._searches: dict[Job, Search] = {}
        # Both in the order of their cache's slots.
        self._jobs: list[Job] = []
        self._rows: list[Row] = []
        self._layout: Layout | None = None

    def footprint(self, jobs: Sequence[Job]) -> int:
        """The most bytes that these jobs can come to need together."""
        rows = sum(job.decoding.rows for job in jobs)
        own = allocated_tokens(rows, max(job.decoding.max_new_tokens for job in jobs))
        cross = allocated_tokens(len(jobs), max(len(job.prompt.tokens) for job in jobs))
        logits = rows * self._network.vocabulary_size * BYTES_PER_LOGIT
        return (own + cross) * self._own.bytes_per_token + logits

    @torch.inference_mode()
    def add(self, jobs: Sequence[Job]) -> None:
        network = self._network
        prompts = [job.prompt.tokens for job in jobs]
        batches = list(encoder_batches(prompts, network.pad_token, network.device))
        in_order = [jobs[index] for indexes, _ in batches for index in indexes]

        slot = self._cross.add([len(job.prompt.tokens) for job in in_order])
        for _, inputs in batches:
            count, length = inputs["input_ids"].shape
            network.encode(inputs, self._cross.view()[:, :, slot : slot + count, :, :length])
            slot += count

        for job in in_order:
            search = start_search(
                job.decoding, network.start_token, self._end_tokens, network.device
            )
            self._jobs.append(job)
            self._searches[job] = search
            for row in search.rows:
                row.slot = len(self._rows)
                self._rows.append(row)
        self._own.add([0] * sum(job.decoding.rows for job in jobs))
        self._layout = None

    @torch.inference_mode()
    def step(self) -> list[tuple[Job, list[list[int]]]]:
        """Decode one token for every row. The jobs that end leave, with their sequences."""
        self._layout = self._layout or self._lay_out()
        tokens, positions = self._tensor([[it.tokens[-1] for it in self._rows], self._own.lengths])
        self._own.lengthen()
        logits = self._network.decode(tokens, positions, self._own, self._cross, self._layout)
        if forks := advance(list(self._searches.values()), logits, self._end_tokens):
            self._own.copy([fork.source for fork in forks], [fork.target for fork in forks])

        for job in self._jobs:
            job.batch_size = max(job.batch_size, len(self._jobs))
        ended = [(job, search.result) for job, search in self._searches.items() if search.result]
        for job, _ in ended:
            self.remove(job)
        return ended

    @torch.inference_mode()
    def remove(self, job: Job) -> None:
        if len(self._jobs) == 1:
            self.clear()
            return
        slot = self._jobs.index(job)
        self._cross.remove(slot)
        self._jobs[slot] = self._jobs[-1]
        self._jobs.pop()
        for row in self._searches.pop(job).rows:
            self._own.remove(row.slot)
            last = self._rows[-1]
            last.slot = row.slot
            self._rows[row.slot] = last
            self._rows.pop()
        self._layout = None

    def clear(self) -> None:
        self._own.clear()
        self._cross.clear()
        self._searches, self._jobs, self._rows, self._layout = {}, [], [], None

    def _lay_out(self) -> Layout:
        slots_by_job = [[row.slot for row in self._searches[job].rows] for job in self._jobs]
        width = max(map(len, slots_by_job))
        row_places = [0] * len(self._rows)
        for job_slot, slots in enumerate(slots_by_job):
            for place, slot in enumerate(slots, start=job_slot * width):
                row_places[slot] = place

        lengths = self._cross.lengths
        columns = torch.arange(max(lengths), device=self._network.device)
        past_input = columns >= self._tensor(lengths)[:, None]
        return Layout(
            job_rows=self._tensor([(slots * width)[:width] for slots in slots_by_job]),
            row_places=self._tensor(row_places),
            input_mask=torch.where(past_input, -math.inf, 0).to(self._network.dtype)[:, None, None],
            input_reach=self._cross.reach(),
        )

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self._network.device)
