"""Prints a benchmark's figures against its targets, with what they were measured on."""

import argparse
import platform
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from celeriac._processes import allow_many_connections
from tests.harness import Stack

IMAGES = Path(__file__).parent.parent / "docs" / "images"


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "celery"))
    return (
        f"{psutil.cpu_count()} cores of {names[0] if names else platform.processor()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"Python {platform.python_version()}, {packages}"
    )


def spread(values, digits=1):
    """The median, and the range in brackets."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


class Report:
    """As a context, it ends the program with status 1 if a target was missed."""

    def __enter__(self):
        print(machine(), flush=True)
        self._missed = False
        return self

    def __exit__(self, error_type, *_):
        if self._missed and error_type is None:
            sys.exit(1)

    def figure(self, name, value):
        print(f"       {name}: {value}", flush=True)

    def target(self, name, value, is_met):
        self._missed |= not is_met
        print(f"{'met   ' if is_met else 'MISSED'} {name}: {value}", flush=True)


def run_cases(description, cases):
    """A command line that calls the named cases, or all, each with (report, stack, scale)."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--scale", type=float, default=1, help="multiplies each load's duration")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"no case is named {', '.join(unknown)}; choose from {', '.join(cases)}")
    allow_many_connections()
    with Report() as report:
        for name in arguments.cases or cases:
            with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
                cases[name](report, stack, arguments.scale)
