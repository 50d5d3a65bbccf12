"""Decodes the images and recordings of one job, within its limits."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image, UnidentifiedImageError

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes import audio

# Some of Pillow's other readers start programs, as that of EPS does.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Other demuxers, such as those of playlists, open the files and URLs that they name.
VIDEO_FORMATS = "mov,matroska,avi"
# Pillow reads some formats into memory whole.
MAX_IMAGE_BYTES = 200 * 2**20
# Processors scale the shorter side up, which makes a thin strip enormous.
MAX_ASPECT_RATIO = 100
MIN_AUDIO_S = 0.1


@dataclass(frozen=True)
class Limits:
    max_pixels: int
    """Of all the images of a job, or of one frame of a video."""
    max_duration_s: float
    """Of all the recordings of a job."""
    sampling_rate: int | None = None
    window_samples: int | None = None
    """The model hears no more of a recording than this."""
    window_frames: int | None = None
    """The model sees no more of a video than this."""


class Media(ExitStack):
    """What it gives is valid until it is closed."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.is_truncated = False
        self._limits = limits
        self._pixels = 0
        self._duration_s = 0.0

    def image(self, source: Path | bytes) -> Image.Image:
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        if size > MAX_IMAGE_BYTES:
            raise InvalidInput(f"The image is over the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with file, _reading_image():
            image = Image.open(file, formats=IMAGE_FORMATS)
            self._add_pixels(*image.size)
            # A camera's second picture (MPO) is a preview or a depth map, and not a page.
            self.is_truncated |= image.format != "MPO" and getattr(image, "is_animated", False)
            image.load()
            image.getexif()  # For a TIFF, this reads from the file.
        return image

    def audio(self, source: Path | bytes) -> audio.Samples:
        rate, window = self._limits.sampling_rate, self._limits.window_samples
        if rate is None:
            raise InvalidInput("This model takes no audio.")
        chunks = []
        with closing(audio.samples(source, rate)) as decoded:
            for chunk in decoded:
                self._add_duration(len(chunk) / rate)
                chunks.append(chunk)
        samples = np.concatenate(chunks)
        if len(samples) < MIN_AUDIO_S * rate:
            raise InvalidInput(f"The recording is shorter than {MIN_AUDIO_S} s.")
        self.is_truncated |= window is not None and len(samples) > window
        return samples

    def video(self, source: Path | bytes) -> str:
        """The pipeline takes only a path. FFmpeg goes by a name's ending, so the name is ours."""
        path = Path(self.enter_context(TemporaryDirectory())) / "video"
        if isinstance(source, bytes):
            path.write_bytes(source)
        else:
            path.symlink_to(source.absolute())
        confined = {"format_whitelist": VIDEO_FORMATS, "max_pixels": str(self._limits.max_pixels)}
        try:
            with av.open(str(path), options=confined, metadata_errors="ignore") as container:
                stream = container.streams.video[0]
                self._check_size(stream.width, stream.height, stream.width * stream.height)
                self._add_duration((container.duration or 0) / av.time_base)
                frames = sum(1 for packet in container.demux(stream) if packet.size)
        except (av.FFmpegError, IndexError):
            raise InvalidInput(
                "The input is not a video in mp4, mov, webm, mkv or avi, or it is damaged."
            ) from None
        self.is_truncated |= frames > (self._limits.window_frames or frames)
        return str(path)

    def _add_pixels(self, width: int, height: int) -> None:
        self._pixels += width * height
        self._check_size(width, height, self._pixels)

    def _check_size(self, width: int, height: int, pixels: int) -> None:
        if pixels > self._limits.max_pixels:
            raise InvalidInput(
                f"An image of {width} x {height} takes the job over its limit of "
                f"{self._limits.max_pixels:,} pixels (options.max_pixels)."
            )
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise InvalidInput(
                f"The image is {width} x {height}. One side may be at most {MAX_ASPECT_RATIO} "
                "times the other."
            )

    def _add_duration(self, duration_s: float) -> None:
        self._duration_s += duration_s
        # Sums of chunks are rounded.
        if self._duration_s > self._limits.max_duration_s + 0.001:
            raise InvalidInput(
                f"The job's recordings are over its limit of {self._limits.max_duration_s:g} s "
                "(options.max_duration_s)."
            )


@contextmanager
def _reading_image() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, MemoryError):
        raise
    except UnidentifiedImageError:
        formats = ", ".join(IMAGE_FORMATS)
        raise InvalidInput(f"The input is not an image in one of {formats}.") from None
    except Image.DecompressionBombError as error:
        raise InvalidInput(f"The image has too many pixels. {error}") from None
    except Exception as error:  # Each of Pillow's readers has errors of its own.
        raise InvalidInput(f"The image is damaged: {error}") from None
