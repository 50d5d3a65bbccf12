"""W3C trace context, in the headers of a request or of a Celery message, or in a job's record."""

from collections.abc import Mapping

from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# The standard lets a longer one be dropped, and a job's record is copied whenever it is read.
_MAX_TRACESTATE_LENGTH = 512

_w3c = TraceContextTextMapPropagator()


def current_headers() -> dict[str, str]:
    """Empty outside any span."""
    headers: dict[str, str] = {}
    _w3c.inject(headers)
    return headers


def context_of(headers: Mapping[str, str]) -> Context:
    """Empty if there is no `traceparent`, or a malformed one."""
    if len(headers.get("tracestate", "")) > _MAX_TRACESTATE_LENGTH:
        headers = {"traceparent": headers.get("traceparent", "")}
    return _w3c.extract(headers, Context())
