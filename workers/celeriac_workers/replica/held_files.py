"""The files of the jobs that one model holds. Threads fetch and store them."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from celeriac._jobs import Record
from celeriac._queue.files import FileStore
from celeriac._queue.settlements import CANCELED, Outcome
from celeriac.errors import CeleriacError, StoreUnavailable
from celeriac_workers.replica.job_files import RETRY_STORE_S, JobFolder, Paths
from celeriac_workers.replica.outcomes import unfetched, with_files_stored
from celeriac_workers.runtimes.base import Request

_TRANSFERS_AT_ONCE = 8


class HeldFiles:
    def __init__(self, store: FileStore | None, replica_id: str) -> None:
        self.transfers: dict[str, Future[Request | Outcome]] = {}
        self.storing: set[str] = set()
        """The jobs whose transfer is that of their output."""
        self.outputs: dict[str, Paths] = {}
        """Those of ended jobs, until `conclude` begins to store them."""
        self._store = store
        self._replica_id = replica_id
        self._folders: dict[str, JobFolder] = {}
        self._threads = ThreadPoolExecutor(_TRANSFERS_AT_ONCE, "files")

    def folder(self, job: Record) -> JobFolder:
        return self._folders.setdefault(job.id, JobFolder(self._store, job, self._replica_id))

    def fetch(self, job: Record, request: Request) -> None:
        folder = self.folder(job)
        self.transfers[job.id] = self._threads.submit(
            lambda: replace(request, input=folder.fetch(request.input, job.input_files))
        )

    def transferred(self, now: float, wait_s: float) -> Iterator[tuple[str, Request | Outcome]]:
        """The requests whose files have come, and the outcomes of the jobs that have now ended."""
        done, _ = wait(self.transfers.values(), wait_s)
        for job_id in [job_id for job_id, each in self.transfers.items() if each in done]:
            try:
                yield job_id, self.transfers.pop(job_id).result()
            except CeleriacError as error:
                yield job_id, unfetched(error, now)

    def conclude(self, ended: list[tuple[Record, Outcome]]) -> list[tuple[Record, Outcome]]:
        """Gives the jobs whose outputs have no files to store. `transferred` gives the others."""
        if not (self.outputs or self._folders or self.storing):
            return ended
        for job, outcome in ended:
            if paths := self.outputs.pop(job.id, None):
                self.storing.add(job.id)
                self.transfers[job.id] = self._threads.submit(self._stored, job, outcome, paths)
            else:
                self.remove(job.id)
        return [(job, outcome) for job, outcome in ended if job.id not in self.storing]

    def remove(self, job_id: str) -> None:
        self.storing.discard(job_id)
        if transfer := self.transfers.pop(job_id, None):
            transfer.cancel()
        if folder := self._folders.pop(job_id, None):
            folder.remove()

    def _stored(self, job: Record, outcome: Outcome, paths: Paths) -> Outcome:
        """It waits through an outage, since running the job again could take hours."""
        while job.id in self.storing:
            with suppress(StoreUnavailable):
                return with_files_stored(outcome, paths, self._store, job)
            time.sleep(RETRY_STORE_S)
        return CANCELED
