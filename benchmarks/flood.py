"""A gateway's memory, and a small job's latency, under floods of large and of stalled requests.

The gateway runs with RLIMIT_DATA at the memory limit that its Kubernetes manifest ships.
"""

import asyncio
import gzip
import json
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
import uvloop
import yaml
from pydantic import ByteSize, TypeAdapter

from benchmarks import load
from benchmarks.processes import peak_rss_mib, rss_mib
from benchmarks.report import run_cases
from tests.harness import ROOT

MODEL = """
from celeriac import Model

class Length(Model):
    def predict(self, inputs, params):
        return [len(input) for input in inputs]
"""
BODY_BYTES = 15 * 2**20
MAX_MIB, MAX_P99_MS = 700, 250
SECONDS, SMALL_PER_S = 10, 50
STALL_TIMEOUT_S = 5
PREDICT = "/v1/models/large/predict"


def text():
    return json.dumps({"input": "a" * BODY_BYTES}).encode()


def numbers(member):
    return json.dumps({member: [[0.123456] * (BODY_BYTES // 10)]}).encode()


def request_of(kind):
    """Gives a path, headers and a body."""
    match kind:
        case "chunked":
            body = text()
            return (
                PREDICT,
                "transfer-encoding: chunked",
                b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body),
            )
        case "gzip":
            path, header, body = PREDICT, "content-encoding: gzip", gzip.compress(text())
        case "numbers":  # The key makes the gateway parse all of the input.
            path, header, body = PREDICT, "idempotency-key: {}", numbers("input")
        case "kserve":
            path, header, body = "/v1/models/large:predict", "accept: */*", numbers("instances")
        case _:
            path, header, body = PREDICT, "idempotency-key: {}", text()
    return path, f"{header}\r\ncontent-length: {len(body)}", body


def flood(port, kind, clients, seconds):
    """Each client sends all of its body before it reads, and obeys Retry-After. Counts statuses."""
    (path, headers, body), statuses = request_of(kind), Counter()
    body = memoryview(body)[: 2**20 if kind == "stalled" else None]

    async def send():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {path} HTTP/1.1\r\nhost: a\r\n{headers.format(time.time_ns())}\r\n\r\n"
        writer.write(head.encode())
        writer.write(body)
        try:
            await writer.drain()
            status = int((await reader.readline()).split()[1])
            if kind == "stalled":
                await reader.read()  # Until the gateway hangs up.
            return status
        finally:
            writer.close()

    async def client(until):
        while time.monotonic() < until:
            try:
                status = await asyncio.wait_for(send(), 90)
            except (OSError, IndexError):
                status = 0
            statuses[status] += 1
            await asyncio.sleep(0 if status == 200 else 1)

    async def run():
        await asyncio.gather(*(client(time.monotonic() + seconds) for _ in range(clients)))

    uvloop.run(run())
    return statuses


def shipped_limit():
    deployment = next(yaml.safe_load_all((ROOT / "k8s/base/gateway.yaml").read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    return TypeAdapter(ByteSize).validate_python(container["resources"]["limits"]["memory"] + "B")


def small_jobs(port, seconds):
    """Gives the median and the p99 in milliseconds, and whether all succeeded."""
    request = load.post("/v1/models/small/predict", {"input": "small"})
    replies = load.open_loop(port, lambda _: request, [(SMALL_PER_S, seconds)], timeout_s=60)
    times = [reply.latency_s * 1000 for reply in replies]
    all_succeeded = all(reply.status == 200 for reply in replies)
    return load.percentile(times, 0.5), load.percentile(times, 0.99), all_succeeded


def measure(kind, clients, report, stack, scale, has_files=True, is_timed=True):
    for name in ("small", "large"):
        folder = stack.add_model(name, runtime="python", source="length.py:Length")
        (folder / "length.py").write_text(MODEL)
    if has_files:
        stack.environment["CELERIAC_FILES_URL"] = str(stack.folder / "files")
    if kind == "stalled":
        stack.environment["CELERIAC_CLIENT_TIMEOUT_S"] = str(STALL_TIMEOUT_S)
    stack.start_redis()
    stack.worker()
    gateway, limit, seconds = stack.gateway(), shipped_limit(), SECONDS * scale
    psutil.Process(gateway.pid).rlimit(psutil.RLIMIT_DATA, (limit, limit))
    gateway.api.await_ready("small", "large")
    port, idle_mib = gateway.api.port, rss_mib(gateway.pid)
    _, idle_p99, _ = small_jobs(port, 2 * scale)
    with ProcessPoolExecutor(1) as flooder:
        flooding = flooder.submit(flood, port, kind, clients, seconds)
        p50, p99, all_succeeded = small_jobs(port, seconds)
        statuses = flooding.result()

    name = f"{clients} at once, {kind}{'' if has_files else ', no file store'}"
    expected = {408, 429} if kind == "stalled" else {200, 429}
    report.target(
        f"{name}: every answer is read, and is one of {sorted(expected)}",
        dict(sorted(statuses.items())),
        statuses.keys() <= expected and statuses[min(expected)] > 0 and all_succeeded,
    )
    peak_mib = peak_rss_mib(gateway.pid)
    report.target(
        f"{name}: under {MAX_MIB} MiB",
        f"{peak_mib:.0f} MiB, from {idle_mib:.0f}",
        peak_mib < MAX_MIB,
    )
    latency = f"{p99:.0f} ms, and {p50:.0f} at p50; {idle_p99:.0f} at p99 with no flood"
    if is_timed:
        report.target(
            f"{name}: a small job under {MAX_P99_MS} ms at p99", latency, p99 < MAX_P99_MS
        )
    else:
        report.figure(f"{name}: a small job at p99", latency)


CASES = {
    "200": partial(measure, "text", 200),
    "20": partial(measure, "text", 20),
    "stalled": partial(measure, "stalled", 200),
    "redis": partial(measure, "text", 200, has_files=False),
    "chunked": partial(measure, "chunked", 200),
    "gzip": partial(measure, "gzip", 200),
    # A small job may wait for one parse, and 1.5 million numbers are slow to parse.
    "numbers": partial(measure, "numbers", 200, is_timed=False),
    "kserve": partial(measure, "kserve", 200, is_timed=False),
}

if __name__ == "__main__":
    run_cases(__doc__, CASES)
