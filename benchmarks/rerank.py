"""Reranking over HTTP, against sentence-transformers in this process at its best batch size.

python -m benchmarks.rerank [--source MODEL] [--rounds 4]

The library gets all of a round's pairs in one call, so it can sort them by length.
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from sentence_transformers import CrossEncoder

from benchmarks import load
from benchmarks.report import Report, spread
from benchmarks.workloads import MARCO
from celeriac_workers.sources import fetch
from tests.harness import Stack

CLIENTS = 4
BATCH_SIZES = (4, 8, 16, 32, 64)
DTYPES = ("float32", "int16")
LARGEST_DIFFERENCE = 1e-3
"""In float32, of scores that are logits of up to about 10."""


def pairs_of(searches):
    return [(it["query"], document) for it in searches for document in it["documents"]]


def in_process(library, searches, batch_size):
    """Gives the pairs a second, and their scores."""
    pairs, started = pairs_of(searches), time.perf_counter()
    scores = library.predict(pairs, batch_size=batch_size, show_progress_bar=False)
    return len(pairs) / (time.perf_counter() - started), scores.tolist()


def over_http(port, model, searches):
    posts = [load.post("/v1/rerank", it | {"model": model}) for it in searches]
    replies = load.closed_loop(port, posts.__getitem__, CLIENTS, count=len(posts))
    scores = []
    for reply in sorted(replies, key=lambda it: it.number):
        results = sorted(reply.json()["results"], key=lambda it: it["index"])
        scores += [it["relevance_score"] for it in results]
    return len(scores) / max(reply.sent_s + reply.latency_s for reply in replies), scores


def compare(report, port, library, workload, rounds):
    def searches(seed):
        return [request["input"] for request in workload.draw(seed)]

    warm_up = searches("warm-up")
    in_process(library, warm_up[:2], BATCH_SIZES[-1])
    trials = {size: in_process(library, warm_up, size)[0] for size in BATCH_SIZES}
    best = max(trials, key=trials.get)
    by_size = ", ".join(f"{size}: {rate:.0f}" for size, rate in trials.items())
    report.figure("sentence-transformers by batch size, pairs/s", by_size)
    for dtype in DTYPES:
        over_http(port, dtype, warm_up[:2])

    rates = {side: [] for side in ("library", *DTYPES)}
    differences = dict.fromkeys(DTYPES, 0.0)
    for round in range(rounds):
        drawn, scores = searches(round), {}
        for side in random.Random(round).sample(list(rates), len(rates)):
            rate, scores[side] = (
                over_http(port, side, drawn) if side in DTYPES else in_process(library, drawn, best)
            )
            rates[side].append(rate)
        for dtype in DTYPES:
            both = zip(scores[dtype], scores["library"], strict=True)
            differences[dtype] = max(differences[dtype], *(abs(a - b) for a, b in both))

    report.figure(
        f"sentence-transformers in batches of {best}, pairs/s", spread(rates["library"], 0)
    )
    for dtype in DTYPES:
        report.figure(f"Celeriac in {dtype}, pairs/s", spread(rates[dtype], 0))
        ratios = [a / b for a, b in zip(rates[dtype], rates["library"], strict=True)]
        is_met = statistics.median(ratios) >= 1.5
        report.target(f"{dtype} over the library (1.5)", spread(ratios, 2), is_met)
    exact, rounded = (differences[dtype] for dtype in DTYPES)
    name = f"largest difference in scores, float32 ({LARGEST_DIFFERENCE})"
    report.target(name, f"{exact:.1e}", exact <= LARGEST_DIFFERENCE)
    report.figure("largest difference in scores, int16", f"{rounded:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=MARCO.source)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        source = str(fetch(arguments.source, Path.cwd(), "rerank").path)
        workloads = [replace(MARCO, name=dtype, source=source) for dtype in DTYPES]
        for workload in workloads:
            # One process holds both, so that each has every core in its turn.
            workload.add_to(stack, dtype=workload.name, group="rerank")
        api = stack.serve(flower=True).api
        library = CrossEncoder(source, device="cpu")
        for workload in workloads:
            workload.await_loaded(api)
        compare(report, api.port, library, workloads[0], arguments.rounds)


if __name__ == "__main__":
    main()
