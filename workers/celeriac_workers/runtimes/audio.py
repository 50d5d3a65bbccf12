"""Decode a recording as a stream of samples. Its bytes are a stranger's, so FFmpeg is confined."""

import ctypes
import io
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import BinaryIO

import av
import av._core
import numpy as np
from av.container import InputContainer
from av.stream import Discard
from numpy.typing import NDArray

from celeriac.errors import InvalidInput

Samples = NDArray[np.float32]

_CONFINED = {
    # Other demuxers, such as those of playlists, open the files and URLs that they name.
    "format_whitelist": "wav,mp3,mov,ogg,flac,matroska,aac,aiff",
    "protocol_whitelist": "none",
    # FFmpeg decodes a little of each stream as it opens a file, and a cover image may be huge.
    "codec_whitelist": "aac,mp3float,flac,opus,vorbis",
    "max_streams": "16",
}
# An MP4 of a few bytes can claim an index of gigabytes, which FFmpeg builds as it opens the file.
# A real one takes 24 bytes for each packet. PyAV has no call for FFmpeg's limit on an allocation.
_limit_allocations = ctypes.CDLL(av._core.__file__).av_max_alloc
_limit_allocations.argtypes = [ctypes.c_size_t]
_LEAST_ALLOCATION, _MOST_ALLOCATION, _ALLOCATION_PER_BYTE = 8 << 20, 256 << 20, 4
_RATES = range(4_000, 768_001)
_MAX_CHANNELS = 64
# Speech takes 750 bytes a second at the least. A file that holds far more time than that allows
# would keep a replica busy out of all proportion to its upload.
_LEAST_BYTES_PER_S = 250
_ALWAYS_ALLOWED_S = 600
# Longer than a codec's padding, and than the pauses that Opus leaves out.
_MAX_MISSING_S = 0.5
# Float samples may have the scale of 32-bit integers. Far beyond it, their squares overflow.
_LOUDEST = 2.0**32


def samples(source: Path | bytes, rate: int) -> Generator[Samples, None, None]:
    """Mono samples at `rate`, a second at a time. Raises `InvalidInput`, perhaps after some."""
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    count = 0
    with (
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
        _opened(file, size) as container,
    ):
        try:
            for chunk in _resampled(_within_limits(_frames(container), size), rate):
                if not np.abs(chunk).max() <= _LOUDEST:
                    raise InvalidInput("The recording has samples that are NaN or infinite.")
                count += len(chunk)
                yield chunk
        except av.FFmpegError as error:
            raise InvalidInput(
                f"The recording is damaged after {count / rate:.0f} s: {error.strerror}."
            ) from None
    if not count:
        raise InvalidInput("The recording has no samples.")


def _opened(file: BinaryIO, size: int) -> InputContainer:
    if not size:
        raise InvalidInput("The recording is an empty file.")
    _limit_allocations(min(_LEAST_ALLOCATION + _ALLOCATION_PER_BYTE * size, _MOST_ALLOCATION))
    try:
        return av.open(file, "r", container_options=_CONFINED, metadata_errors="ignore")
    except av.FFmpegError:
        raise InvalidInput(
            "The input is not a recording in wav, mp3, m4a, ogg, flac or webm, or it is damaged."
        ) from None
    finally:
        _limit_allocations(_MOST_ALLOCATION)


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    stream = container.streams.best("audio")
    if not isinstance(stream, av.AudioStream):
        raise InvalidInput("The file has no audio track that can be decoded.")
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all

    end_s, is_mp3 = 0.0, container.format.name == "mp3"
    for packet in container.demux(stream):
        # Where mp3 files were joined, the tags between them come as a packet.
        if is_mp3 and bytes(packet).startswith((b"ID3", b"TAG")):
            continue
        for frame in stream.decode(packet):
            start_s = end_s if frame.time is None else frame.time
            # Some demuxers skip a damaged part without a word.
            if end_s and start_s > end_s + _MAX_MISSING_S:
                raise InvalidInput(f"The recording has a gap from {end_s:.1f} to {start_s:.1f} s.")
            end_s = max(end_s, start_s + frame.samples / frame.sample_rate)
            yield frame
    if end_s + _MAX_MISSING_S < (stated_s := _stated_duration_s(container, stream)):
        raise InvalidInput(f"The recording is cut off after {end_s:.0f} of its {stated_s:.0f} s.")


def _stated_duration_s(container: InputContainer, stream: av.AudioStream) -> float:
    """0 if it isn't known. For mp3 and raw AAC, FFmpeg may only have guessed it."""
    if container.format.name in ("mp3", "aac"):
        return 0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _within_limits(frames: Iterable[av.AudioFrame], size: int) -> Iterator[av.AudioFrame]:
    seconds, most_s = 0.0, _ALWAYS_ALLOWED_S + size / _LEAST_BYTES_PER_S
    for frame in frames:
        if frame.sample_rate not in _RATES or frame.layout.nb_channels > _MAX_CHANNELS:
            raise InvalidInput(
                f"The recording has {frame.layout.nb_channels} channels at {frame.sample_rate} Hz. "
                f"It may have up to {_MAX_CHANNELS}, at {_RATES[0]} to {_RATES[-1]} Hz."
            )
        seconds += frame.samples / frame.sample_rate
        if seconds > most_s:
            raise InvalidInput(
                f"The recording's {size} bytes expand to more than {most_s:.0f} s. Beyond "
                f"{_ALWAYS_ALLOWED_S} s, it needs {_LEAST_BYTES_PER_S} bytes for each second."
            )
        yield frame


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    # Files that were joined end to end may change their format on the way.
    for _, alike in groupby(frames, lambda it: (it.format.name, it.layout.name, it.sample_rate)):
        # Without the option, two equal channels come out 1.4 times as loud as one.
        resampler = av.AudioResampler(
            "flt", "mono", rate, frame_size=rate, options={"rematrix_maxval": "1"}, threads=1
        )
        for frame in chain(alike, [None]):
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray()[0].astype(np.float32, copy=False)
