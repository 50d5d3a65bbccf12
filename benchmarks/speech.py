"""Whisper against transformers and faster-whisper, and a replica's memory for a long recording.

python -m benchmarks.speech [clips] [memory]

Flite speaks the recordings (`apt install flite`).
"""

import json
import os
import random
import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import numpy as np
import transformers

from benchmarks.peers import environments
from benchmarks.processes import peak_rss_mib, reset_peak_rss
from benchmarks.report import run_cases, spread
from benchmarks.workloads import OUTPUT
from celeriac_workers.sources import fetch
from tests.harness import QUIET, ROOT, Stack
from tests.speech.recordings import RATE, decoded, write

SOURCE = "openai/whisper-tiny"
CLIPS = 16
ROUNDS = 2
# Told the language, the peers are spared a second pass of their encoders.
PARAMS = {"language": "en"}
SENTENCES = [
    "The morning train leaves from the old station.",
    "Please bring a warm coat, because the hall is cold.",
    "Our neighbor grows beans and potatoes behind her house.",
    "The meeting was moved to the end of next week.",
    "Nobody could remember where the keys had been left.",
    "Heavy rain is expected along the coast this evening.",
    "The library will stay open late during the summer.",
    "He painted the kitchen yellow and the garden door green.",
    "A small boat was waiting for them under the bridge.",
    "Thank you for calling, we will answer as soon as we can.",
    "The children walked home slowly through the park.",
    "She found the letter at the bottom of a wooden box.",
]


def spoken(folder, seed, sentences):
    chance, file = random.Random(seed), folder / "spoken.wav"
    text, voice = " ".join(chance.sample(SENTENCES, sentences)), chance.choice(["awb", "rms"])
    subprocess.run(["flite", "-voice", voice, "-t", text, "-o", file], check=True)
    return text, decoded(file)


def word_error_rate(references, texts):
    errors = total = 0
    for pair in zip(references, texts, strict=True):
        wanted, heard = (re.findall(r"[\w']+", text.lower()) for text in pair)
        distances = list(range(len(heard) + 1))
        for count, word in enumerate(wanted, 1):
            before, distances = distances, [count]
            for place, other in enumerate(heard):
                changed = before[place] + (word != other)
                distances.append(min(changed, before[place + 1] + 1, distances[-1] + 1))
        errors, total = errors + distances[-1], total + len(wanted)
    return f"{errors / total:.1%}"


def serve(stack, dtype):
    """One model at a time, so that its replica gets every core."""
    stack.add_model("whisper", runtime="speech-to-text", source=SOURCE, dtype=dtype, params=PARAMS)
    server = stack.serve(flower=True)
    server.api.await_ready("whisper")
    return server


def transcribed(api, file):
    with file.open("rb") as content:
        job = api.post("/v1/models/whisper/jobs", files={"input": content}).json()
    while not job["finished_at"]:
        job = api.job(job["id"], wait_s=60)
    assert job["status"] == "succeeded", job
    return job["output"]


def timed(call):
    started = time.perf_counter()
    texts = call()
    return time.perf_counter() - started, texts


def through_http(api, files):
    with ThreadPoolExecutor(len(files)) as pool:
        return timed(lambda: [it["text"] for it in pool.map(partial(transcribed, api), files)])


def stock_pipeline(checkpoint, files):
    """It is given samples, so its time leaves decoding out."""
    transformers.logging.set_verbosity_error()
    pipeline = transformers.pipeline("automatic-speech-recognition", checkpoint, dtype="float32")
    run = partial(
        pipeline,
        [decoded(file) for file in files],
        batch_size=len(files),
        return_timestamps=True,
        generate_kwargs=PARAMS | {"num_beams": 1},
    )
    return lambda: timed(lambda: [it["text"] for it in run()])


@contextmanager
def faster_whisper(checkpoint, files):
    python, version = environments.python("faster-whisper"), environments.version("ctranslate2")
    converted = OUTPUT / "converted" / f"whisper-tiny-ctranslate2-{version}"
    with subprocess.Popen(
        [python, "-m", "benchmarks.peers.on_faster_whisper", checkpoint, converted, *files],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=os.environ | QUIET | environments.VARIABLES,
        text=True,
    ) as peer:

        def run(precision, layout):
            print(precision, layout, file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield run


def clips(report, stack, _):
    scripts, files = [], [stack.folder / f"{number}.mp3" for number in range(CLIPS)]
    for number, file in enumerate(files):
        script, samples = spoken(stack.folder, number, 1 + number % 6)
        scripts.append(script)
        write(str(file), [samples], "mp3")
    report.figure("seconds of a clip", spread([len(decoded(file)) / RATE for file in files]))
    checkpoint = str(fetch(SOURCE, OUTPUT, "speech-to-text").path)

    with (
        Stack(stack.folder / "int16") as second,
        faster_whisper(checkpoint, files) as peer,
    ):
        sides = {
            "ours, float32": partial(through_http, serve(stack, "float32").api, files),
            "ours, int16": partial(through_http, serve(second, "int16").api, files),
            "transformers": stock_pipeline(checkpoint, files),
        }
        for run in sides.values():
            run()
        for precision in ("float32", "int8"):
            layout = min(("batch", "workers"), key=lambda it: peer(precision, it)[0])
            report.figure(f"faster-whisper's faster layout in {precision}", layout)
            sides[f"faster-whisper, {precision}"] = partial(peer, precision, layout)
        rounds = [{name: run() for name, run in sides.items()} for _ in range(ROUNDS)]

    seconds = {name: [each[name][0] for each in rounds] for name in sides}
    texts = {name: rounds[-1][name][1] for name in sides}
    for name in sides:
        report.figure(
            name,
            f"{spread([CLIPS / it for it in seconds[name]], 2)} clips/s; word error rate "
            f"{word_error_rate(texts['ours, float32'], texts[name])} against ours in float32, "
            f"{word_error_rate(scripts, texts[name])} against the script",
        )
    for ours, theirs, target in (
        ("ours, float32", "transformers", 1.5),
        ("ours, float32", "faster-whisper, float32", 1),
        ("ours, int16", "faster-whisper, int8", 1),
    ):
        ratios = [b / a for a, b in zip(seconds[ours], seconds[theirs], strict=True)]
        is_met = statistics.median(ratios) >= target
        report.target(f"{ours} over {theirs} ({target})", spread(ratios, 2), is_met)


def peak_mib(pid, work):
    reset_peak_rss(pid)
    work()
    return peak_rss_mib(pid)


def memory(report, stack, scale):
    """The hour is the same six minutes, ten times over."""
    api, speech = serve(stack, "int16").api, [spoken(stack.folder, n, 2)[1] for n in range(24)]
    parts = cycle(np.pad(it, (0, 15 * RATE - len(it))) for it in speech)
    (replica,), peaks = api.replicas("whisper"), []
    for minutes in (6, round(60 * scale)):
        file = stack.folder / f"{minutes}.flac"
        write(str(file), (next(parts) for _ in range(4 * minutes)), "flac")
        seconds, peak = timed(partial(peak_mib, replica["pid"], partial(transcribed, api, file)))
        report.figure(f"{minutes} minutes in int16", f"{seconds:.0f} s, at most {peak:.1f} MiB")
        peaks.append(peak)
    ratio = peaks[1] / peaks[0]
    report.target("the hour's peak over six minutes' (1.00)", f"{ratio:.3f}", round(ratio, 2) <= 1)


if __name__ == "__main__":
    run_cases(__doc__, {"clips": clips, "memory": memory})
