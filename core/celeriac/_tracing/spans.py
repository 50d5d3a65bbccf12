"""A job's spans, by OpenTelemetry's messaging conventions.

Attributes are ids, names, counts and error codes. Nothing that a caller sent or a model wrote may
go in one, so no exception is recorded either.
"""

import re
import time
from collections.abc import Awaitable, Iterable, Sequence

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer

from celeriac import _messages as messages
from celeriac._jobs import Record
from celeriac._queue.lookup import Live
from celeriac._queue.settlements import Outcome
from celeriac._queue.submissions import Submission
from celeriac._tracing.propagation import context_of, current_headers
from celeriac.errors import CeleriacError

Attributes = dict[str, str | int]

# A pipeline may fail with a code of its own, which could be any text.
_ERROR_CODE = re.compile(r"[a-z_]{1,40}")


class JobSpans:
    """`now` is Redis's time, as a record's times are. Spans are on this machine's clock."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._processing: dict[str, Span] = {}

    async def send(self, submission: Submission, enqueue: Awaitable[Live | str]) -> Live | str:
        """Awaits `enqueue` in a span, which the job's later spans have as their parent."""
        if not trace.get_current_span().is_recording():
            return await enqueue
        with self.tracer.start_as_current_span(
            _name("send", submission.model),
            kind=SpanKind.PRODUCER,
            attributes=_operation("send", submission.model),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            submission.trace = current_headers()
            try:
                job = await enqueue
            except CeleriacError as error:
                _fail(span, error.code)
                raise
            if isinstance(job, str):
                span.set_attributes({"messaging.message.id": job, "celeriac.replayed": True})
            else:  # A canary may have taken it.
                span.update_name(_name("send", job.record.model))
                span.set_attributes(_operation("send", job.record.model))
                span.set_attributes(_message(job.record))
            return job

    def claimed(self, record: Record, payload: bytes | None, now: float) -> None:
        if record.stock and payload:
            record.trace = messages.trace_headers(payload)
        if not record.trace:
            return
        parent = context_of(record.trace)
        if not (sent := trace.get_current_span(parent).get_span_context()).is_valid:
            return
        started_ns = _local_ns(record.started_at or now, now)
        self._waited(record, now, started_ns)
        self._processing[record.id] = self.tracer.start_span(
            _name("process", record.model),
            parent,
            SpanKind.CONSUMER,
            _operation("process", record.model) | _message(record),
            [Link(sent)],
            started_ns,
        )

    def enter(self, job_id: str) -> None:
        """Make a claimed job's span the current one, for the rest of this `contextvars.Context`."""
        if span := self._processing.get(job_id):
            context.attach(trace.set_span_in_context(span))

    def batch(self, records: Sequence[Record], seconds: float) -> None:
        """A call of a model has just ended these jobs.

        A span has one parent, so this one lies in the first job's trace, and the others link to it.
        """
        jobs = [
            (record, span)
            for record in records
            if (span := self._processing.get(record.id)) and span.is_recording()
        ]
        if not jobs:
            return
        model, ended_ns = records[0].model, time.time_ns()
        batch = self.tracer.start_span(
            _name("batch", model),
            trace.set_span_in_context(jobs[0][1]),
            SpanKind.CONSUMER,
            _operation("process", model)
            | {"messaging.operation.name": "batch", "messaging.batch.message_count": len(records)},
            [_link_to_sender(record) for record, _ in jobs],
            ended_ns - round(seconds * 1e9),
        )
        batch.end(ended_ns)
        for _, span in jobs:
            span.add_link(batch.get_span_context())

    def finished(self, record: Record, outcome: Outcome, now: float) -> None:
        if span := self._processing.pop(record.id, None):
            if record.first_token_at and record.first_token_at >= (record.started_at or now):
                span.add_event("first_token", timestamp=_local_ns(record.first_token_at, now))
            span.set_attributes(_result(record, outcome))
            if outcome.error and outcome.status != "canceled":
                _fail(span, outcome.error.code)
            span.end()

    def dropped(self, job_id: str) -> None:
        """The job has ended elsewhere, or was taken back from this replica."""
        if span := self._processing.pop(job_id, None):
            span.set_attribute("celeriac.job.status", "dropped")
            span.end()

    def interrupted(self, records: Iterable[Record], now: float) -> None:
        """These jobs were ended from outside a replica: canceled, expired, or failed by a crash."""
        for record in records:
            if record.trace and record.error:
                if record.started_at is None:
                    self._waited(record, now, time.time_ns())
                span = self.tracer.start_span(
                    _name("settle", record.model),
                    context_of(record.trace),
                    SpanKind.CLIENT,
                    _operation("settle", record.model) | _message(record),
                )
                span.set_attribute("celeriac.job.status", record.status)
                span.set_attribute("celeriac.job.attempts", record.attempts)
                if record.status != "canceled":
                    _fail(span, record.error.code)
                span.end()

    def _waited(self, record: Record, now: float, until_ns: int) -> None:
        if record.stock:  # A Celery message doesn't say when it was sent.
            return
        self.tracer.start_span(
            _name("wait", record.model),
            context_of(record.trace or {}),
            attributes={"messaging.message.id": record.id},
            start_time=min(_local_ns(record.created_at, now), until_ns),
        ).end(until_ns)


def _fail(span: Span, code: str) -> None:
    span.set_attribute("error.type", code if _ERROR_CODE.fullmatch(code) else "_OTHER")
    span.set_status(StatusCode.ERROR)


def _name(operation: str, model: str) -> str:
    return f"{operation} {messages.task_name(model)}"


def _operation(operation: str, model: str) -> Attributes:
    return {
        "messaging.system": "celeriac",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": messages.task_name(model),
    }


def _message(record: Record) -> Attributes:
    return {"messaging.message.id": record.id, "messaging.message.body.size": record.size}


def _result(record: Record, outcome: Outcome) -> Attributes:
    usage = outcome.usage
    attributes = {
        "celeriac.job.status": outcome.status,
        "celeriac.job.attempts": record.attempts,
        "celeriac.job.batch_size": outcome.batch_size,
        "celeriac.model.version": outcome.model_version,
        "gen_ai.usage.input_tokens": usage.input_tokens if usage else None,
        "gen_ai.usage.output_tokens": usage.output_tokens if usage else None,
    }
    return {name: value for name, value in attributes.items() if isinstance(value, str | int)}


def _link_to_sender(record: Record) -> Link:
    sender = trace.get_current_span(context_of(record.trace or {}))
    return Link(sender.get_span_context(), {"messaging.message.id": record.id})


def _local_ns(moment: float, now: float) -> int:
    return time.time_ns() - round((now - moment) * 1e9)
