"""When traces are on, and what is left of them when they are off."""

import logging
import signal
import subprocess
import sys

import pytest

from celeriac._tracing import is_wanted
from celeriac._tracing.export import _Throttled
from tests.harness import eventually, free_port
from tests.traces.collector import Caller, running_collector

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"PATH": "/bin"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        (ENDPOINT, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://127.0.0.1/v1/traces"}, True),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, False),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
    ],
)
def test_an_endpoint_turns_traces_on(environment, expected):
    assert is_wanted(environment) is expected


@pytest.mark.parametrize(
    ("environment", "complaint"),
    [
        ({"OTEL_SERVICE_NAME": "shop"}, "set OTEL_EXPORTER_OTLP_ENDPOINT"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:4318"}, "to a URL such as"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf, not grpc"),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "zipkin"}, "otlp or none, not zipkin"),
    ],
)
def test_variables_that_cannot_work_are_named(environment, complaint):
    with pytest.raises(ValueError, match=complaint):
        is_wanted(environment)


def test_our_code_imports_no_opentelemetry_while_traces_are_off():
    # FastAPI and redis-py import parts of it themselves, so they come first.
    code = (
        "import sys, fastapi, redis; before = set(sys.modules);"
        "import celeriac._client.blocking, celeriac_workers.replica.__main__,"
        "celeriac_workers.pipelines.replica, celeriac_api.server as server;"
        "server.tracing.start('gateway');"
        "print(*[m for m in set(sys.modules) - before if 'tracing' in m or 'opentelemetry' in m])"
    )

    new = subprocess.check_output([sys.executable, "-c", code], text=True, env={})

    assert [m for m in new.split() if not m.startswith("aiohttp")] == ["celeriac._tracing"]


def test_without_the_extra_one_line_says_so_and_jobs_run_untraced(stack, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['opentelemetry.sdk'] = None"
    )
    stack.add_puppet("m")
    endpoint = f"http://127.0.0.1:{free_port()}"
    serve = stack.serve(
        stack.repository, PYTHONPATH=str(tmp_path), OTEL_EXPORTER_OTLP_ENDPOINT=endpoint
    )

    job = serve.api.ended(serve.api.queue("m", 1, headers=Caller().headers))

    assert job["status"] == "succeeded"
    assert b"trace" not in stack.redis.get(f"celery-task-meta-{job['id']}").split(b"celeriac")[1]
    (line,) = [line for line in serve.log().splitlines() if "OTEL" in line]
    assert "pip install '.[otel]'" in line


def test_the_last_spans_are_sent_at_shutdown_under_the_operator_s_service_name(stack):
    with running_collector() as collector:
        stack.environment |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
            "OTEL_SERVICE_NAME": "inference",
        }
        stack.add_puppet("m")
        stack.start_redis()
        roles = stack.worker(), stack.gateway()
        assert roles[1].api.predict("m", 1).status_code == 200
        assert not collector.spans

        for role in roles:
            role.send(signal.SIGTERM)

        eventually(lambda: collector.named("send model.m") and collector.named("process model.m"))
        assert {span.service for span in collector.spans} == {"inference"}
        assert not [span for span in collector.spans if span.name.startswith("GET")]


def test_a_warning_of_opentelemetry_s_is_not_repeated(caplog):
    handler = _Throttled(logging.WARNING)

    for source in ("exporter", "exporter", "queue", "exporter"):
        handler.handle(logging.makeLogRecord({"name": source, "msg": f"{source} fails"}))

    assert caplog.messages == ["OpenTelemetry: exporter fails", "OpenTelemetry: queue fails"]
