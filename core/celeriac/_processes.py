"""Setting processes up, and ending them so that none is left behind."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1


def die_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux send a signal when the thread that started this process ends.

    A watcher thread could not do it for a process that is holding the GIL.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))


def allow_many_connections() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 65536 if hard_limit == resource.RLIM_INFINITY else hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))


def collect_garbage_rarely() -> None:
    """Once started: full collections over the imported modules would set the tail latency."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def python_command(module: str, *args: object) -> list[str]:
    # -P keeps the working folder, which may hold a `models` or an `api`, off the import path.
    return [sys.executable, "-P", "-m", module, *map(str, args)]


def kill_group(process: subprocess.Popen[Any]) -> None:
    """End a process that leads its own group, and all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"ended on signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def backoff_s(failures: int) -> float:
    """The pause before a restart: none after one failure, then doubling up to ten seconds."""
    return 0.0 if failures <= 1 else min(0.25 * 2.0 ** min(failures - 2, 10), 10.0)
