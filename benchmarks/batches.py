"""Whether a batch takes more memory as its file grows, and a file more as it is passed through.

Each size gets a new Redis, gateway, keeper and worker. The model does next to nothing, so the rate
is that of the keeper and the queue alone.
"""

import argparse
import json
import tempfile
import threading
import time
from contextlib import contextmanager

import psutil

from benchmarks.report import Report
from tests.batches.helpers import CHAT, ENDINGS, chats
from tests.harness import Stack
from tests.openai_api.clients import connect

MODEL = """
from celeriac import Model

class Echo(Model):
    def predict(self, inputs, params):
        return [{"text": input["messages"][0]["content"]} for input in inputs]
"""
MAX_GROWTH = 1.1
SLOWEST_LINES_PER_S = 200
MIB = 2**20


def text_of(line):
    return f"Review {line} says that the product was much as it was described. " * 8


@contextmanager
def running():
    """Gives a client, and a function for each part that reads its memory in bytes."""
    with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        model = stack.add_model("echo", runtime="python", source="echo.py:Echo")
        (model / "echo.py").write_text(MODEL)
        stack.environment["CELERIAC_FILES_URL"] = str(stack.folder / "files")
        stack.start_redis()
        gateway, keeper, _ = stack.gateway(), stack.keeper(), stack.worker()
        gateway.api.await_ready("echo")
        gauges = {
            "gateway": lambda: psutil.Process(gateway.pid).memory_info().rss,
            "Redis": lambda: stack.redis.info("memory")["used_memory"],
            "keeper": lambda: psutil.Process(keeper.pid).memory_info().rss,
        }
        with connect("sync", gateway.api) as client:
            yield stack, client, gauges


@contextmanager
def peaks_of(gauges):
    peaks, is_over = dict.fromkeys(gauges, 0), threading.Event()

    def sample():
        while not is_over.wait(0.02):
            peaks.update({name: max(peaks[name], read()) for name, read in gauges.items()})

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        is_over.set()
        sampler.join()


def run_batch(report, lines):
    with running() as (stack, client, gauges), peaks_of(gauges) as peaks:
        source = stack.folder / "lines.jsonl"
        source.write_text("\n".join(chats("echo", map(text_of, range(lines)))))
        with source.open("rb") as file:
            uploaded = client.files.create(file=file, purpose="batch")
        started_at = time.monotonic()
        batch = client.batches.create(
            input_file_id=uploaded.id, endpoint=CHAT, completion_window="24h"
        )
        while (batch := client.batches.retrieve(batch.id)).status not in ENDINGS:
            assert time.monotonic() - started_at < 60 + lines / SLOWEST_LINES_PER_S, batch
            time.sleep(0.1)
        seconds = time.monotonic() - started_at
        with client.files.with_streaming_response.content(batch.output_file_id) as response:
            right = sum(
                (it["custom_id"], it["response"]["body"]["choices"][0]["message"]["content"])
                == (str(n), text_of(n))
                for n, it in enumerate(map(json.loads, response.iter_lines()))
            )
    memory = ", ".join(f"{name} {peak / MIB:.1f}" for name, peak in peaks.items())
    report.figure(f"{lines:,} lines", f"{lines / seconds:,.0f} lines/s; peak MiB: {memory}")
    report.target("lines right and in order", f"{right:,} of {lines:,}", right == lines)
    return peaks


def pass_file_through(report, mebibytes):
    with running() as (stack, client, gauges), (stack.folder / "large").open("w+b") as file:
        file.truncate(mebibytes * MIB)
        before = gauges["gateway"]()
        with peaks_of(gauges) as peaks:
            file_id = client.files.create(file=file, purpose="batch").id
            with client.files.with_streaming_response.content(file_id) as response:
                size = sum(map(len, response.iter_bytes()))
    assert size == mebibytes * MIB
    growth = (peaks["gateway"] - before) / MIB
    report.figure(f"{mebibytes} MiB up and down", f"the gateway grows by {growth:.1f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=50_000, help="the small file has a tenth")
    lines = parser.parse_args().lines

    with Report() as report:
        small, large = run_batch(report, lines // 10), run_batch(report, lines)
        for part in ("gateway", "Redis"):
            growth = large[part] / small[part]
            name = f"the peak of {part} grows at most {MAX_GROWTH} times"
            report.target(name, f"{growth:.2f}", growth <= MAX_GROWTH)
        pass_file_through(report, 200)


if __name__ == "__main__":
    main()
