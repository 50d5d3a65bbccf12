import io
import socket
import struct
import wave

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.audio import samples
from tests.speech.recordings import RATE, decoded, encoded

SINE = (0.5 * np.sin(np.arange(5 * RATE) * 0.1)).astype(np.float32)
KINDS = ["wav", "mp3", "m4a", "ogg", "flac", "webm"]


def wav(frames, rate=RATE, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(2 * channels * frames))
    return file.getvalue()


def video_without_sound():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    return file.getvalue()


def with_hole(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_in_stereo_at_48_khz_gives_the_mono_samples(kind, tmp_path):
    content = encoded(SINE, kind, rate=48_000, layout="stereo")
    (tmp_path / "misnamed.txt").write_bytes(content)

    found = decoded(tmp_path / "misnamed.txt")

    assert abs(len(found) - len(SINE)) < 0.03 * RATE
    assert np.abs(found[: len(SINE)] - SINE)[RATE:-RATE].max() < 0.05
    assert np.array_equal(found, decoded(content))


def test_samples_come_a_second_at_a_time_and_none_is_added():
    chunks = list(samples(encoded(SINE[:40_123]), RATE))

    assert [len(chunk) for chunk in chunks] == [RATE, RATE, 8_123]
    assert np.array_equal(np.concatenate(chunks), SINE[:40_123])


def test_mp3_files_of_two_formats_may_be_joined():
    joined = encoded(SINE, "mp3") + encoded(SINE, "mp3", rate=44_100, layout="stereo")

    assert len(decoded(joined)) / RATE == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "empty file"),
        (lambda: b"Dear all,\n" * 50, "not a recording"),
        (lambda: wav(0), "no samples"),
        (video_without_sound, "no audio track"),
        (lambda: wav(100_000, rate=1), "at 1 Hz"),
        (lambda: wav(10, channels=200), "200 channels"),
        (lambda: encoded(np.append(SINE, np.nan)), "NaN"),
        (lambda: encoded(SINE, "webm")[:20_000], r"cut off after \d of its 5 s"),
        (lambda: with_hole(encoded(SINE, "flac")), "gap|damaged"),
        (lambda: with_hole(encoded(SINE, "ogg")), "gap"),
        (lambda: with_hole(encoded(SINE, "mp3")), "damaged after 1 s|damaged after 2 s"),
        (lambda: encoded(np.zeros(700 * RATE), "flac", frame_size="65535"), "expand to more than"),
    ],
)
def test_a_recording_that_cannot_be_used_is_refused_with_the_cause(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        decoded(make())


def test_an_index_far_larger_than_its_file_is_never_built(monkeypatch):
    content, packets = bytearray(encoded(SINE[:RATE], "m4a")), 20_000_000
    for box, offset, values in (
        (b"stsz", 8, (10, packets)),
        (b"stsc", 16, (packets, 1)),
        (b"stts", 12, (packets - 1, 1024)),
    ):
        struct.pack_into(">II", content, content.rindex(box) + offset, *values)
    resident, stock_open = [psutil.Process().memory_info().rss], av.open

    def measured_open(*arguments, **options):
        container = stock_open(*arguments, **options)
        resident.append(psutil.Process().memory_info().rss)
        return container

    monkeypatch.setattr(av, "open", measured_open)
    with pytest.raises(InvalidInput):
        decoded(bytes(content))

    assert resident[-1] - resident[0] < 50 << 20


def test_a_playlist_is_refused_and_what_it_names_is_not_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded(SINE, "mp3"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.mp3"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{}\n#EXT-X-ENDLIST\n"
        lists = {
            "local.ffconcat": "ffconcat version 1.0\nfile other.mp3\n",
            "local.m3u8": hls.format("other.mp3"),
            "remote.m3u8": hls.format(url),
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(InvalidInput, match="not a recording"):
                decoded(tmp_path / name)

        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    # Left to itself, FFmpeg would have followed them.
    with (tmp_path / "local.ffconcat").open("rb") as file, av.open(file) as container:
        assert next(container.decode(audio=0)).samples


SHORT = {kind: encoded(SINE[: RATE // 4], kind) for kind in KINDS}


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS), st.dictionaries(st.integers(0, 700), st.integers(0, 255), max_size=6)
)
def test_a_damaged_header_gives_samples_or_invalid_input(kind, changes):
    content = bytearray(SHORT[kind])
    for place, byte in changes.items():
        content[place if kind != "m4a" else -1 - place] = byte

    try:
        assert np.isfinite(decoded(bytes(content))).all()
    except InvalidInput as error:
        assert changes, error
