"""The files of the jobs that one model holds. They are fetched while its other jobs go on."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from celeriac._jobs import Record
from celeriac._queue.files import FileStore
from celeriac._queue.settlements import Outcome
from celeriac.errors import CeleriacError
from celeriac_workers.replica.job_files import JobFolder, Paths
from celeriac_workers.replica.outcomes import unfetched, with_files_stored
from celeriac_workers.runtimes.base import Request

_DOWNLOADS_AT_ONCE = 8


class HeldFiles:
    def __init__(self, store: FileStore | None, replica_id: str) -> None:
        self.fetching: dict[str, Future[Request]] = {}
        self.outputs: dict[str, Paths] = {}
        """Those of ended jobs, until `conclude` has stored them."""
        self._store = store
        self._replica_id = replica_id
        self._folders: dict[str, JobFolder] = {}
        self._threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "fetch")

    def folder(self, job: Record) -> JobFolder:
        return self._folders.setdefault(job.id, JobFolder(self._store, job, self._replica_id))

    def fetch(self, job: Record, request: Request) -> None:
        folder = self.folder(job)
        self.fetching[job.id] = self._threads.submit(
            lambda: replace(request, input=folder.fetch(request.input, job.input_files))
        )

    def fetched(self, now: float, wait_s: float) -> Iterator[tuple[str, Request | Outcome]]:
        """The jobs whose files have come, and the outcomes of those whose files can't."""
        done, _ = wait(self.fetching.values(), wait_s)
        for job_id in [job_id for job_id, each in self.fetching.items() if each in done]:
            try:
                yield job_id, self.fetching.pop(job_id).result()
            except CeleriacError as error:
                yield job_id, unfetched(error, now)

    def conclude(self, ended: list[tuple[Record, Outcome]]) -> list[tuple[Record, Outcome]]:
        """Store the files of these jobs' outputs, and remove their folders."""
        if not (self.outputs or self._folders):
            return ended
        concluded = []
        for job, outcome in ended:
            if paths := self.outputs.pop(job.id, None):
                outcome = with_files_stored(outcome, paths, self._store, job)
            self.remove(job.id)
            concluded.append((job, outcome))
        return concluded

    def remove(self, job_id: str) -> None:
        if fetching := self.fetching.pop(job_id, None):
            fetching.cancel()
        if folder := self._folders.pop(job_id, None):
            folder.remove()
