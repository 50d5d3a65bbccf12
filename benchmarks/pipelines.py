"""The examples under load: a conditional chain, and a slow feature fetch.

`job_path` has their targets for speed, as ratios to the last release.
"""

import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import feature_store, load
from benchmarks.processes import pss_mib
from benchmarks.report import run_cases, spread
from tests.examples import add_example, start_feature_store

RATE = 500
_rng = random.Random(0)
FEATURES = [[round(_rng.gauss(), 3) for _ in range(16)] for _ in range(10_000)]


def requests_of(model, inputs, **params):
    path = f"/v1/models/{model}/predict"
    requests = [load.post(path, {"input": each, "params": params}) for each in inputs]
    return lambda number: requests[number % len(requests)]


def p99_ms(replies):
    return 1000 * load.percentile([reply.latency_s for reply in replies], 0.99)


def report_failures(report, replies):
    failures = sum(reply.status != 200 for reply in replies)
    report.target(f"failures in {len(replies):,} requests", failures, not failures)


def serve_triage(stack, **variables):
    add_example(stack, "triage")
    serve = stack.serve(flower=True, **variables)
    serve.api.await_ready("screen", "detail", "triage")
    load.open_loop(serve.api.port, requests_of("triage", FEATURES), [(RATE, 3)])
    return serve


def conditional(report, stack, scale):
    seconds = 600 * scale
    # Results must start to expire well within the run, so their time is a tenth of the default.
    serve = serve_triage(stack, CELERIAC_RESULT_TTL_S=str(seconds / 10))
    requests, samples = requests_of("triage", FEATURES), []

    def sample_memory():
        for _ in range(20):
            time.sleep(seconds / 20.5)
            samples.append((pss_mib(serve), stack.redis.info("memory")["used_memory"] / 2**20))

    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sample_memory)
        replies = load.open_loop(serve.api.port, requests, [(RATE, seconds)])
    sampling.result()

    report_failures(report, replies)
    second = sum(b'"detail"' in reply.body for reply in replies) / len(replies)
    report.figure("runs that called the second model", f"{second:.2%}")
    report.figure("p50 in ms", f"{1000 * statistics.median(r.latency_s for r in replies):.1f}")
    report.figure("p99 in ms", f"{p99_ms(replies):.1f}")
    for index, name in enumerate(["PSS of all processes", "Redis's memory"]):
        early, late = (
            statistics.mean(s[index] for s in part) for part in (samples[8:12], samples[-4:])
        )
        figure = f"{early:.0f} MiB halfway, {late:.0f} MiB at the end"
        report.target(name, figure, late < 1.05 * early)


def stopped(report, stack, scale):
    api = serve_triage(stack).api
    requests, phases = requests_of("triage", FEATURES), [(RATE, 20 * scale)]
    second, running, halted = api.replicas("detail")[0]["pid"], [], []
    for seed in range(3):
        before = load.open_loop(api.port, requests, phases, seed)
        os.kill(second, signal.SIGSTOP)
        after = load.open_loop(api.port, requests, phases, seed, timeout_s=5)
        os.kill(second, signal.SIGCONT)
        needs_second = {reply.number for reply in before if b'"detail"' in reply.body}
        running.append([reply for reply in before if reply.number not in needs_second])
        halted.append([reply for reply in after if reply.number not in needs_second])

    report_failures(report, [reply for run in halted for reply in run])
    running, halted = ([p99_ms(run) for run in runs] for runs in (running, halted))
    figure = f"{spread(halted)} ms, against {spread(running)} with it running"
    report.figure("p99 of the others with the second model stopped", figure)


def fetch(report, stack, scale):
    add_example(stack, "features")
    start_feature_store(stack, feature_store.__file__)
    api = stack.serve(flower=True).api
    api.await_ready("score", "churn", "fraud", "upsell")
    # Long, because all 200 clients start in the same instant and take a second or two to spread.
    customers, seconds = [{"customer": n} for n in range(1, 1000)], 30 * scale
    one, three = requests_of("score", customers, models=["churn"]), requests_of("score", customers)
    load.closed_loop(api.port, three, clients=200, seconds=3)

    def rates(requests):
        runs = [load.closed_loop(api.port, requests, 200, seconds) for _ in range(3)]
        report_failures(report, [reply for run in runs for reply in run])
        return [load.throughput(run) for run in runs]

    measured = rates(one)
    report.figure("req/s at 200 clients, a fetch and one model", spread(measured, 0))
    report.figure("req/s at 200 clients, a fetch and three models", spread(rates(three), 0))

    # Well under capacity, or the queue's own wait would hide what the stall adds.
    rate = round(statistics.median(measured) / 2)
    calm, beside = [], []
    for seed in range(3):
        calm.append(load.open_loop(api.port, one, [(rate, 8)], seed))
        stalled = api.queue("score", {"customer": 0})
        beside.append(load.open_loop(api.port, one, [(rate, 8)], seed))
        assert api.job(stalled)["status"] == "running"
        api.post(f"/v1/jobs/{stalled}/cancel").raise_for_status()
    report_failures(report, [reply for run in calm + beside for reply in run])
    calm, beside = ([p99_ms(run) for run in runs] for runs in (calm, beside))
    figure = f"{spread(beside, 0)} ms, against {spread(calm, 0)} without"
    is_level = statistics.median(beside) < 1.1 * statistics.median(calm)
    report.target(f"p99 at {rate} req/s, open loop, beside a stalled fetch", figure, is_level)


if __name__ == "__main__":
    cases = (conditional, stopped, fetch)
    run_cases(__doc__, {case.__name__: case for case in cases})
