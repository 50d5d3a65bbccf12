"""Run one contest: start every contender once, and give them turns."""

import itertools
import json
import math
import shutil
import statistics
from contextlib import ExitStack

from benchmarks import report, stock
from benchmarks.peers.starting import started, version
from benchmarks.peers.trials import warm_up
from benchmarks.workloads import LEAST_COSINE


def run(contest, rounds, scale, folder):
    """Gives the results as JSON values. `folder` keeps the servers' logs."""
    shutil.rmtree(folder, ignore_errors=True)
    workload = contest.workload
    runs = {trial: {it.label: [] for it in contest.contenders} for trial in contest.trials}
    with ExitStack() as running:
        servers = []
        # One at a time, so that each is warmed up on idle cores.
        for number, contender in enumerate(contest.contenders):
            print(f"Starting {contender.label}", flush=True)
            home = folder / f"{number}-{contender.server}"
            servers.append(running.enter_context(started(contender, workload, home)))
            with servers[-1].turn():
                warm_up(servers[-1], workload, math.ceil(contest.warm_up_clients * min(1, scale)))

        for seed, (lap, trial) in enumerate(itertools.product(range(rounds), contest.trials)):
            for server in reversed(servers) if lap % 2 else servers:
                with server.turn():
                    figures = trial.run(server, workload, scale, seed)
                runs[trial][server.contender.label].append(figures)
                rate = f"{figures['rate']:,.2f} {trial.unit}, {figures['failed']} failed"
                print(f"{lap + 1}. {trial.name}: {server.contender.label}: {rate}", flush=True)

    expected = stock.expected(workload, {request for it in servers for request in it.outputs})
    return {
        "title": contest.title,
        "note": contest.note,
        "machine": report.machine(),
        "contenders": {it.contender.label: _describe(it, expected) for it in servers},
        "trials": [{"name": it.name, "unit": it.unit, "runs": runs[it]} for it in contest.trials],
    }


def _describe(server, expected):
    contender, workload = server.contender, server.workload
    likenesses = [
        min(workload.likeness(json.loads(output), expected[request]) for output in outputs)
        for request, outputs in server.outputs.items()
    ]
    description = {
        "server": contender.server,
        "version": version(contender.server),
        "settings": contender.settings,
        "is_unranked": contender.is_unranked,
        "answered": len(likenesses),
        "equal": sum(likeness >= LEAST_COSINE for likeness in likenesses),
    }
    if workload.runtime == "embedding" and likenesses:
        description["cosine"] = {"mean": statistics.fmean(likenesses), "least": min(likenesses)}
    return description
