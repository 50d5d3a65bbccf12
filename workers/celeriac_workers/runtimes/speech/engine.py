"""Feeds the windows of many recordings to one engine, in which they share each step."""

import time
from collections.abc import Sequence
from pathlib import Path

from celeriac_workers.runtimes.base import Engine, Failure, Piece, Progress, Request, Result
from celeriac_workers.runtimes.speech.transcription import Processor, Transcription

_EXAMPLE = Path(__file__).with_name("example.ogg")


class SpeechEngine(Engine):
    def __init__(self, windows: Engine, processor: Processor, max_jobs: int) -> None:
        """`windows` runs a `WindowJob` for each recording at a time, under the recording's id."""
        self.examples = [_EXAMPLE.read_bytes()]
        self._windows, self._processor, self._max_jobs = windows, processor, max_jobs
        self._jobs: dict[str, Transcription] = {}
        self._reading: list[str] = []
        """The jobs that have no window in the engine."""
        self._ended: list[Transcription] = []
        self._has_decoded = False

    def __len__(self) -> int:
        return len(self._jobs)

    def room(self) -> int:
        return min(self._windows.room(), max(0, self._max_jobs - len(self)))

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        refused = []
        for request in requests:
            try:
                self._jobs[request.id] = Transcription(request, self._processor)
            except Exception as error:
                refused.append(Failure(request.id, error))
            else:
                self._reading.append(request.id)
        return refused

    def step(self) -> list[Result]:
        started, self._ended = time.perf_counter(), []
        results = [result for job_id in list(self._reading) if (result := self._read(job_id))]
        self.prompt_s = time.perf_counter() - started
        self._has_decoded = len(self._windows) > 0
        if self._has_decoded:
            results += [result for it in self._windows.step() if (result := self._record(it))]
            self.prompt_s += self._windows.prompt_s
        return results

    def decode_step_s(self, call_s: float) -> float | None:
        return call_s if self._has_decoded else None

    def pieces(self) -> list[Piece]:
        return [piece for job in (*self._jobs.values(), *self._ended) if (piece := job.piece())]

    def progress(self) -> list[Progress]:
        jobs = (*self._jobs.values(), *self._ended)
        return [progress for job in jobs if (progress := job.progress())]

    def drop(self, job_id: str) -> None:
        if job := self._jobs.pop(job_id, None):
            job.close()
            self._windows.drop(job_id)
            self._reading = [other for other in self._reading if other != job_id]

    def _read(self, job_id: str) -> Result | None:
        try:
            window = self._jobs[job_id].next_window()
        except Exception as error:
            return self._fail(Failure(job_id, error))
        if window is None:
            return self._answer_if_done(job_id)
        self._reading.remove(job_id)
        refused = self._windows.join([window])
        return self._fail(refused[0]) if refused else None

    def _record(self, window: Result) -> Result | None:
        if isinstance(window, Failure):
            return self._fail(window)
        try:
            self._jobs[window.id].add(window.output, window.batch_size)
        except Exception as error:
            # A tokenizer that fails on one job's tokens has done the others no harm.
            return self._fail(Failure(window.id, error))
        self._reading.append(window.id)
        return self._answer_if_done(window.id)

    def _answer_if_done(self, job_id: str) -> Result | None:
        job = self._jobs[job_id]
        if not job.is_done:
            return None
        self.drop(job_id)
        self._ended.append(job)
        return job.answer()

    def _fail(self, failure: Failure) -> Failure:
        self.drop(failure.id)
        return failure
