"""A recording's log-mel spectrogram, a window at a time, equal to the feature extractor's."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes import audio

# In powers of ten. What is this much quieter than a recording's peak is raised to that level.
DYNAMIC_RANGE = 8


class Spectrogram:
    """Every window depends on the whole recording's peak, so a long one is decoded twice.

    The first pass also finds its length, and any damage, before the model has spent time on it.
    """

    def __init__(self, source: Path | bytes, extractor: Any, max_duration_s: float) -> None:
        self.duration_s = 0.0
        self.frames = 0
        """0 until the first pass has ended."""
        self._source, self._extractor, self._max_duration_s = source, extractor, max_duration_s
        self._peak, self._scanned = -math.inf, 0
        self._blocks = self._decode(is_first_pass=True)
        self._held = torch.empty(0, extractor.feature_size)
        self._held_end = 0

    def scan(self) -> None:
        """Take the first pass a little further, so that other jobs don't wait for all of it."""
        blocks = list(islice(self._blocks, 2))
        self._peak = max([self._peak, *(float(block.max()) for block in blocks)])
        self._scanned += sum(map(len, blocks))
        if len(blocks) < 2:
            self.frames = self._scanned
            if blocks and len(blocks[0]) == self.frames:
                self._held, self._held_end = blocks[0], self.frames
            else:
                self._blocks = self._decode(is_first_pass=False)

    def window(self, start: int) -> Tensor | None:
        """By frame and band. None if it lies too far ahead for one call. `start` never falls."""
        size = self._extractor.nb_max_frames
        end = min(start + size, self.frames)
        if self._held_end < end:
            block = next(self._blocks)
            self._held = torch.cat([self._held[-size:], block])
            self._held_end += len(block)
        if self._held_end < end:
            return None
        first = len(self._held) - (self._held_end - start)
        floored = self._held[first : first + size].clamp(min=self._peak - DYNAMIC_RANGE)
        return pad((floored + 4) / 4, (0, 0, 0, start + size - end))

    def close(self) -> None:
        self._blocks.close()

    def _decode(self, is_first_pass: bool) -> Generator[Tensor, None, None]:
        with closing(audio.samples(self._source, self._extractor.sampling_rate)) as chunks:
            yield from log_mel(self._timed(chunks) if is_first_pass else chunks, self._extractor)

    def _timed(self, chunks: Iterable[audio.Samples]) -> Iterator[audio.Samples]:
        count = 0
        for chunk in chunks:
            count += len(chunk)
            self.duration_s = count / self._extractor.sampling_rate
            if self.duration_s > self._max_duration_s:
                raise InvalidInput(
                    f"The recording is longer than this model's limit of "
                    f"{self._max_duration_s:g} s (options.max_duration_s)."
                )
            yield chunk


def log_mel(chunks: Iterable[audio.Samples], extractor: Any) -> Iterator[Tensor]:
    """Blocks of up to a window of frames, by frame and band, before the peak is applied."""
    width, hop, size = extractor.n_fft, extractor.hop_length, extractor.nb_max_frames
    filters = torch.from_numpy(extractor.mel_filters).float()
    hann = torch.hann_window(width)
    for part in _overlapping_parts(chunks, width // 2, size * hop):
        # The extractor leaves out a recording's last frame. That of another part is the next's.
        if len(part) >= width + hop:
            spectrum = torch.stft(
                torch.from_numpy(part), width, hop, window=hann, center=False, return_complex=True
            ).T[:-1]
            power = spectrum.real.square() + spectrum.imag.square()
            yield (power @ filters).clamp_(min=1e-10).log10_()


def _overlapping_parts(
    chunks: Iterable[audio.Samples], margin: int, size: int
) -> Iterator[audio.Samples]:
    """Parts of `size` samples and a last one, each with a margin at both ends.

    A recording is filled up to one part with silence. Its outer margins are its mirror image.
    """
    pending: list[audio.Samples] = []
    lead = margin
    for chunk in chunks:
        pending.append(chunk)
        while lead + sum(map(len, pending)) >= size + 2 * margin:
            joined, lead = np.pad(np.concatenate(pending), (lead, 0), "reflect"), 0
            yield joined[: size + 2 * margin]
            pending = [joined[size:]]
    joined = np.concatenate(pending)
    if lead:
        joined = np.pad(joined, (0, max(0, size - len(joined))))
    yield np.pad(joined, (lead, margin), "reflect")
