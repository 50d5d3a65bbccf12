"""A server span for each request. It is imported only when traces are on.

FastAPI's and Starlette's own would record the query, which may hold a job's params, and would miss
the requests that `shortcut.py` takes past the router.
"""

from http import HTTPMethod

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from celeriac._tracing.propagation import context_of
from celeriac_api.access import PROBES
from celeriac_api.shortcut import route_of

_POLLED = (*PROBES, "/metrics")


class TraceRequests:
    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            await self._app(scope, receive, send)
            return
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "_OTHER"
        with self._tracer.start_as_current_span(
            method,
            context_of(Headers(scope=scope)),
            SpanKind.SERVER,
            {"http.request.method": method, "url.scheme": scope["scheme"]},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:

            async def send_and_note(message: Message) -> None:
                if message["type"] == "http.response.start":
                    span.set_attribute("http.response.status_code", message["status"])
                    if message["status"] >= 500:
                        _fail(span, str(message["status"]))
                await send(message)

            try:
                await self._app(scope, receive, send_and_note if span.is_recording() else send)
            except Exception as error:
                _fail(span, type(error).__name__)
                raise
            finally:
                if span.is_recording() and (route := route_of(scope)):
                    span.update_name(f"{method} {route}")
                    span.set_attributes({"http.route": route, "url.path": scope["path"]})


def _fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
