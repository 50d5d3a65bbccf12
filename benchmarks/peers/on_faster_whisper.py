"""faster-whisper, for `benchmarks.speech`: `on_faster_whisper CHECKPOINT FOLDER CLIP...`.

It runs in its own environment, and converts the checkpoint into FOLDER. Each line that it reads
names a precision and a layout, and it answers with the clips' time and their texts.
"""

import json
import os
import sys
import time
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

RATE = 16_000
CORES = len(os.sched_getaffinity(0))
# The same work as ours: greedy, with timestamps, and with no second try.
SETTINGS = {
    "language": "en",
    "beam_size": 1,
    "temperature": 0,
    "without_timestamps": False,
    "condition_on_previous_text": False,
    "vad_filter": False,
}
checkpoint, folder, *clips = sys.argv[1:]


@cache
def load(precision, workers):
    threads = CORES // workers
    return WhisperModel(folder, "cpu", 0, precision, cpu_threads=threads, num_workers=workers)


def a_worker_for_each_core(model, recordings):
    def transcribe(samples):
        return "".join(segment.text for segment in model.transcribe(samples, **SETTINGS)[0])

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(transcribe, recordings))


def one_batch(model, recordings):
    """It batches only the parts of one recording, so each clip gets 30 s of one."""
    joined = np.concatenate([np.pad(it, (0, 30 * RATE - len(it))) for it in recordings])
    starts = [30 * place for place in range(len(recordings))]
    parts = [
        {"start": start, "end": start + len(it) / RATE}
        for start, it in zip(starts, recordings, strict=True)
    ]
    segments, _ = BatchedInferencePipeline(model).transcribe(
        joined, clip_timestamps=parts, batch_size=len(parts), **SETTINGS
    )
    texts = [""] * len(parts)
    for segment in segments:
        texts[bisect_right(starts, segment.start) - 1] += segment.text
    return texts


def main():
    if not (Path(folder) / "tokenizer.json").exists():
        from ctranslate2.converters import TransformersConverter

        files = ["preprocessor_config.json", "tokenizer.json"]
        TransformersConverter(checkpoint, copy_files=files).convert(folder, force=True)
    # Its decoding runs a full garbage collection for each file, so it is left out of its time.
    recordings = [decode_audio(clip) for clip in clips]
    for line in sys.stdin:
        precision, layout = line.split()
        transcribe, workers = (
            (one_batch, 1) if layout == "batch" else (a_worker_for_each_core, CORES)
        )
        model, started = load(precision, workers), time.perf_counter()
        texts = transcribe(model, recordings)
        print(json.dumps([time.perf_counter() - started, texts]), flush=True)


if __name__ == "__main__":
    main()
