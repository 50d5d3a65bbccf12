"""A child process of `serve`, which is started again when it dies."""

import logging
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from celeriac._processes import backoff_s, describe_exit, kill_group

log = logging.getLogger(__name__)

_STEADY_AFTER_S = 3.0


class Child:
    def __init__(self, name: str, command: Sequence[str], **popen_options: Any) -> None:
        self.name = name
        self._command = command
        self._popen_options = popen_options
        self._failures = 0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        # Its own process group, so Ctrl-C reaches only `serve`, which stops the children in order.
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.DEVNULL, process_group=0, **self._popen_options
        )
        self._started_at, self._restart_at = time.monotonic(), None

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def keep_alive(self) -> None:
        now = time.monotonic()
        if self._restart_at is None and not self.is_alive():
            kill_group(self._process)
            self._failures = 1 if now - self._started_at > _STEADY_AFTER_S else self._failures + 1
            self._restart_at = now + backoff_s(self._failures)
            log.warning(
                "The %s %s, and starts again in %g s.",
                self.name,
                describe_exit(self._process.returncode),
                backoff_s(self._failures),
            )
        if self._restart_at is not None and now >= self._restart_at:
            self._start()

    def signal(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        if self._restart_at is None:
            kill_group(self._process)
        self._process.wait()
