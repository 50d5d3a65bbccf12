"""Measure Celeriac against other servers and inference engines, and write a table and plots."""

import argparse
import json
import shutil
import signal
import statistics
import sys
from dataclasses import replace

from benchmarks.peers import contest, plots, starting, table, targets
from benchmarks.peers.lineup import CONTESTS, INT16, NAMES
from benchmarks.report import IMAGES
from benchmarks.workloads import OUTPUT

_ROUNDS, _SCALE = 3, 0.6
_PEERS = sorted(NAMES.keys() - {"celeriac"})


def main():
    arguments = _parse()
    # A trial run must not replace the figures that the docs show.
    is_filtered = arguments.peer or arguments.alone or arguments.variant
    is_partial = is_filtered or arguments.rounds < _ROUNDS or arguments.scale < _SCALE
    folder = OUTPUT / ("partial" if is_partial else "results")
    folder.mkdir(parents=True, exist_ok=True)
    chosen = {} if arguments.report else _choose(arguments)
    if "iris" in chosen and not shutil.which("wrk"):
        sys.exit("The iris workload needs wrk. Install it with your system's package manager.")
    for each in chosen.values():
        for contender in each.contenders:
            starting.install(contender, each.workload)

    for name, each in chosen.items():
        print(f"\n{each.title}", flush=True)
        if name == "deadline":
            offered = 2 * _celeriac_capacity(_saved(folder))
            each = replace(each, trials=[replace(it, offered=offered) for it in each.trials])
        result = contest.run(each, arguments.rounds, arguments.scale, OUTPUT / "logs" / name)
        (folder / f"{name}.json").write_text(json.dumps(result, indent=1))

    if not (results := _saved(folder)):
        sys.exit(f"{folder} holds no results.")
    _publish(results, folder)
    if not is_partial:
        IMAGES.mkdir(exist_ok=True)
        shutil.copy(folder / "peers.png", IMAGES)
    just_run = {name: results[name] for name in chosen} or results
    print(f"\n{table.markdown(just_run)}\nThe table, plots and raw results are in {folder}.")
    sys.exit(not all(score.is_met for score in targets.scores(just_run)))


def _parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=CONTESTS, help="default: all")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--peer", nargs="+", choices=_PEERS, help="default: all")
    peers.add_argument("--alone", action="store_true", help="Celeriac with no peer")
    add("--variant", nargs="+", help="of Celeriac, such as int16 or 'int16, 2 replicas'")
    add("--rounds", type=_positive(int), default=_ROUNDS, help="runs of each server")
    add("--scale", type=_positive(float), default=_SCALE, help="multiplies the length of a run")
    add("--report", action="store_true", help="only write the table and plots from saved results")
    return parser.parse_args()


def _positive(kind):
    def positive_number(text):
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number


def _choose(arguments):
    """The contests to run, each with only the contenders that are wanted."""

    def is_wanted(contender):
        if contender.server == "celeriac":
            return not arguments.variant or contender.variant in arguments.variant
        return not arguments.alone and contender.server in (arguments.peer or _PEERS)

    names = arguments.workload or CONTESTS
    chosen = {}
    for name, each in CONTESTS.items():
        wanted = list(filter(is_wanted, each.contenders))
        has_peer = any(contender.server != "celeriac" for contender in wanted)
        if name in names and (has_peer or (wanted and arguments.alone)):
            chosen[name] = replace(each, contenders=wanted)
    if not chosen:
        sys.exit("Those workloads have no such contenders. benchmarks/peers/lineup.py lists them.")
    return chosen


def _saved(folder):
    files = {name: folder / f"{name}.json" for name in CONTESTS}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}


def _celeriac_capacity(results):
    """Its median rate on flan, with one replica in int16."""
    if "flan" not in results or INT16.label not in results["flan"]["contenders"]:
        sys.exit(f"The deadline workload takes its rate from flan's. Run flan with {INT16.label}.")
    (trial,) = results["flan"]["trials"]
    return statistics.median(targets.values(trial, INT16.label))


def _publish(results, folder):
    (folder / "peers.md").write_text(table.markdown(results))
    plots.headline(results, folder / "peers.png")
    for name, result in results.items():
        plots.detail(result, folder / f"{name}.png")


if __name__ == "__main__":
    # Frozen servers can't notice that we are gone, so leave by the way that stops them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    main()
