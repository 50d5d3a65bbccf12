"""Whether `celeriac bulk` keeps its memory flat as the file grows, and how fast it goes.

The model returns its inputs, so the rate is that of the command and the queue alone.
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress

import psutil

from benchmarks.report import Report
from tests.harness import ROOT, Stack

ECHO = ROOT / "tests/models/echo.py"
MAX_GROWTH = 1.1
SLOWEST_ROWS_PER_S = 100


def text_of(row):
    return f"Review {row}, which says that the product was much as it was described."


def run_bulk(stack, url, rows, concurrency):
    """Gives the seconds, the command's CPU seconds, its peak RSS in MiB, and the right lines."""
    source, output = stack.folder / f"{rows}.csv", stack.folder / f"{rows}.jsonl"
    with source.open("w") as file:
        file.write("id,text\n")
        file.writelines(f'{row},"{text_of(row)}"\n' for row in range(1, rows + 1))
    flags = ["--column", "text", "--output", output, "--url", url, "--concurrency", concurrency]

    started_at, peak, cpu_s = time.monotonic(), 0, 0
    command = stack.role("bulk", "echo", source, *flags)
    process = psutil.Process(command.pid)
    # Sampled, because the kernel's own peak for a child starts from its parent's.
    while command.popen.poll() is None:
        assert time.monotonic() - started_at < 60 + rows / SLOWEST_ROWS_PER_S, command.log()
        with suppress(psutil.NoSuchProcess):
            peak, cpu_s = max(peak, process.memory_info().rss), sum(process.cpu_times()[:2])
        time.sleep(0.05)
    seconds = time.monotonic() - started_at
    assert command.popen.returncode == 0, command.log()

    with output.open() as file:
        lines = enumerate(map(json.loads, file), 1)
        right = sum((line["row"], line["output"]) == (row, text_of(row)) for row, line in lines)
    return seconds, cpu_s, peak / 2**20, right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the small file has a 20th")
    parser.add_argument("--concurrency", type=int, default=128)
    arguments = parser.parse_args()

    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        stack.add_model(
            "echo", [ECHO], runtime="python", source="echo.py:Echo", batch={"max_size": 256}
        )
        api = stack.serve(flower=True).api
        api.await_ready("echo")

        peaks = []
        for rows in (arguments.rows // 20, arguments.rows):
            seconds, cpu_s, peak, right = run_bulk(stack, api.url, rows, arguments.concurrency)
            peaks.append(peak)
            report.figure(
                f"{rows:,} rows",
                f"{rows / seconds:,.0f} rows/s, {cpu_s / rows * 1e6:.0f} µs of the command's CPU "
                f"a row, peak RSS {peak:.1f} MiB",
            )
            report.target("lines right and in order", f"{right:,} of {rows:,}", right == rows)
        growth = peaks[1] / peaks[0]
        report.target(
            f"peak RSS grows at most {MAX_GROWTH} times", f"{growth:.3f}", growth <= MAX_GROWTH
        )
        report.figure("Redis afterwards", f"{stack.redis.info()['used_memory'] / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
