"""A replica's process, as its worker sees it."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress

from celeriac._cluster import ModelInfo, ReplicaInfo
from celeriac._jobs import JobError
from celeriac._processes import describe_exit, kill_group, python_command
from celeriac_workers.replica.leftovers import FolderLock
from celeriac_workers.replica.link import Assignment, Link, Report, Retire, Watchdog
from celeriac_workers.worker.placement import Slot

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Defaults, so that the worker's own environment can say otherwise.
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}


def replica_threads(share: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return int(chosen) if chosen.isdecimal() and int(chosen) else share


def replica_environment(threads: int, gpu_mask: str) -> dict[str, str]:
    # torch and NumPy heed the other two first, so those must follow OMP_NUM_THREADS.
    defaults = _QUIET | dict.fromkeys(_THREAD_VARIABLES, str(replica_threads(threads)))
    return defaults | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": gpu_mask}


class ReplicaProcess:
    def __init__(
        self,
        assignment: Assignment,
        slot: Slot,
        revision: object,
        gpu: int | None,
        gpu_mask: str,
        threads: int,
    ) -> None:
        self.id = assignment.replica_id
        self.slot = slot
        self.revision = revision
        """What it was started to run. When the plan's differs, a successor is due."""
        self.gpu = gpu
        self.models = {
            model.name: ModelInfo("loading" if model.name in assignment.preload else "unloaded")
            for model in assignment.models
        }
        """Those that it has not been told to retire."""
        self.started_at = time.monotonic()
        self.has_started = False
        self.has_served = False
        self.loading: str | None = None
        self._fatal_error: str | None = None
        self._timeout_s: float | None = None
        self._is_done = False
        self._folder_lock = FolderLock(self.id)

        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as cells:
            cells.truncate(Watchdog.SIZE)
            self.watchdog = Watchdog(cells.fileno())
            fds = (theirs.fileno(), cells.fileno())
            self._popen = subprocess.Popen(
                python_command("celeriac_workers.replica", *fds),
                env=replica_environment(threads, gpu_mask),
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                process_group=0,
            )
        self.pid = self._popen.pid
        self.link: Link[Report] = Link(ours, Report)
        self._send(assignment)

    def info(self, worker: str) -> ReplicaInfo:
        return ReplicaInfo(
            self.id,
            worker,
            self.pid,
            "cpu" if self.gpu is None else f"cuda:{self.gpu}",
            self.models,
        )

    def read(self) -> list[Report]:
        try:
            reports = self.link.receive()
        except EOFError:
            return []
        for report in reports:
            self.models |= {
                name: info for name, info in report.models.items() if name in self.models
            }
            self.has_served |= bool(report.finished)
            self._is_done |= report.is_done
            self._fatal_error = report.fatal_error or self._fatal_error
            for name, info in report.models.items():
                self.loading = name if info.state == "loading" else None
            if report.has_started:
                self.has_started = True
                # What is still marked as loading did not fit the memory budget.
                self.models |= {
                    n: ModelInfo("unloaded") for n, i in self.models.items() if i.state == "loading"
                }
        return reports

    def retire(self, models: Iterable[str]) -> None:
        if names := list(models):
            self.models = {name: info for name, info in self.models.items() if name not in names}
            self._send(Retire(names))

    def has_exited(self, thawed_at: float) -> bool:
        """Also ends a call that has run past its timeout since the worker was last frozen."""
        if self._timeout_s is None and (timeout_s := self.watchdog.overrun_timeout_s(thawed_at)):
            self._timeout_s = timeout_s
            kill_group(self._popen)
        return self._popen.poll() is not None

    def dismiss(self) -> None:
        """End it now, through no fault of the jobs that it holds."""
        self._is_done = True
        kill_group(self._popen)

    def close(self) -> JobError | None:
        """Clear up after the process. Gives what went wrong with it, if anything did."""
        kill_group(self._popen)
        code = self._popen.wait()
        self.link.socket.close()
        self._folder_lock.release()
        if self._timeout_s is not None:
            return JobError(
                "model_timeout", f"The model call ran past timeout_s ({self._timeout_s:g} s)."
            )
        # Its exit code can't say so: a model may call os._exit(0).
        if self._is_done:
            return None
        how = f"broke: {self._fatal_error}" if self._fatal_error else describe_exit(code)
        return JobError("model_crashed", f"The model's process {how}")

    def _send(self, message: Assignment | Retire) -> None:
        with suppress(ConnectionError):  # Its exit is dealt with when it is noticed.
            self.link.send(message)
