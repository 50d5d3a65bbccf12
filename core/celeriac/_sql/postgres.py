"""A PostgreSQL connection that gives up on a silent server.

`statement_timeout` needs a server that still answers, and TCP's keep-alive misses a frozen one.
"""

from typing import Any

import psycopg
from psycopg.errors import _WaitTimeout


class TimedConnection(psycopg.Connection[Any]):
    timeout_s: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.timeout_s if timeout is None else timeout)
        except _WaitTimeout:
            if timeout is not None:
                raise
            self.close()
            raise psycopg.OperationalError(f"It didn't answer in {self.timeout_s:g} s.") from None
