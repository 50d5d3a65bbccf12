"""Sends spans to the collector from a thread, and drops them if it can't keep up."""

import logging
import math
import os
import threading
import time
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

log = logging.getLogger(__name__)

_LAST_EXPORT_S = 1.0
_WARN_EVERY_S = 60.0


def new_provider(role: str) -> TracerProvider:
    """It is not made the global one, with which FastAPI would record each request's query."""
    for name, value in list(os.environ.items()):
        if name.startswith("OTEL_") and not value:  # As Compose passes on one that is not set.
            del os.environ[name]
    library_log = logging.getLogger("opentelemetry")
    library_log.propagate = False
    library_log.addHandler(_Throttled(logging.WARNING))
    resource = Resource.create({"celeriac.role": role, "process.pid": os.getpid()})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        ours = {"service.name": f"celeriac-{role}", "service.version": version("celeriac")}
        resource = resource.merge(Resource(ours))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def shut_down(provider: TracerProvider) -> None:
    """In a thread, since the provider would wait 30 s for a collector that doesn't answer."""
    thread = threading.Thread(target=provider.shutdown, daemon=True)
    thread.start()
    thread.join(_LAST_EXPORT_S)


class _Throttled(logging.Handler):
    """OpenTelemetry warns of each retry, each dropped span and each malformed header."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._shown_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if now - self._shown_at.get(record.name, -math.inf) >= _WARN_EVERY_S:
            self._shown_at[record.name] = now
            log.warning("OpenTelemetry: %s", record.getMessage())
