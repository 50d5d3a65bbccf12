"""The client for code that blocks."""

import asyncio
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Coroutine, Generator, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from celeriac._client.calls import Calls, Params, warned_output
from celeriac._client.connection import Connection
from celeriac._client.files import FileReference
from celeriac._client.shared import CONCURRENCY, RETRY_S, JobView, mapped, mapper, new_stream
from celeriac._client.stream import CANCEL_S, OnQueued, Stream
from celeriac._client.window import is_due, limited
from celeriac._jobs import Priority

T = TypeVar("T")


class Job(JobView):
    """A job that the gateway has accepted. Its attributes are as of the last call on it."""

    def result(self, timeout_s: float | None = None) -> Any:
        """Wait for the output. Raises `JobFailed`, or `WaitTimeout` while the job goes on."""
        return warned_output(_run(self._calls, self._wait(timeout_s)))

    def stream(
        self, timeout_s: float | None = None, *, on_queued: OnQueued = None
    ) -> Generator[str, None, None]:
        """Yield its text from the start, as `Client.stream` does. Leaving early cancels nothing."""
        return _texts(self._calls, self._stream(timeout_s), on_queued)

    def refresh(self) -> None:
        """Read the job's state again, without waiting."""
        _run(self._calls, self._refresh())

    def cancel(self) -> bool:
        """Gives whether the job is now canceled. One that has ended stays as it is."""
        return _run(self._calls, self._cancel())


class Client:
    """Talks to a gateway. Threads may share one, and it works in a forked child.

    `url` and `api_key` default to CELERIAC_URL and CELERIAC_API_KEY. A request that meets an
    outage or a full queue is sent again for up to `retry_s`, and makes one job at most.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_s: float = RETRY_S
    ) -> None:
        self._calls = Calls(url, api_key, retry_s)
        # Jobs share `_calls`, and may outlive their client.
        weakref.finalize(self._calls, _close, self._calls.connection).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections now, and not when the client is garbage."""
        _close(self._calls.connection).result()

    def predict(
        self,
        model: str,
        input: Any,
        params: Params = None,
        *,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        timeout_s: float | None = None,
    ) -> Any:
        """Run one job and give its output. A `Path` anywhere in the input is sent as a file.

        The gateway refuses or expires a job that would miss `deadline_s`. `timeout_s` only ends
        this call, with `WaitTimeout`.
        """
        work = self._calls.run(model, input, params, priority, deadline_s, timeout_s)
        return warned_output(_run(self._calls, work))

    def stream(
        self,
        model: str,
        input: Any,
        params: Params = None,
        *,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        timeout_s: float | None = None,
        on_queued: OnQueued = None,
    ) -> Generator[str, None, None]:
        """Run one job, and yield its text as it is generated. Leaving early cancels the job.

        While the job waits, `on_queued` is called with its position and its ETA in seconds.
        """
        stream = new_stream(self._calls, model, input, params, priority, deadline_s, timeout_s)
        return _texts(self._calls, stream, on_queued)

    def submit(
        self,
        model: str,
        input: Any,
        params: Params = None,
        *,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        webhook: str | None = None,
        idempotency_key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Job:
        """Queue one job. Calls with the same `idempotency_key` give the same job."""
        work = self._calls.submit(
            model, input, params, priority, deadline_s, webhook, idempotency_key, metadata=metadata
        )
        return Job(self._calls, _run(self._calls, work))

    def job(self, job_id: str) -> Job:
        """Look a job up by its id."""
        return Job(self._calls, _run(self._calls, self._calls.get(job_id)))

    def upload(self, path: str | Path) -> FileReference:
        """Send a file once, for many jobs. Gives the `{"$file": ID}` to put in their inputs."""
        return _run(self._calls, self._calls.upload(Path(path)))

    def download(self, file: FileReference | str, path: str | Path) -> Path:
        """Save a `{"$file": ID}` of an output, or any file by its id, as `path`."""
        return _run(self._calls, self._calls.download(file, Path(path)))

    def map(
        self,
        model: str,
        inputs: Iterable[Any],
        params: Params = None,
        *,
        priority: Priority | None = None,
        concurrency: int = CONCURRENCY,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """Yield each input's output, in order, with at most `concurrency` jobs under way.

        With `return_exceptions`, an input that fails yields its error and the rest go on.
        """
        predict = mapper(self._calls, model, inputs, params, priority, return_exceptions)
        start = limited(predict, concurrency)
        pending: deque[Future[Any]] = deque()
        try:
            # Read on the caller's thread: the inputs may be a cursor, or another `map`.
            for input in inputs:
                pending.append(_start(self._calls, start(input)))
                while is_due(pending, concurrency):
                    yield mapped(_result(pending.popleft()))
            while pending:
                yield mapped(_result(pending.popleft()))
        finally:
            # Last first, or the slots that are freed would let waiting inputs out.
            for future in reversed(pending):
                future.cancel()


class _LoopThread:
    """The event loop of all the clients of one process."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # Held so that a forked child never collects its parent's sockets, which would take them
        # out of the epoll set that the two share.
        self.connections: set[Connection] = set()

    def start(self) -> None:
        threading.Thread(target=self._run, name="celeriac-client", daemon=True).start()

    def _run(self) -> None:
        self.loop.run_forever()


_loop_threads: dict[int, _LoopThread] = {}


def _loop_thread() -> _LoopThread:
    pid = os.getpid()
    if pid not in _loop_threads:
        # No lock, since a fork could copy it held. Of threads that race here, one wins.
        candidate = _LoopThread()
        if _loop_threads.setdefault(pid, candidate) is candidate:
            candidate.start()
        else:
            candidate.loop.close()
    return _loop_threads[pid]


def _start(calls: Calls, work: Coroutine[Any, Any, T]) -> Future[T]:
    thread = _loop_thread()
    thread.connections.add(calls.connection)
    return asyncio.run_coroutine_threadsafe(work, thread.loop)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, the work would otherwise go on.


def _run(calls: Calls, work: Coroutine[Any, Any, T]) -> T:
    return _result(_start(calls, work))


def _texts(calls: Calls, stream: Stream, on_queued: OnQueued) -> Generator[str, None, None]:
    try:
        while not stream.is_done:
            if text := stream.text_of(_run(calls, stream.next()), on_queued):
                yield text
    finally:
        # The garbage collector may run this at exit, or on the loop's own thread.
        if not sys.is_finalizing():
            wait([_start(calls, stream.close())], CANCEL_S)


def _close(connection: Connection) -> Future[None]:
    thread = _loop_thread()
    thread.connections.discard(connection)
    return asyncio.run_coroutine_threadsafe(connection.close(), thread.loop)
