"""What a job costs Redis in CPU time, log and memory, and so where one Redis tops out.

CPU time is Redis's own count for its main thread, so time spent waiting for a core is left out.
"""

import itertools
import statistics
import tempfile
import time

from benchmarks.load import closed_loop, post
from benchmarks.report import Report, spread
from tests.harness import Stack, eventually

_INPUT = "x" * 200
_ROUNDS = 3
_IDLE_S = 3
_PARKED_JOBS = 10_000
_CLIENTS = 128
JOBS_BY_BATCH_SIZE = {1: 1280, 32: 6400}
_MODELS = {size: f"batch-{size}" for size in JOBS_BY_BATCH_SIZE}


def cpu_s(stack):
    info = stack.redis.info("cpu")
    return info["used_cpu_user_main_thread"] + info["used_cpu_sys_main_thread"]


def memory_bytes(stack):
    return stack.redis.info("memory")["used_memory"]


def log_bytes(stack):
    return stack.redis.info("persistence")["aof_current_size"]


def idle_share(stack):
    """Of a core, for leases and upkeep. It doesn't grow with the jobs."""
    start_cpu_s, started = cpu_s(stack), time.monotonic()
    time.sleep(_IDLE_S)
    return (cpu_s(stack) - start_cpu_s) / (time.monotonic() - started)


def send(port, path, count, status):
    request = post(path, {"input": _INPUT})
    replies = closed_loop(port, lambda _: request, _CLIENTS, seconds=60, count=count)
    assert {reply.status for reply in replies} == {status}
    return replies


def one_round(stack, port, model, count, idle):
    """Gives the mean batch size, then per job: CPU seconds, bytes of log, and bytes left."""
    before = cpu_s(stack), log_bytes(stack), memory_bytes(stack)
    started = time.monotonic()
    replies = send(port, f"/v1/models/{model}/predict", count, 200)
    eventually(lambda: not stack.redis.exists("celeriac:outcomes"))
    busy_s = cpu_s(stack) - before[0] - idle * (time.monotonic() - started)
    costs = busy_s, log_bytes(stack) - before[1], memory_bytes(stack) - before[2]
    batch = statistics.harmonic_mean(reply.json()["batch_size"] for reply in replies)
    return batch, *(cost / len(replies) for cost in costs)


def start(stack):
    """Starts the roles, with a model for each batch size. Gives the gateway's port."""
    for size, model in _MODELS.items():
        stack.add_puppet(model, batch={"max_size": size, "max_wait_s": 0.05 * (size > 1)})
    stack.add_puppet("parked", queue={"max_jobs": _PARKED_JOBS})
    stack.start_redis("--auto-aof-rewrite-percentage", 0)
    api = stack.gateway().api
    stack.keeper()
    stack.worker("--models", ",".join(_MODELS.values()))
    api.await_ready(*_MODELS.values())
    return api.port


def main():
    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        port = start(stack)
        version = stack.redis.info("server")["redis_version"]
        report.figure("Redis", f"{version}, {_CLIENTS} clients, inputs of {len(_INPUT)} bytes")
        idle = idle_share(stack)
        report.figure("idle, with one gateway, worker and keeper", f"{idle:.1%} of a core")
        for fsync, (size, count) in itertools.product(("always", "no"), JOBS_BY_BATCH_SIZE.items()):
            stack.redis.config_set("appendfsync", fsync)
            # Lets the connections' buffers grow.
            one_round(stack, port, _MODELS[size], count // 10, idle)
            rounds = [one_round(stack, port, _MODELS[size], count, idle) for _ in range(_ROUNDS)]
            batches, cpus_s, logs, results = zip(*rounds, strict=True)
            name = f"appendfsync {fsync}, batches of {statistics.mean(batches):.1f}"
            report.figure(f"{name}: CPU per job, µs", spread([s * 1e6 for s in cpus_s], 0))
            report.figure(f"{name}: ceiling, jobs/s", spread([(1 - idle) / s for s in cpus_s], 0))
            report.figure(f"{name}: log per job, bytes", spread(logs, 0))
        report.figure("memory per result that echoes its input, bytes", spread(results, 0))

        before = memory_bytes(stack)
        parked = len(send(port, "/v1/models/parked/jobs", _PARKED_JOBS, 202))
        queued_bytes = (memory_bytes(stack) - before) / parked
        report.figure("memory per queued job, bytes", f"{queued_bytes:,.0f}")


if __name__ == "__main__":
    main()
