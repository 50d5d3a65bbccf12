"""Micro-batching for a `Predictor`: forms the calls, and finds the culprit when one fails."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from celeriac._running import ModelCall, RunningJob
from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import (
    Annotated,
    Answer,
    Engine,
    Failure,
    Predictor,
    Request,
    Result,
    is_out_of_memory,
)

Call = list[Request]


class BrokenProcess(Exception):
    """Calls fail here whatever their input, so no failure can be put down to a job."""


class WrongOutputs(Exception):
    pass


def form_calls(requests: Sequence[Request], rows: Sequence[int], max_rows: int) -> Iterator[Call]:
    """Only equal params share a call. A job with too many rows goes alone."""
    by_params: dict[bytes, list[tuple[Request, int]]] = {}
    for request, count in zip(requests, rows, strict=True):
        key = msgspec.json.encode(request.params, order="sorted") if request.params else b""
        by_params.setdefault(key, []).append((request, count))
    for members in by_params.values():
        call: Call = []
        call_rows = 0
        for request, count in members:
            if call and call_rows + count > max_rows:
                yield call
                call, call_rows = [], 0
            call.append(request)
            call_rows += count
        yield call


class Batcher(Engine):
    """Each step is one model call. A call that fails is run again in halves.

    A job that fails alone is blamed only once a later call has worked: an input can break its
    process, as a device-side assert does, and then the other jobs fail too.
    """

    def __init__(self, predictor: Predictor, max_rows: int) -> None:
        self.examples = predictor.examples
        self.open_jobs: Callable[[list[str]], list[RunningJob]] = _unwatched
        """Gives `current_jobs()` for the ids of a call."""
        self._predictor = predictor
        self._max_rows = self._max_rows_at_join = max_rows
        self._rows_per_job = 1.0
        self._calls: deque[Call] = deque()
        self._unconfirmed: list[Failure] = []
        self._known_good: Request | None = None
        self._has_failed = False

    @property
    def max_jobs(self) -> int:
        return max(1, round(self._max_rows / self._rows_per_job))

    def __len__(self) -> int:
        return sum(map(len, self._calls)) + len(self._unconfirmed)

    def room(self) -> int:
        return 0 if self._calls or self._unconfirmed else self.max_jobs

    def join(self, requests: Sequence[Request]) -> list[Failure]:
        rows = [max(1, self._predictor.rows(request.input)) for request in requests]
        self._rows_per_job += (min(sum(rows) / len(rows), self._max_rows) - self._rows_per_job) / 2
        self._max_rows_at_join = self._max_rows
        self._calls.extend(form_calls(requests, rows, self._max_rows))
        return []

    def step(self) -> list[Result]:
        if not self._calls:
            self._check_health()
            return self._confirm()
        call = self._calls.popleft()
        try:
            outputs = self._predict(call)
        except Exception as error:
            return self._recover(call, error)
        self._known_good = call[0]
        answers = [
            _answer(request, output, len(call))
            for request, output in zip(call, outputs, strict=True)
        ]
        return [*self._confirm(), *answers]

    def drop(self, job_id: str) -> None:
        calls = ([request for request in call if request.id != job_id] for call in self._calls)
        self._calls = deque(filter(None, calls))
        self._unconfirmed = [failure for failure in self._unconfirmed if failure.id != job_id]

    def _predict(self, call: Call) -> Sequence[Any]:
        with ModelCall(lambda: self.open_jobs([request.id for request in call])):
            outputs = self._predictor.predict([request.input for request in call], call[0].params)
        if not isinstance(outputs, list | tuple) and not getattr(outputs, "ndim", 0):
            raise WrongOutputs(
                f"predict must return a list of outputs, not {type(outputs).__name__}."
            )
        if len(outputs) != len(call):
            raise WrongOutputs(f"predict returned {len(outputs)} outputs for {len(call)} inputs.")
        return outputs if isinstance(outputs, list) else _rows_of(outputs)

    def _recover(self, call: Call, error: Exception) -> list[Result]:
        # These come from a model that is working as written.
        is_deliberate = isinstance(error, InvalidInput | WrongOutputs)
        is_first_trouble = not self._has_failed and self._known_good is None
        if not is_deliberate:
            self._has_failed = True
            _check_cuda()

        if len(call) > 1:
            middle = (len(call) + 1) // 2
            self._calls.extendleft([call[middle:], call[:middle]])
            if is_out_of_memory(error):
                rows = sum(self._predictor.rows(request.input) for request in call[:middle])
                self._max_rows = max(1, min(self._max_rows, rows))
            return []
        if is_out_of_memory(error):
            # It was this input, not the size of its batch.
            self._max_rows = self._max_rows_at_join
        if is_deliberate or is_first_trouble or not self._predictor.can_break_process:
            return [Failure(call[0].id, error)]
        self._unconfirmed.append(Failure(call[0].id, error))
        return []

    def _check_health(self) -> None:
        cause = self._unconfirmed[0].error
        if self._known_good is None:
            raise BrokenProcess("no call has worked in this process") from cause
        if _has_paths(self._known_good.input):  # Its files went when its job ended.
            return
        try:
            self._predict([self._known_good])
        except Exception:
            raise BrokenProcess(
                "after a failed call, an input that had worked failed too"
            ) from cause

    def _confirm(self) -> list[Result]:
        confirmed, self._unconfirmed = self._unconfirmed, []
        return list(confirmed)


def _has_paths(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_paths, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Path)


def _unwatched(ids: list[str]) -> list[RunningJob]:
    return list(map(RunningJob, ids))


def _answer(request: Request, output: Any, batch_size: int) -> Answer:
    if isinstance(output, Annotated):
        return Answer(request.id, output.output, batch_size, output.warnings, output.usage)
    return Answer(request.id, output, batch_size)


def _rows_of(outputs: Any) -> list[Any]:
    # Iterating a DataFrame gives its column names.
    return list(outputs.to_dict("records") if hasattr(outputs, "columns") else outputs)


def _check_cuda() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise BrokenProcess("its CUDA context is broken") from error
