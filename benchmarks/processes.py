"""Measure and signal the processes under test."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def tree(process):
    """One of the harness's processes and all that it started, as psutil's processes."""
    return [psutil.Process(process.pid), *process.descendants()]


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def readings(processes, read):
    """What `read` gives for each that is still there. Redis forks briefly to rewrite its log."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.append(read(process))
    return found


def cpu_s(processes):
    return sum(readings(processes, lambda each: sum(each.cpu_times()[:2])))


def pss_mib(process):
    """The memory of a process and all that it started, with shared pages counted once."""
    return sum(readings(tree(process), lambda each: each.memory_full_info().pss)) / 2**20


def rss_mib(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


def peak_rss_mib(pid):
    """Linux's own high-water mark, which misses no short peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) / 1024


def reset_peak_rss(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
