"""Knows which run has the event loop, so that one that blocks or kills it can be named."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import Any

from celeriac_workers.replica.link import Watchdog

log = logging.getLogger(__name__)

current_job: ContextVar[str | None] = ContextVar("current_job", default=None)

_BLOCKED_S = 0.1
_WARN_EVERY_S = 10.0


class LoopWatch:
    def __init__(self, pipeline: str, timeout_s: float, watchdog: Watchdog) -> None:
        self._pipeline = pipeline
        self._timeout_s = timeout_s
        self._watchdog = watchdog
        self._next_warning = 0.0

    def create_task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        """A task factory. Tasks inherit `current_job`, so those of `gather` are watched too."""
        context = options.get("context")
        job_id = current_job.get() if context is None else context.get(current_job)
        watched = _Watched(self, job_id, coroutine) if job_id else coroutine
        return asyncio.Task(watched, loop=loop, **options)

    def advance(self, job_id: str, resume: Any, *args: Any) -> Any:
        started = time.monotonic()
        self._watchdog.arm(self._timeout_s, job_id)
        try:
            return resume(*args)
        finally:
            self._watchdog.disarm()
            now = time.monotonic()
            if now - started > _BLOCKED_S and now >= self._next_warning:
                self._next_warning = now + _WARN_EVERY_S
                log.warning(
                    "The pipeline %s blocked its event loop for %.2f s in job %s, which held up "
                    "its other runs. Use run.compute for blocking work, and run.http for requests.",
                    self._pipeline,
                    now - started,
                    job_id,
                    extra={"job": job_id},
                )


class _Watched(Coroutine[Any, Any, Any]):
    def __init__(self, watch: LoopWatch, job_id: str, inner: Coroutine[Any, Any, Any]) -> None:
        self._watch, self._job_id, self._inner = watch, job_id, inner

    def send(self, value: Any) -> Any:
        return self._watch.advance(self._job_id, self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._watch.advance(self._job_id, self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()
