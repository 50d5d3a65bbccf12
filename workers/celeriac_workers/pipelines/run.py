"""What a pipeline's function is given."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from celeriac._queue.producer import Producer
from celeriac_workers.pipelines.steps import Steps

T = TypeVar("T")

_computing = asyncio.Semaphore(32)


class Clock:
    """Counts a run's time against `timeout_s`, and stands still while it waits for a step."""

    def __init__(self, timeout_s: float, on_timeout: Callable[[], None]) -> None:
        self._left_s = timeout_s
        self._on_timeout = on_timeout
        self._pauses = 1
        self.resume()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._timer.cancel()
            self._left_s -= time.monotonic() - self._resumed_at

    def resume(self) -> None:
        self._pauses -= 1
        if self._pauses == 0:
            self._resumed_at = time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(self._left_s, self._on_timeout)


@dataclass
class Waiting:
    """The steps that a run is waiting for, as its replica needs to know of them."""

    producer: Producer
    steps: Steps
    clock: Clock
    on_pipelines: Callable[[int], None]
    """Told +1 when the run starts waiting for another pipeline, and -1 when it has none left."""
    pipelines: int = 0

    async def call(self, model: str, input: Any, params: dict[str, Any]) -> Any:
        spec = self.producer.cluster.specs.get(model)
        may_be_pipeline = spec is None or spec.runtime == "pipeline"
        self.clock.pause()
        self._add_pipelines(may_be_pipeline)
        try:
            return await self.steps.call(model, input, params)
        finally:
            self._add_pipelines(-may_be_pipeline)
            self.clock.resume()

    def _add_pipelines(self, count: int) -> None:
        was_waiting = self.pipelines > 0
        self.pipelines += count
        if change := (self.pipelines > 0) - was_waiting:
            self.on_pipelines(change)


class Run:
    """The first argument of a pipeline's function."""

    def __init__(
        self,
        job_id: str,
        params: dict[str, Any],
        options: dict[str, Any],
        http: aiohttp.ClientSession,
        waiting: Waiting,
    ) -> None:
        self.id = job_id
        self.params = params
        self.options = options
        self.http = http
        self._waiting = waiting

    @property
    def folder(self) -> Path:
        """A place for the files that the run makes. It is deleted when the run ends."""
        return self._waiting.steps.folder.subfolder("output")

    async def call(self, model: str, input: Any, params: dict[str, Any] | None = None) -> Any:
        """Queue a job and return its output, or raise `celeriac.JobFailed`."""
        return await self._waiting.call(model, input, params or {})

    async def compute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function in a thread, so that the other runs go on meanwhile."""
        async with _computing:
            # Its own thread: a call that never returns would keep its place in a shared pool.
            thread, call = ThreadPoolExecutor(1), partial(function, *args, **kwargs)
            try:
                return await asyncio.get_running_loop().run_in_executor(thread, call)
            finally:
                thread.shutdown(wait=False)
