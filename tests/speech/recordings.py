"""Make recordings, and read them back whole."""

import io
from pathlib import Path

import av
import numpy as np

from celeriac_workers.runtimes import audio

RATE = 16_000
EXAMPLE = Path(audio.__file__).parent / "speech" / "example.ogg"
"""Flite's awb voice, saying EXAMPLE_TEXT."""
EXAMPLE_TEXT = "The morning train leaves from the old station. Please bring a warm coat."
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "flac": ("flac", "flac"),
    "webm": ("webm", "libopus"),
    "float wav": ("wav", "pcm_f32le"),
}


def write(file, parts, kind="wav", rate=RATE, layout="mono", **codec_options):
    """`parts` are arrays of samples at 16 kHz, and each channel gets the same."""
    container_format, codec = FORMATS[kind]
    channels = av.AudioLayout(layout).nb_channels
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout, options=codec_options)
        written = 0
        for part in parts:
            packed = np.repeat(part, channels)[None].astype(np.float32)
            frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
            frame.sample_rate, frame.pts = RATE, written
            written += len(part)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def encoded(samples, kind="float wav", **options):
    file = io.BytesIO()
    write(file, [samples], kind, **options)
    return file.getvalue()


def decoded(source):
    return np.concatenate(list(audio.samples(source, RATE)))


def tones(seconds, seed=0):
    """Each quarter of a second has its own pitch and loudness."""
    chance, count = np.random.default_rng(seed), round(seconds * RATE)
    notes = count // (RATE // 4) + 1
    pitch, loudness = (
        np.repeat(it, RATE // 4)[:count]
        for it in (chance.uniform(100, 3000, notes), chance.uniform(0, 0.9, notes) ** 3)
    )
    return (loudness * np.sin(np.cumsum(pitch) * 2 * np.pi / RATE)).astype(np.float32)
