"""Replay the decode step as a CUDA graph: launching its many small kernels is most of its cost."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from celeriac_workers.runtimes.base import is_out_of_memory
from celeriac_workers.runtimes.seq2seq.attention import Gathered
from celeriac_workers.runtimes.seq2seq.batch import Batch, Decode, Job
from celeriac_workers.runtimes.seq2seq.cache import Cache
from celeriac_workers.runtimes.seq2seq.network import Network, Step
from celeriac_workers.runtimes.text.decoding import Decoding
from celeriac_workers.runtimes.text.reader import Prompt

logger = logging.getLogger(__name__)

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Records some work, and returns a function that does it again on the same memory."""

FEWEST_GROUPS = 4
FEWEST_POSITIONS = 32
CHECKED_STEPS = 3
TOLERANCE = 1e-2


def bucket(count: int, least: int) -> int:
    """The next power of two, so that few shapes need a graph."""
    return max(least, 1 << (count - 1).bit_length())


def padded(step: Step) -> Step:
    """The step in its bucket's shape. Added rows are twins of real ones, and write what they do."""
    groups = _stretch(len(step.input_lengths), FEWEST_GROUPS)
    rows = torch.arange(len(step.tokens)).view(-1, step.group_size)[groups].flatten()
    own, inputs = step.own_places, step.input_places
    return Step(
        tokens=step.tokens[rows],
        positions=step.positions[rows],
        own_places=own[rows[:, None], _stretch(own.shape[1], FEWEST_POSITIONS)],
        input_places=inputs[groups[:, None], _stretch(inputs.shape[1], FEWEST_POSITIONS)],
        input_lengths=step.input_lengths[groups],
    )


def _stretch(count: int, least: int) -> Tensor:
    """The indexes below `count`, with the last repeated to fill the bucket."""
    return torch.arange(bucket(count, least)).clamp_(max=count - 1)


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


class Graphs:
    """Each shape is captured when it first occurs. Logits are valid until the next step."""

    def __init__(self, network: Network, new_capture: Callable[[], Capture]) -> None:
        self._network = network
        self._new_capture = new_capture
        self._capture = new_capture()
        self._graphs: dict[tuple[torch.Size, torch.Size], tuple[Step, Work]] = {}
        self._logits_by_rows: dict[int, Tensor] = {}
        self._cache_moves = 0
        self._has_failed = False

    def decode(self, step: Step, cache: Cache) -> Tensor:
        if not self._has_failed:
            try:
                return self.replay(padded(step), cache)[: len(step.tokens)]
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                _log_fall_back(error)
                self._has_failed = True
        return self._network.decode(step, cache)

    def replay(self, step: Step, cache: Cache) -> Tensor:
        if cache.moves != self._cache_moves:
            # A graph holds the addresses that it was captured with.
            self._graphs, self._logits_by_rows = {}, {}
            self._capture, self._cache_moves = self._new_capture(), cache.moves
        shape = (step.own_places.shape, step.input_places.shape)
        if shape not in self._graphs:
            self._graphs[shape] = self._record(step, cache)
        buffers, replay = self._graphs[shape]
        for buffer, tensor in zip(buffers, step, strict=True):
            buffer.copy_(tensor)
        replay()
        return self._logits_by_rows[len(step.tokens)]

    def _record(self, step: Step, cache: Cache) -> tuple[Step, Work]:
        network, rows = self._network, len(step.tokens)
        buffers = Step(*(tensor.to(network.device, copy=True) for tensor in step))
        if rows not in self._logits_by_rows:
            shape = (rows, network.vocabulary_size)
            self._logits_by_rows[rows] = torch.empty(shape, device=network.device)
        logits = self._logits_by_rows[rows]
        return buffers, self._capture(
            lambda: logits.copy_(network.decode_with(Gathered, buffers, cache))
        )


def checked_graphs(network: Network, new_capture: Callable[[], Capture] = cuda_capture) -> Decode:
    """A decode step through graphs if they agree with the eager step, or else the eager step."""
    try:
        _compare(network, Graphs(network, new_capture))
    except RuntimeError as error:
        _log_fall_back(error)
        return network.decode
    logger.info("Decode steps run as CUDA graphs.")
    return Graphs(network, new_capture).decode


def _compare(network: Network, graphs: Graphs) -> None:
    """Over several steps, since a graph that ignored its inputs would get the first one right."""

    def both(step: Step, cache: Cache) -> Tensor:
        whole = padded(step)
        replayed, eager = graphs.replay(whole, cache), network.decode(whole, cache)
        if not (replayed - eager).abs().max() <= TOLERANCE * eager.abs().max():
            raise RuntimeError("a graph's logits differ from the eager step's")
        return eager[: len(step.tokens)]

    prompts: Sequence[list[int]] = ([4, 5, 6], [9, 8, 7, 6, 5])
    decoding = Decoding(CHECKED_STEPS, num_beams=2)
    batch = Batch(network, (), both)
    batch.add([Job("check", Prompt(it, truncated=False), decoding) for it in prompts], 0)
    for _ in range(CHECKED_STEPS):
        batch.step()


def _log_fall_back(error: Exception) -> None:
    logger.warning("CUDA graphs are off, and decode steps run eagerly: %s", error)
