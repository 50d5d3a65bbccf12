"""Tells the worker about states, costs and, for Flower, a sample of the jobs."""

import time
from collections import Counter
from typing import Any

from celeriac._jobs import Record
from celeriac._queue.settlements import Outcome
from celeriac_workers import events
from celeriac_workers.replica.hosted import Hosted
from celeriac_workers.replica.link import Link, Report

_REPORT_EVERY_S = 0.2
_ROWS_PER_S = 20
_ROWS_IN_A_BURST = 200
# Until a model has answered this many batches, gateways have little to base an ETA on.
_EAGER_BATCHES = 3


class Reporter:
    def __init__(self, link: Link[Any]) -> None:
        self._link = link
        self._next_report = 0.0
        self._changed: dict[str, Hosted] = {}
        self._finished: Counter[str] = Counter()
        self._batches: Counter[str] = Counter()
        self._events: list[events.Event] = []
        self._shown: set[str] = set()
        self._row_allowance, self._allowance_at = float(_ROWS_IN_A_BURST), time.monotonic()

    def state_changed(self, model: Hosted) -> None:
        signatures = (
            {model.name: model.signature} if model.state == "ready" and model.signature else {}
        )
        self._link.send(Report(models={model.name: model.info()}, signatures=signatures))

    def started(self) -> None:
        self._link.send(Report(has_started=True))

    def done(self) -> None:
        self._next_report = 0
        self.flush()
        self._link.send(Report(is_done=True))

    def dying(self, cause: str) -> None:
        self._link.send(Report(fatal_error=cause))

    def claimed(self, records: list[Record]) -> None:
        now = time.monotonic()
        earned = (now - self._allowance_at) * _ROWS_PER_S
        self._row_allowance, self._allowance_at = (
            min(self._row_allowance + earned, _ROWS_IN_A_BURST),
            now,
        )
        sample = records[: int(self._row_allowance)]
        self._row_allowance -= len(sample)
        self._shown.update(record.id for record in sample)
        if sample:
            # At once, since the call that follows may be long.
            self._link.send(
                Report(events=[event for record in sample for event in events.begun(record)])
            )

    def ended(self, model: Hosted, ended: list[tuple[Record, Outcome]]) -> None:
        for record, outcome in ended:
            if record.id in self._shown:
                self._shown.remove(record.id)
            elif outcome.status == "failed":
                self._events += events.begun(record)
            else:
                continue
            self._events.append(events.ended(record, outcome.status, outcome.error))
        self._changed[model.name] = model
        self._finished[model.name] += len(ended)
        self._batches[model.name] += 1
        if self._batches[model.name] <= _EAGER_BATCHES:
            self._next_report = 0

    def dropped(self, record: Record) -> None:
        if record.id in self._shown:
            self._shown.remove(record.id)
            self._events.append(events.ended(record, "canceled", None))

    def flush(self) -> None:
        if (self._changed or self._events) and time.monotonic() >= self._next_report:
            models = {name: model.info() for name, model in self._changed.items()}
            self._link.send(
                Report(models=models, finished=dict(self._finished), events=self._events)
            )
            self._changed, self._finished, self._events = {}, Counter(), []
            self._next_report = time.monotonic() + _REPORT_EVERY_S
