"""The jobs that are being decoded together, and their places in the cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from celeriac_workers.runtimes.seq2seq.cache import Cache, Places
from celeriac_workers.runtimes.seq2seq.network import Network, Step
from celeriac_workers.runtimes.seq2seq.rules import Row
from celeriac_workers.runtimes.seq2seq.search import Search, advance, start_search
from celeriac_workers.runtimes.text.decoding import Decoding
from celeriac_workers.runtimes.text.padding import encoder_batches, encoder_limits
from celeriac_workers.runtimes.text.reader import Prompt

Decode = Callable[[Step, Cache], Tensor]

# A step holds a row's float32 logits about three times over.
BYTES_PER_LOGIT = 12


@dataclass(eq=False, slots=True)
class Job:
    id: str
    prompt: Prompt
    decoding: Decoding
    batch_size: int = 1
    """The most jobs that it has shared a step with, itself included."""

    @property
    def places_needed(self) -> int:
        return len(self.prompt.tokens) + self.decoding.rows * self.decoding.max_new_tokens


class Seat:
    """A running job's search, and all the places that it can come to need."""

    def __init__(self, job: Job, search: Search, places: Places) -> None:
        self.search = search
        self.places = places
        self.input_places, own = np.split(places, [len(job.prompt.tokens)])
        self.own_places = list(own.reshape(-1, len(search.rows)).T.copy())
        """By row and position. A beam that forks takes over its parent's past ones."""


class Batch:
    """After an exception, only `clear` may be called."""

    def __init__(self, network: Network, end_tokens: Sequence[int], decode: Decode) -> None:
        self._network = network
        self._end_tokens = end_tokens
        self._decode = decode
        self._cache = network.new_cache()
        self._seats: dict[Job, Seat] = {}
        self.tokens_per_add = encoder_limits(network.device).tokens
        """Enough input to keep the encoder busy."""

    def footprint(self, jobs: Sequence[Job]) -> int:
        """The most bytes that these jobs can come to need together."""
        places = sum(job.places_needed for job in jobs)
        logits = sum(job.decoding.rows for job in jobs) * self._network.vocabulary_size
        return places * self._cache.bytes_per_place + logits * BYTES_PER_LOGIT

    @torch.inference_mode()
    def add(self, jobs: Sequence[Job], budget_bytes: int) -> None:
        network, cache = self._network, self._cache
        cache.reserve(sum(job.places_needed for job in jobs), budget_bytes)
        for job in jobs:
            search = start_search(
                job.decoding, network.start_token, self._end_tokens, network.device
            )
            self._seats[job] = Seat(job, search, cache.take(job.places_needed))
        prompts = [job.prompt.tokens for job in jobs]
        for indexes, inputs in encoder_batches(prompts, network.pad_token, network.device):
            places = np.concatenate([self._seats[jobs[index]].input_places for index in indexes])
            network.encode(inputs, cache, torch.from_numpy(places).to(network.device))

    @torch.inference_mode()
    def step(self) -> list[tuple[Job, list[list[int]]]]:
        """Decode one token for every row. The jobs that end leave, with their sequences."""
        seats = list(self._seats.values())
        rows = [row for seat in seats for row in seat.search.rows]
        for slot, row in enumerate(rows):
            row.slot = slot
        own_places = [places for seat in seats for places in seat.own_places]
        pasts = [places[: len(row.tokens)] for row, places in zip(rows, own_places, strict=True)]

        logits = self._decode(_step_of(seats, rows, pasts), self._cache)
        for source, target in advance([seat.search for seat in seats], logits, self._end_tokens):
            pasts[target][:] = pasts[source]

        for job in self._seats:
            job.batch_size = max(job.batch_size, len(seats))
        ended = [(job, it.search.result) for job, it in self._seats.items() if it.search.result]
        for job, _ in ended:
            self.remove(job)
        return ended

    def remove(self, job: Job) -> None:
        self._cache.free(self._seats.pop(job).places)

    @torch.inference_mode()
    def clear(self) -> None:
        """Forget every job and give the memory back."""
        self._seats = {}
        self._cache.clear()


def _step_of(seats: Sequence[Seat], rows: Sequence[Row], pasts: Sequence[Places]) -> Step:
    group_size = math.gcd(*(len(seat.search.rows) for seat in seats))
    inputs = [seat.input_places for seat in seats for _ in seat.search.rows[::group_size]]
    return Step(
        tokens=torch.tensor([row.tokens[-1] for row in rows]),
        positions=torch.tensor([len(past) - 1 for past in pasts]),
        own_places=_table(pasts),
        input_places=_table(inputs),
        input_lengths=torch.tensor([len(places) for places in inputs]),
    )


def _table(rows: Sequence[Places]) -> Tensor:
    """A short row repeats a place of its own. Another job's might hold a NaN, which masks miss."""
    table = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for line, places in zip(table, rows, strict=True):
        line[: len(places)], line[len(places) :] = places, places[-1]
    return torch.from_numpy(table)
