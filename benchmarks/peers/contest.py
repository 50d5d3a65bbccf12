"""Run one contest: start every contender once, and give them turns."""

import json
import math
import shutil
from contextlib import ExitStack
from importlib.metadata import version

from benchmarks import report, stock
from benchmarks.peers import environments
from benchmarks.peers.running import started
from benchmarks.peers.trials import warm_up


def run(contest, rounds, scale, folder):
    """Gives the results as JSON values. `folder` keeps the servers' logs."""
    shutil.rmtree(folder, ignore_errors=True)
    workload = contest.workload
    runs = {trial: {it.label: [] for it in contest.contenders} for trial in contest.trials}
    with ExitStack() as running:
        servers = []
        # One at a time, since prepacking times its kernels as it loads.
        for number, contender in enumerate(contest.contenders):
            print(f"Starting {contender.label}", flush=True)
            home = folder / f"{number}-{contender.server}"
            servers.append(running.enter_context(started(contender, workload, home)))
            with servers[-1].turn():
                warm_up(servers[-1], workload, math.ceil(contest.warm_up_clients * min(1, scale)))

        for seed in range(rounds):
            for trial in contest.trials:
                for server in reversed(servers) if seed % 2 else servers:
                    with server.turn():
                        figures = trial.run(server, workload, scale, seed)
                    runs[trial][server.contender.label].append(figures)
                    rate = f"{figures['rate']:,.2f} {trial.unit}, {figures['failed']} failed"
                    print(f"{seed + 1}. {trial.name}: {server.contender.label}: {rate}", flush=True)

    print("Checking the answers against the stock model, run on each input alone", flush=True)
    return {
        "title": contest.title,
        "note": contest.note,
        "machine": report.machine(),
        "contenders": {server.contender.label: _describe(server, workload) for server in servers},
        "trials": [{"name": it.name, "unit": it.unit, "runs": runs[it]} for it in contest.trials],
    }


def _describe(server, workload):
    contender, expected = server.contender, stock.expected(workload, server.outputs)
    equal = [
        all(workload.essence(json.loads(output)) == expected[number] for output in outputs)
        for number, outputs in server.outputs.items()
    ]
    read_version = version if contender.server == "celeriac" else environments.version
    return {
        "server": contender.server,
        "version": read_version(contender.server),
        "settings": contender.settings,
        "is_apart": contender.is_apart,
        "answered": len(equal),
        "equal": sum(equal),
    }
