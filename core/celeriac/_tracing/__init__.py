"""Turns OpenTelemetry traces on, if the environment asks. Only then is OpenTelemetry imported."""

import atexit
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from celeriac._tracing.spans import JobSpans

log = logging.getLogger(__name__)

spans: "JobSpans | None" = None
"""None while traces are off."""
_provider: "TracerProvider | None" = None
_was_started = False


def is_wanted(environment: Mapping[str, str]) -> bool:
    """Raises ValueError for variables that ask for traces in a way that can't work."""
    otel = {
        name.removeprefix("OTEL_"): value.strip()
        for name, value in environment.items()
        if name.startswith("OTEL_") and value.strip()
    }

    def otlp(setting: str) -> str | None:
        return otel.get(f"EXPORTER_OTLP_TRACES_{setting}") or otel.get(f"EXPORTER_OTLP_{setting}")

    exporter = otel.get("TRACES_EXPORTER", "otlp").lower()
    if not otel or exporter == "none" or otel.get("SDK_DISABLED", "").lower() == "true":
        return False
    if exporter != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter}.")
    if (protocol := otlp("PROTOCOL")) not in (None, "http/protobuf"):
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, not {protocol}.")
    # There is no default, since a platform may set other OTEL_ variables in every container.
    endpoint = urlsplit(otlp("ENDPOINT") or "")
    if endpoint.scheme not in ("http", "https") or not endpoint.hostname:
        raise ValueError("set OTEL_EXPORTER_OTLP_ENDPOINT to a URL such as http://collector:4318.")
    return True


def start(role: str, is_child: bool = False) -> None:
    """A role runs on without traces. A child leaves it to its parent to say why they are off."""
    global spans, _provider, _was_started
    if _was_started:
        return
    _was_started, level = True, logging.DEBUG if is_child else logging.WARNING
    try:
        if is_wanted(os.environ):
            from celeriac._tracing.export import new_provider
            from celeriac._tracing.spans import JobSpans

            _provider = new_provider(role)
            spans = JobSpans(_provider.get_tracer("celeriac"))
            atexit.register(stop)
    except ImportError:
        log.log(level, "Traces are off: OTEL_* variables need `pip install '.[otel]'`.")
    except ValueError as error:
        log.log(level, "Traces are off: %s", error)


def stop() -> None:
    """Send the last spans. A process that ends with no exit handlers must call this itself."""
    global _provider
    if provider := _provider:
        from celeriac._tracing.export import shut_down

        _provider = None
        shut_down(provider)
