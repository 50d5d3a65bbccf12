"""A file for the probes of roles that have no port.

Its modification time says that the role's loop still turns, and its text whether it is ready.
"""

import logging
import time
from pathlib import Path

from celeriac._logs import Outage
from celeriac.errors import ConfigError

log = logging.getLogger(__name__)

_EVERY_S = 1.0


class Heartbeat:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._is_ready: bool | None = False
        """What the file says, or None if that is not known."""
        self._outage = Outage(log, "The heartbeat file")
        self._next_beat = 0.0
        if file:
            try:
                # A restarted container finds what the last one wrote.
                file.write_text(_text(is_ready=False))
            except OSError as error:
                raise ConfigError(f"CELERIAC_HEARTBEAT_FILE can't be written: {error}") from None

    def beat(self, is_ready: bool = True) -> None:
        if self._file is None or time.monotonic() < self._next_beat:
            return
        self._next_beat = time.monotonic() + _EVERY_S
        try:
            if is_ready == self._is_ready:
                # Writing it again could show a probe an empty file.
                self._file.touch()
            else:
                self._file.write_text(_text(is_ready))
                self._is_ready = is_ready
        except OSError as error:  # A full disk must not end the role.
            self._is_ready = None
            self._outage.begin(error)
        else:
            self._outage.end()


def _text(is_ready: bool) -> str:
    return "ready\n" if is_ready else "not ready\n"
