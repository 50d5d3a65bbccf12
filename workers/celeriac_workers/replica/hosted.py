"""A model in a replica: whether it is loaded, and the jobs that it holds."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from celeriac._cluster import ModelInfo, ModelState
from celeriac._cost import Cost
from celeriac._jobs import LEVELS, Progress, Record, new_progress
from celeriac._manifest import Manifest
from celeriac._queue.consumer import Claimed
from celeriac._queue.event_log import Entry
from celeriac._queue.settlements import Outcome
from celeriac.errors import CeleriacError
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.replica.call_watcher import CallWatcher
from celeriac_workers.replica.examples import warm_up
from celeriac_workers.replica.held_files import HeldFiles
from celeriac_workers.replica.job_files import Paths
from celeriac_workers.replica.link import AssignedModel
from celeriac_workers.replica.loader import load_model
from celeriac_workers.replica.log_writer import LogWriter
from celeriac_workers.replica.metered import Metered
from celeriac_workers.replica.outcomes import describe, failed, has_files, open_job, outcome_of
from celeriac_workers.replica.yielding import job_to_yield
from celeriac_workers.runtimes.base import Request, Result, is_gpu_error

log = logging.getLogger(__name__)

JOBS_FAILED_AT_ONCE = 100
"""By a replica that can't load a model which no other replica serves."""
_FIRST_RETRY_S = 2.0
_LAST_RETRY_S = 60.0


