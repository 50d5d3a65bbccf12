"""Replay a decode step as a CUDA graph: launching its many small kernels is most of its cost."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Segments
from celeriac_workers.runtimes.base import is_out_of_memory
from celeriac_workers.runtimes.generation.cache import SCRATCH_SLOT
from celeriac_workers.runtimes.generation.params import MAX_SEQUENCES
from celeriac_workers.runtimes.networks.decoder import Network
from celeriac_workers.runtimes.networks.step import Step

logger = logging.getLogger(__name__)

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Records some work, and returns a function that does it again on the same memory."""

FEWEST_ROWS = 8
FEWEST_SLOTS = 1 << 18


def bucket(count: int, least: int) -> int:
    """The next power of two, so that few shapes need a graph."""
    return max(least, 1 << (count - 1).bit_length())


def cuda_capture() -> Capture:
    # Graphs run one at a time and keep no tensor of their own, so they can share their memory.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(work: Work) -> Work:
        # Libraries set themselves up at a stream's first call, which a capture doesn't allow.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                work()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    return capture


class Buffers:
    """A step at fixed addresses. Its padding has rows that are in no segment."""

    def __init__(self, rows: int, slots: int, step: Step) -> None:
        self.rows, self.slots = rows, slots
        zeros = step.tokens.new_zeros
        self._by_token = [zeros(rows) for _ in range(3)]
        self._segments = [
            (zeros(rows + 1), zeros(rows + 1), zeros(slots)) for _ in _segments_of(step)
        ]
        self.logits: Tensor | None = None

    def fill(self, step: Step) -> None:
        count = len(step.tokens)
        for buffer, tensor in zip(self._by_token, step[:3], strict=True):
            buffer[:count] = tensor
        self._by_token[2][count:] = SCRATCH_SLOT
        for (queries, keys, slots), segments in zip(
            self._segments, _segments_of(step), strict=True
        ):
            for buffer, starts in ((queries, segments.query_starts), (keys, segments.key_starts)):
                buffer[: len(starts)], buffer[len(starts) :] = starts, starts[-1]
            slots[: len(segments.slots)] = segments.slots

    def step(self) -> Step:
        own, *cross = self._segments
        tokens, positions, slots = self._by_token
        beams = Segments(*cross[0], max_queries=MAX_SEQUENCES) if cross else None
        return Step(tokens, positions, slots, Segments(*own, max_queries=1), beams, None)


class Graphs:
    """Each count of rows is captured when it first occurs. Logits are valid until the next step.

    The attention kernel reads the sequences' lengths from memory, so one graph serves them all.
    """

    def __init__(self, network: Network, new_capture: Callable[[], Capture] = cuda_capture) -> None:
        self._network = network
        self._new_capture = new_capture
        self._capture = new_capture()
        self._graphs: dict[int, tuple[Buffers, Work]] = {}
        self._pool: list[tuple[int, torch.Size]] = []
        self._has_failed = False

    def forward(self, step: Step, cache: Sequence[Tensor]) -> Tensor:
        if not self._has_failed:
            try:
                return self.replay(step, cache)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                log_fall_back(error)
                self._has_failed = True
        return self._network.forward(step, cache)

    def replay(self, step: Step, cache: Sequence[Tensor]) -> Tensor:
        if step.outputs is not None:
            # A step that reads a prompt has a shape of its own.
            return self._network.forward(step, cache)
        # A graph holds the addresses that it was captured with.
        if (pool := [(layer.data_ptr(), layer.shape) for layer in cache]) != self._pool:
            self._graphs, self._capture, self._pool = {}, self._new_capture(), pool
        rows = bucket(len(step.tokens), FEWEST_ROWS)
        slots = bucket(max(len(segments.slots) for segments in _segments_of(step)), FEWEST_SLOTS)
        if rows not in self._graphs or self._graphs[rows][0].slots < slots:
            self._graphs[rows] = self._record(Buffers(rows, slots, step), step, cache)
        buffers, replay = self._graphs[rows]
        buffers.fill(step)
        replay()
        assert buffers.logits is not None
        return buffers.logits[: len(step.tokens)]

    def _record(
        self, buffers: Buffers, step: Step, cache: Sequence[Tensor]
    ) -> tuple[Buffers, Work]:
        buffers.fill(step)
        logits = buffers.logits = self._network.forward(buffers.step(), cache)
        return buffers, self._capture(
            lambda: logits.copy_(self._network.forward(buffers.step(), cache))
        )


def log_fall_back(error: Exception) -> None:
    logger.warning("CUDA graphs are off, and decode steps run eagerly: %s", error)


def _segments_of(step: Step) -> list[Segments]:
    return [step.own] if step.cross is None else [step.own, step.cross]
