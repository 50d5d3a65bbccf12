"""Celeriac through HTTP against stock transformers in process, with no server in its way."""

import argparse
import statistics
import tempfile
import time
from dataclasses import dataclass

from benchmarks import load, stock
from benchmarks.report import Report, spread
from benchmarks.workloads import FLAN, SST2, Workload
from tests.harness import Stack


@dataclass(frozen=True)
class Case:
    workload: Workload
    clients: int
    batch_sizes: tuple[int, ...]
    """The stock model runs at the fastest of these."""
    target: float


CASES = {
    "flan": Case(FLAN, clients=30, batch_sizes=(32,), target=2),
    "sst2": Case(SST2, clients=32, batch_sizes=(1, 2, 4, 8, 16, 32), target=1.7),
}
WARM_UP = 32


def in_process(predict, requests, batch_size):
    """Gives the rate and the outputs."""
    started, outputs = time.perf_counter(), []
    for start in range(0, len(requests), batch_size):
        outputs += predict(requests[start : start + batch_size])
    return len(requests) / (time.perf_counter() - started), outputs


def through_http(port, case, requests):
    """Gives the rate and the outputs."""
    posts = [load.post(case.workload.predict_path, request) for request in requests]
    replies = load.closed_loop(port, posts.__getitem__, case.clients, count=len(posts))
    for reply in replies:
        assert reply.status == 200, reply
    replies.sort(key=lambda reply: reply.number)
    return load.throughput(replies), [reply.json()["output"] for reply in replies]


def run(report, case, count, rounds):
    workload = case.workload
    requests = [workload.request(number) for number in range(count)]
    with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        workload.add_to(stack)
        api = stack.serve(flower=True).api
        workload.await_loaded(api)
        through_http(api.port, case, requests[:WARM_UP])
        predict = stock.load(workload)
        predict(requests[:1])
        probed = {it: in_process(predict, requests[:WARM_UP], it)[0] for it in case.batch_sizes}
        batch_size = max(probed, key=probed.get)

        ours, theirs, equal = [], [], 0
        for _ in range(rounds):
            our_rate, outputs = through_http(api.port, case, requests)
            their_rate, expected = in_process(predict, requests, batch_size)
            ours.append(our_rate)
            theirs.append(their_rate)
            pairs = zip(outputs, expected, strict=True)
            equal += sum(workload.essence(a) == workload.essence(b) for a, b in pairs)

    name, ratio = workload.source, statistics.median(ours) / statistics.median(theirs)
    if len(probed) > 1:
        rates = ", ".join(f"{size}: {rate:.1f}" for size, rate in probed.items())
        report.figure("stock req/s by batch size", rates)
    report.figure(f"in process, batches of {batch_size}, req/s", spread(theirs))
    report.figure(f"through HTTP, {case.clients} clients, req/s", spread(ours))
    report.target(f"{name}, at least {case.target:g}x", f"{ratio:.2f}x", ratio >= case.target)
    total = rounds * count
    report.target(
        f"the same {' and '.join(workload.compared)}", f"{equal} of {total}", equal == total
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=CASES, default=CASES, help="default: all")
    parser.add_argument("--requests", type=int, default=128, help="in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.rounds) < 1:
        parser.error("--requests and --rounds must be at least 1")
    with Report() as report:
        for name in arguments.workload:
            run(report, CASES[name], arguments.requests, arguments.rounds)


if __name__ == "__main__":
    main()
