"""Talks to Redis from a thread, while a model's call that asked for its jobs has the main one."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path

from celeriac._jobs import Progress
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.consumer import Consumer
from celeriac._running import RunningJob
from celeriac_workers.replica.log_writer import LogWriter
from celeriac_workers.runtimes.base import Piece

# What a model says in between is sent together, so a tight loop can't flood Redis.
_PAUSE_S = 0.05
_ASK_FOR_CANCELS_EVERY_S = 0.2


class _WatchedJob(RunningJob):
    def __init__(
        self, job_id: str, folder: Callable[[str], Path], has_updates: threading.Event
    ) -> None:
        super().__init__(job_id)
        self.texts: deque[str] = deque()
        self.latest: deque[Progress] = deque(maxlen=1)
        self.log: LogWriter | None = None
        self._folder_of = folder
        self._has_updates = has_updates

    def _folder(self) -> Path:
        return self._folder_of(self.id)

    def _on_progress(self, progress: Progress) -> None:
        self.latest.append(progress)
        self._has_updates.set()

    def _on_text(self, text: str) -> None:
        self.texts.append(text)
        self._has_updates.set()


class CallWatcher:
    """Borrows the consumer and its connection from `watch` until `stop`."""

    def __init__(self, consumer: Consumer, redis: BlockingConnection) -> None:
        self._consumer = consumer
        self._redis = redis
        self._thread = ThreadPoolExecutor(1, "call-watcher")
        self._watching: Future[list[str]] | None = None
        self._jobs: list[_WatchedJob] = []
        self._has_updates, self._stopping = threading.Event(), threading.Event()
        self._logs_begun = count()

    def watch(self, model: str, folder: Callable[[str], Path], ids: list[str]) -> list[RunningJob]:
        if not all(job_id in self._consumer.running for job_id in ids):  # A health check.
            return list(map(RunningJob, ids))
        self._jobs = [_WatchedJob(job_id, folder, self._has_updates) for job_id in ids]
        self._stopping.clear()
        self._watching = self._thread.submit(self._exchange_until_stopped, model)
        return list(self._jobs)

    def stop(self) -> list[str]:
        """Gives the jobs that were dropped during the call."""
        if self._watching is None:
            return []
        self._stopping.set()
        self._has_updates.set()
        dropped, self._watching = self._watching.result(), None
        self._forward_updates()
        self._jobs = []
        return dropped

    def _exchange_until_stopped(self, model: str) -> list[str]:
        dropped: list[str] = []
        while not self._stopping.is_set():
            self._has_updates.wait(_ASK_FOR_CANCELS_EVERY_S)
            self._has_updates.clear()
            if self._stopping.is_set():
                break
            self._forward_updates()
            claim = self._redis.run(self._consumer.exchange(model, 0, 0, is_in_call=True))
            dropped += claim.dropped
            for job in self._jobs:
                job.canceled = job.id not in self._consumer.running
            self._stopping.wait(_PAUSE_S)
        return dropped

    def _forward_updates(self) -> None:
        for job in self._jobs:
            text = "".join([job.texts.popleft() for _ in range(len(job.texts))])
            if (claimed := self._consumer.running.get(job.id)) is None:
                continue
            if job.latest:
                self._consumer.report(job.id, job.latest.pop())
            # What an earlier attempt emitted is void, even if this one has no text yet.
            if job.log is None and (text or claimed.logged):
                job.log = LogWriter(claimed, None, call=next(self._logs_begun))
                claimed.record.streamed = True
            if job.log:
                job.log.add(Piece(job.id, text, ()))
                for entry in job.log.take():
                    self._consumer.log(job.id, entry)
