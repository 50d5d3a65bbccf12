"""Batching for a `ListPredictor`: a call takes rows from several jobs, up to a count of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.runtimes.base import (
    Answer,
    Failure,
    Params,
    Predictor,
    Progress,
    Request,
    Result,
    Usage,
)
from celeriac_workers.runtimes.lists import ListPredictor, Split

# Jobs held beyond those that one call ends. They let short jobs pass long lists. More would keep
# work from other replicas.
SPARE_JOBS = 3


@dataclass(eq=False, slots=True)
class _Job:
    id: str
    split: Split
    rows_read: int = 0
    outputs: dict[int, Any] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)
    tokens: int = 0
    load: float = 0.0
    """The share of a call that its rows have taken, in all."""
    batch_size: int = 1
    has_progress: bool = False

    @property
    def rows_left(self) -> int:
        return self.split.count - self.rows_read


class _Rows(Predictor):
    def __init__(self, model: ListPredictor) -> None:
        self.examples = model.examples
        self._model = model

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        return self._model.run(inputs)


class ListBatcher(Batcher):
    """Jobs join and leave between calls. `Batcher` runs their rows, and finds any that fails."""

    def __init__(self, model: ListPredictor, max_rows: int) -> None:
        super().__init__(_Rows(model), max_rows)
        self._model = model
        self._jobs: dict[str, _Job] = {}
        self._running_rows: dict[str, tuple[_Job, int]] = {}
        self._advanced: list[_Job] = []
        self._failures: list[Result] = []
        self._load_per_job = 1 / max_rows

    @property
    def max_jobs(self) -> int:
        return max(1, min(self._max_rows, round(1 / self._load_per_job)))

    def __len__(self) -> int:
        return len(self._jobs)

    def room(self) -> int:
        if self._running_rows:
            return 0
        return max(0, min(self._max_rows, self.max_jobs + SPARE_JOBS) - len(self._jobs))

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        failures = []
        for request in requests:
            try:
                split = self._model.split(request.input, request.params)
            except Exception as error:
                failures.append(Failure(request.id, error))
            else:
                self._jobs[request.id] = _Job(request.id, split)
        return failures

    def step(self) -> list[Result]:
        if not self._running_rows and (rows := self._next_rows()):
            super().join(rows)
        ended = super().step() if self._running_rows else []
        owners = [self._running_rows.pop(result.id) for result in ended]
        self._advanced = list(dict.fromkeys(job for job, _ in owners))
        for (job, index), result in zip(owners, ended, strict=True):
            if isinstance(result, Failure):
                self._fail(job, result.error)
            else:
                job.outputs[index] = result.output
                job.batch_size = max(job.batch_size, len(self._advanced))
        results, self._failures = self._failures, []
        done = [job for job in self._advanced if len(job.outputs) == job.split.count]
        return [*results, *map(self._answer, done)]

    def progress(self) -> list[Progress]:
        """Only of jobs that take more than one call, up to their end."""
        advanced, self._advanced = self._advanced, []
        for job in advanced:
            job.has_progress |= job.id in self._jobs
        shown = (job for job in advanced if job.has_progress)
        return [Progress(job.id, len(job.outputs) / job.split.count) for job in shown]

    def drop(self, job_id: str) -> None:
        dropped = self._jobs.pop(job_id, None)
        for row_id in [key for key, (job, _) in self._running_rows.items() if job is dropped]:
            del self._running_rows[row_id]
            super().drop(row_id)

    def _next_rows(self) -> list[Request]:
        """Single rows all go. The oldest list gets half a call, and the shortest get the rest."""
        singles = [job for job in self._jobs.values() if job.split.count == 1]
        lists = [job for job in self._jobs.values() if job.split.count > 1]
        rows: list[Request] = []
        load = sum(self._read(job, 1, rows) for job in singles)
        if lists:
            load += self._read(lists[0], 1 / 2, rows)
        for job in sorted(lists, key=lambda job: job.rows_left):
            load += self._read(job, 1 - load, rows)
        return [row for row in rows if row.id in self._running_rows]

    def _read(self, job: _Job, share: float, rows: list[Request]) -> float:
        """Adds rows of `job` until they take `share` of a call. Gives the share that they take."""
        load = 0.0
        while job.rows_left and job.id in self._jobs and round(share - load, 6) > 0:
            try:
                row = job.split.read(job.rows_read)
            except Exception as error:
                self._fail(job, error)
                break
            rows.append(Request(f"{job.id}/{job.rows_read}", row, {}))
            self._running_rows[rows[-1].id] = job, job.rows_read
            job.rows_read += 1
            job.tokens += row.length
            job.warnings.update(row.warnings)
            by_tokens = row.length / self._model.tokens_per_call if job.split.count > 1 else 0
            load += max(by_tokens, 1 / self._max_rows)
        job.load += load
        return load

    def _fail(self, job: _Job, error: Exception) -> None:
        if job.id in self._jobs:
            self.drop(job.id)
            self._failures.append(Failure(job.id, error))

    def _answer(self, job: _Job) -> Answer:
        del self._jobs[job.id]
        self._load_per_job += (min(job.load, 1) - self._load_per_job) / 4
        output = job.split.combine([job.outputs[index] for index in range(job.split.count)])
        return Answer(job.id, output, job.batch_size, sorted(job.warnings), Usage(job.tokens, 0))
