"""An OTLP/HTTP receiver on loopback, which decodes what it is sent."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.harness import eventually


class Caller:
    """A span of some application, and the headers that it would send."""

    def __init__(self, is_sampled=True):
        self.trace, self.id = os.urandom(16).hex(), os.urandom(8).hex()
        self.headers = {"traceparent": f"00-{self.trace}-{self.id}-0{is_sampled:d}"}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.spans, self.answering = [], [], threading.Event()
        self.answering.set()

    def named(self, name, trace=None):
        return [it for it in self.spans if it.name == name and trace in (None, it.trace)]

    def span(self, name, trace):
        """Waits for the trace's only span of this name."""
        (span,) = eventually(lambda: self.named(name, trace), timeout_s=30)
        return span

    def of_job(self, job_id):
        return [it for it in self.spans if it.attributes.get("messaging.message.id") == job_id]


@contextmanager
def running_collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            collector.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append(body)
        for source in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = _plain(source.resource.attributes)["service.name"]
            self.server.spans += [
                _decoded(span, service) for scope in source.scope_spans for span in scope.spans
            ]
        if not self.server.answering.is_set():
            self.server.answering.wait()
            return
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _decoded(span, service):
    return SimpleNamespace(
        name=span.name,
        service=service,
        kind=Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
        trace=span.trace_id.hex(),
        state=span.trace_state,
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        links=[link.span_id.hex() for link in span.links],
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        events={event.name: event.time_unix_nano / 1e9 for event in span.events},
        attributes=_plain(span.attributes),
        is_error=span.status.code == Status.STATUS_CODE_ERROR,
    )


def _plain(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}
