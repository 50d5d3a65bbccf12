"""Run the benchmarks of docs/benchmarks.md, one after another, as that page ran them."""

import argparse
import subprocess
import sys
import time

from benchmarks.workloads import OUTPUT

COMMANDS = {
    "peers": "",
    "kernels": "",
    "speech": "",
    "rerank": "",
    "streaming": "",
    "admission": "flan chat plan overload eta",
    "job_path": "--scale 0.5",
    "redis_cost": "",
    "traces": "",
    "pipelines": "--scale 0.2",
    "many_models": "",
    "backlog": "",
    "bulk": "--rows 200000",
    "batches": "",
    "flood": "",
    "uploads": "",
    "chaos": "",
    "stream_chaos": "--tokens 40",
    "cluster_chaos": "--jobs 200000 --faults 60",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMMANDS))
    names = parser.parse_args().names or COMMANDS
    if unknown := set(names) - COMMANDS.keys():
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    folder, statuses = OUTPUT / "reports", []
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        command = [sys.executable, "-m", f"benchmarks.{name}", *COMMANDS[name].split()]
        report, started = folder / f"{name}.txt", time.monotonic()
        with report.open("w") as file:
            statuses.append(subprocess.call(command, stdout=file, stderr=subprocess.STDOUT))
        verdict = "missed a target or failed" if statuses[-1] else "ended well"
        print(f"{name} {verdict} in {time.monotonic() - started:.0f} s: {report}", flush=True)
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