class Hosted:
    """The life of a model in a replica, whatever runs it."""

    def __init__(self, assigned: AssignedModel, on_change: Callable[["Hosted"], None]) -> None:
        self.name = assigned.name
        self.folder = Path(assigned.folder)
        self.manifest = Manifest.model_validate_json(assigned.manifest_json)
        self.state: ModelState = "unloaded"
        self.error: str | None = None
        self.version: str | None = None
        self.signature: dict[str, Any] | None = None
        self.retry_at = 0.0
        self._retry_s = _FIRST_RETRY_S
        self._on_change = on_change

    def info(self) -> ModelInfo:
        return ModelInfo(self.state, self.error, self.version)

    def may_load(self) -> bool:
        return self.state != "ready" and time.monotonic() >= self.retry_at

    def give_up(self, cause: str, for_s: float = _LAST_RETRY_S) -> None:
        self.retry_at = time.monotonic() + for_s
        self._set_state("failed", cause)

    def load_failure(self) -> Outcome:
        return failed("load_failed", f"{self.name} could not be loaded: {self.error}")

    @contextmanager
    def loading(self) -> Iterator[None]:
        started, last_error = time.monotonic(), self.error
        log.log(logging.DEBUG if last_error else logging.INFO, "Loading %s.", self.name)
        self._set_state("loading")
        try:
            yield
        except Exception as error:
            if is_gpu_error(error):
                raise  # Only a new process is sure to get a working context, and its memory back.
            if describe(error) != last_error:
                trace = None if isinstance(error, CeleriacError) else error
                log.error("%s could not be loaded: %s", self.name, describe(error), exc_info=trace)
            self.give_up(describe(error), self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        else:
            log.info("%s is ready after %.1f s.", self.name, time.monotonic() - started)
            self._retry_s = _FIRST_RETRY_S
            self._set_state("ready")

    def _set_state(self, state: ModelState, error: str | None = None) -> None:
        self.state, self.error = state, error
        self._on_change(self)


class HostedModel(Hosted):
    """A model that an engine runs, one step at a time."""

    def __init__(
        self,
        assigned: AssignedModel,
        on_change: Callable[[Hosted], None],
        files: HeldFiles,
        watcher: CallWatcher,
    ) -> None:
        super().__init__(assigned, on_change)
        self.files = files
        self._watcher = watcher
        self.engine: Metered | None = None
        self.held: dict[str, Record] = {}
        self._unjoined: dict[str, Request] = {}
        self._logs: dict[str, LogWriter] = {}
        self._has_new_pieces = self.is_generator = False
        self._last_cost: Cost | None = None
        self._redis_ahead_s = 0.0

    def info(self) -> ModelInfo:
        cost = (self.engine.cost() if self.engine is not None else None) or self._last_cost
        return ModelInfo(self.state, self.error, self.version, cost)

    def load(self, device: str) -> None:
        with self.loading():
            loaded = load_model(self.manifest, self.folder, device)
            engine = Metered(
                loaded.engine, self.manifest.batch.max_size, self.manifest.batch.max_wait_s
            )
            warm_up(engine, self.manifest)
            self.engine, self.version, self.signature = engine, loaded.version, loaded.signature
            self.is_generator = engine.continuous
            if isinstance(loaded.engine, Batcher):
                loaded.engine.open_jobs = partial(self._watcher.watch, self.name, self._folder)

    def unload(self) -> None:
        self._last_cost, self.engine = self.info().cost, None
        self._set_state("unloaded")

    def room(self) -> int:
        has_suspect = any(record.suspect for record in self.held.values())
        if self.engine is None or has_suspect or self.files.storing:
            return 0
        return max(0, self.engine.room() - len(self._unjoined) - len(self.files.transfers))

    def hold(self, job: Claimed, now: float) -> Outcome | None:
        """Take a claimed job. Gives its outcome if it can't run."""
        if self.engine is None:
            return self.load_failure()
        opened = open_job(job, self.manifest.params, now)
        if isinstance(opened, Outcome):
            return opened
        if self.is_generator:
            writer = self._logs[opened.id] = LogWriter(job, self.version)
            is_urgent = job.record.level == LEVELS["high"] and self._holds_low_jobs()
            opened = replace(
                opened,
                tokens=writer.tokens,
                is_urgent=is_urgent,
                size=job.record.size,
                params_digest=job.record.params_digest,
            )
            self._redis_ahead_s = now - time.monotonic()
        self.held[opened.id] = job.record
        if has_files(job):
            self.files.fetch(job.record, opened)
        else:
            self._unjoined[opened.id] = opened
        return None

    def drop(self, job_id: str) -> Record | None:
        record = self.held.pop(job_id, None)
        self._logs.pop(job_id, None)
        if record:
            was_in_transfer = job_id in self.files.transfers
            self.files.remove(job_id)
            is_joined = self._unjoined.pop(job_id, None) is None and not was_in_transfer
            if is_joined and self.engine is not None:
                self.engine.drop(job_id)
        return record

    def take_transferred(self, now: float, wait_s: float) -> list[tuple[Record, Outcome]]:
        """Lets the jobs whose files have come join. Gives the jobs that have ended."""
        ended, can_step = [], self.engine and not self.files.storing
        for job_id, opened in self.files.transferred(now, 0 if can_step else wait_s):
            if isinstance(opened, Outcome):
                self._logs.pop(job_id, None)
                ended.append((self.held.pop(job_id), opened))
            else:
                self._unjoined[job_id] = opened
        return ended

    def conclude(self, ended: list[tuple[Record, Outcome]]) -> list[tuple[Record, Outcome]]:
        """Gives the jobs to settle. One whose output has files is held until they are stored."""
        concluded = self.files.conclude(ended)
        if self.files.storing:
            self.held |= {job.id: job for job, _ in ended if job.id in self.files.storing}
        return concluded

    def progress(self) -> list[tuple[str, Progress]]:
        assert self.engine is not None
        # An engine's fraction may be an estimate, which must not end its process by passing 1.
        return [
            (it.id, new_progress(it.fraction and min(it.fraction, 1), it.message))
            for it in self.engine.progress()
        ]

    def step(self) -> tuple[list[tuple[str, Any]], list[tuple[Record, Outcome]]]:
        """Gives the streamed jobs' new events, and the jobs that have ended."""
        assert self.engine is not None
        results: list[Result] = []
        events: list[tuple[str, Any]] = []
        # A generator's room may have shrunk since the claim was sent.
        if joining := list(self._unjoined)[: self.engine.room() if self.engine else None]:
            results += self.engine.join([self._unjoined.pop(job_id) for job_id in joining])
        if self.engine:
            results += self.engine.step()
            self._has_new_pieces = self.is_generator
            self._note_first_tokens(self.engine.generating())
            if self.is_generator and (ids := [r.id for r in self.held.values() if r.streamed]):
                self._read_pieces()
                events = [(job_id, entry) for job_id in ids for entry in self._logs[job_id].take()]
        for result in results:
            self._logs.pop(result.id, None)
        return events, [self._ended(result) for result in results]

    def give_way(self) -> tuple[Record, list[Entry]] | None:
        """Drop a low job if a high one needs its place. Gives it, and the rest of its log."""
        if not self.is_generator or self.engine is None or self.room():
            return None
        held = list(self.held.values())
        if self._holds_low_jobs():
            self._read_pieces()
        would_restart = {job_id for job_id, each in self._logs.items() if each.would_restart}
        is_full = len(held) >= self.manifest.batch.max_size
        if (record := job_to_yield(held, would_restart, is_full)) is None:
            return None
        entries = self._logs[record.id].take()
        self.drop(record.id)
        record.streamed, record.yields = True, record.yields + 1
        return record, entries

    def _ended(self, result: Result) -> tuple[Record, Outcome]:
        record, paths = self.held.pop(result.id), Paths(result.id)
        outcome = outcome_of(result, self.version, paths, record.stock)
        if paths:
            self.files.outputs[record.id] = paths
        return record, outcome

    def _note_first_tokens(self, ids: list[str]) -> None:
        for job_id in ids:
            # One that goes on from a lost replica's tokens had its first at an unknown time.
            if (record := self.held[job_id]).first_token_at is None and not self._logs[
                job_id
            ].tokens:
                record.first_token_at = round(time.monotonic() + self._redis_ahead_s, 6)

    def _folder(self, job_id: str) -> Path:
        return self.files.folder(self.held[job_id]).subfolder("output")

    def _holds_low_jobs(self) -> bool:
        return any(record.level >= LEVELS["low"] for record in self.held.values())

    def _read_pieces(self) -> None:
        """Those of jobs that are not streamed are kept, in case they get a reader or yield."""
        if self._has_new_pieces and self.engine is not None:
            self._has_new_pieces = False
            for piece in self.engine.pieces():
                if writer := self._logs.get(piece.id):
                    writer.add(piece)
