"""Measure Celeriac against other model servers, and write a table and plots."""

import argparse
import json
import shutil
import signal
import statistics
import sys
from dataclasses import replace

from benchmarks.peers import contest, environments, plots, table, targets
from benchmarks.peers.lineup import CONTESTS
from benchmarks.report import IMAGES
from benchmarks.workloads import OUTPUT

_LEAST_ROUNDS = 3


def main():
    arguments = _parse()
    # A trial run must not replace the figures that the docs show.
    is_partial = arguments.peer or arguments.rounds < _LEAST_ROUNDS
    folder = OUTPUT / ("partial" if is_partial else "results")
    folder.mkdir(parents=True, exist_ok=True)
    names = [] if arguments.report else arguments.workload or list(CONTESTS)
    chosen = {name: _only(CONTESTS[name], arguments.peer) for name in CONTESTS if name in names}
    if "iris" in chosen and not shutil.which("wrk"):
        sys.exit("The iris workload needs wrk. Install it with your system's package manager.")
    for peer in {it.server for each in chosen.values() for it in each.contenders} - {"celeriac"}:
        environments.python(peer)

    for name, each in chosen.items():
        print(f"\n{each.title}", flush=True)
        if len({contender.server for contender in each.contenders}) == 1:
            print(f"Skipped. {each.note}")
            continue
        if name == "deadline":
            offered = 2 * _best_peers_capacity(_saved(folder))
            each = replace(each, trials=[replace(it, offered=offered) for it in each.trials])
        result = contest.run(each, arguments.rounds, arguments.scale, OUTPUT / "logs" / name)
        (folder / f"{name}.json").write_text(json.dumps(result, indent=1))

    if not (results := _saved(folder)):
        sys.exit(f"{folder} holds no results.")
    _publish(results, folder)
    if not is_partial:
        IMAGES.mkdir(exist_ok=True)
        shutil.copy(folder / "peers.png", IMAGES)
    just_run = {name: results[name] for name in chosen.keys() & results.keys()} or results
    sys.exit(not all(score.is_met for score in targets.scores(just_run)))


def _parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=CONTESTS, help="default: all")
    add("--peer", nargs="+", choices=environments.PEERS, help="default: all")
    add("--rounds", type=_positive(int), default=_LEAST_ROUNDS, help="runs of each server")
    add("--scale", type=_positive(float), default=1, help="multiplies the length of a run")
    add("--report", action="store_true", help="only write the table and plots from saved results")
    return parser.parse_args()


def _positive(kind):
    def positive_number(text):
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number


def _only(each, peers):
    if not peers:
        return each
    kept = [it for it in each.contenders if it.server in peers or it.label == targets.CELERIAC]
    return replace(each, contenders=kept)


def _saved(folder):
    files = {name: folder / f"{name}.json" for name in CONTESTS}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}


def _best_peers_capacity(results):
    if "flan" not in results:
        sys.exit("The deadline workload takes its rate from flan's results. Run flan first.")
    (trial,) = results["flan"]["trials"]
    return statistics.median(targets.values(trial, targets.best_peer(results["flan"], trial)))


def _publish(results, folder):
    text = table.markdown(results)
    (folder / "peers.md").write_text(text)
    plots.headline(results, folder / "peers.png")
    for name, result in results.items():
        plots.detail(result, folder / f"{name}.png")
    print(f"\n{text}\nThe table, plots and raw results are in {folder}.")


if __name__ == "__main__":
    # Frozen servers can't notice that we are gone, so leave by the way that stops them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    main()
