"""What a collector gets from a real gateway, worker and replicas."""

import asyncio
import signal
import threading

import celery
import msgspec
import pytest
from opentelemetry.sdk.trace import TracerProvider

from celeriac import AsyncClient, Client
from tests.harness import ROOT, eventually
from tests.system.test_monitoring import metrics
from tests.traces.collector import Caller, running_collector
from tests.upstream.scripted import document, scripted_upstream, stream, text

PREDICT = "POST /v1/models/{model}/predict"


@pytest.fixture(scope="module")
def collector():
    with running_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def upstream():
    with scripted_upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def api(shared_stack, collector, upstream):
    stack = shared_stack
    stack.environment |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    stack.environment |= {"OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_EXPORTER_OTLP_TIMEOUT": "60"}
    stack.add_puppet("m", group="g")
    stack.add_puppet("idle", queue={"max_jobs": 1})
    stack.add_model(
        "flow", [ROOT / "tests/models/flows.py"], runtime="pipeline", source="flows.py:script"
    )
    stack.add_model(
        "chat", runtime="openai", source=upstream.url, options={"model": "m"}, group="g"
    )
    stack.start_redis()
    stack.roles = [stack.worker("--models", "m,flow,chat"), stack.gateway()]
    stack.roles[1].api.await_ready("m", "flow", "chat")
    return stack.roles[1].api


def predict(api, model, input, headers, query="", **fields):
    path = f"/v1/models/{model}/predict{query}"
    return api.post(path, json={"input": input, **fields}, headers=headers)


def test_one_trace_runs_from_the_caller_through_the_wait_to_the_batch(api, collector):
    caller = Caller()
    job = predict(api, "m", {"sleep": 0.1}, caller.headers | {"tracestate": "shop=1"}).json()

    names = (PREDICT, "send model.m", "wait model.m", "process model.m", "batch model.m")
    spans = request, send, wait, process, batch = [collector.span(n, caller.trace) for n in names]
    assert [it.parent for it in spans] == [caller.id, request.id, send.id, send.id, process.id]
    assert [it.kind for it in spans] == ["SERVER", "PRODUCER", "INTERNAL", "CONSUMER", "CONSUMER"]
    assert (request.service, process.service) == ("celeriac-gateway", "celeriac-replica")
    assert {it.state for it in spans} == {"shop=1"}
    assert not any(it.is_error for it in spans)
    assert request.attributes["http.response.status_code"] == 200
    for span, operation in ((send, "send"), (process, "process")):
        expected = {
            "messaging.system": "celeriac",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": "model.m",
            "messaging.message.id": job["id"],
        }
        assert expected.items() <= span.attributes.items()
    assert process.attributes["celeriac.job.status"] == "succeeded"
    assert wait.end == process.start
    assert 0.1 <= batch.end - batch.start <= process.end - process.start


def test_no_protocol_s_probe_is_traced(api, collector):
    caller = Caller()
    for path in ("/healthz", "/ping", "/v2/health/live", "/v2/health/ready", "/v1/models"):
        api.get(path, headers=caller.headers)

    last = collector.span("GET /v1/models", caller.trace)
    assert [it for it in collector.spans if it.trace == caller.trace] == [last]


def test_a_batch_and_its_jobs_link_to_each_other_and_each_wait_is_the_job_s_own(api, collector):
    callers = [Caller(), Caller(), Caller(is_sampled=False)]
    api.post("/v1/models/m/pause").raise_for_status()
    ids = [api.queue("m", n, headers=caller.headers) for n, caller in enumerate(callers)]
    eventually(lambda: api.model("m")["paused"])
    api.post("/v1/models/m/resume").raise_for_status()
    jobs = [api.ended(job_id) for job_id in ids]

    batch = collector.span("batch model.m", callers[0].trace)
    sends = [collector.span("send model.m", caller.trace) for caller in callers[:2]]
    assert batch.links == [send.id for send in sends]
    assert batch.attributes["messaging.batch.message_count"] == 3
    for caller, send, job in zip(callers, sends, jobs, strict=False):
        assert collector.span("process model.m", caller.trace).links == [send.id, batch.id]
        wait = collector.span("wait model.m", caller.trace)
        assert wait.end - wait.start == pytest.approx(job["timings"]["queued_s"], abs=0.05)


def test_a_pipeline_s_steps_and_requests_are_in_its_trace(api, collector, upstream):
    caller = Caller()
    upstream.replies.put(document(200, "features"))
    inner = ["call", "flow", [["call", "m", 2]]]
    orders = [["gather", ["call", "m", 1], inner], ["fetch", upstream.url]]
    assert predict(api, "flow", orders, caller.headers).status_code == 200

    eventually(lambda: len(collector.named("process model.flow", caller.trace)) == 2)
    eventually(lambda: len(collector.named("process model.m", caller.trace)) == 2)
    collector.span(PREDICT, caller.trace)
    by_id = {span.id: span for span in collector.spans}

    def path(span):
        return [*path(by_id[span.parent]), span.name] if span.parent != caller.id else [span.name]

    run, step = ["send model.flow", "process model.flow"], ["send model.m", "process model.m"]
    assert sorted(map(path, collector.named("process model.m", caller.trace)), key=len) == [
        [PREDICT, *run, *step],
        [PREDICT, *run, *run, *step],
    ]
    _, trace, parent, _ = upstream.requests[-1][1]["traceparent"].split("-")
    assert (trace, path(by_id[parent])) == (caller.trace, [PREDICT, *run])


def test_both_clients_send_the_application_s_current_span(api, collector):
    tracer = TracerProvider().get_tracer("application")

    async def submit():
        async with AsyncClient(api.url) as client:
            await client.submit("m", 1)

    with Client(api.url) as client:
        calls = [
            lambda: client.predict("m", 1),
            lambda: list(client.map("m", [1])),
            lambda: asyncio.run(submit()),
        ]
        for call in calls:
            with tracer.start_as_current_span("checkout") as span:
                call()
            collector.span("process model.m", f"{span.get_span_context().trace_id:032x}")


def test_a_celery_client_s_header_is_continued_and_a_bad_one_ignored(api, collector, shared_stack):
    caller, url = Caller(), shared_stack.redis_url
    with celery.Celery(broker=url, backend=url) as app:
        results = [
            app.send_task("model.m", args=[1], queue="model.m", headers=headers)
            for headers in ({}, {"traceparent": 7}, {"traceparent": "00-0"}, caller.headers)
        ]
        assert [result.get(60)["echo"] for result in results] == [1] * 4

    assert collector.span("process model.m", caller.trace).parent == caller.id
    assert [bool(collector.of_job(result.id)) for result in results] == [False] * 3 + [True]


def test_a_caller_that_does_not_sample_leaves_no_span_and_nothing_in_redis(
    api, collector, shared_stack
):
    unsampled, sampled = Caller(is_sampled=False), Caller()
    jobs = [
        predict(api, "flow", [["call", "m", 1]], it.headers).json() for it in (unsampled, sampled)
    ]

    for name in (PREDICT, "process model.flow", "process model.m"):
        collector.span(name, sampled.trace)
    assert unsampled.trace not in {span.trace for span in collector.spans}
    assert not collector.of_job(jobs[0]["steps"][0]["id"])
    entries = [shared_stack.redis.get(f"celery-task-meta-{job['id']}") for job in jobs]
    assert ["trace" in msgspec.json.decode(it)["celeriac"] for it in entries] == [False, True]


@pytest.mark.parametrize(
    "traceparent",
    [b"", b"nonsense", b"\xff\xfe", b"00-%032d-%016d-01" % (0, 1), b"ff-%032d-%016d-01" % (1, 1)],
)
def test_a_bad_traceparent_begins_a_new_trace(api, collector, traceparent):
    job = predict(api, "m", 1, {"traceparent": traceparent}).json()

    trace = eventually(lambda: collector.of_job(job["id"]))[0].trace
    assert collector.span(PREDICT, trace).parent == ""
    assert int(trace, 16) > 1


@pytest.mark.parametrize(
    "tracestate", ["no member", ",".join(f"k{n}={'v' * 99}" for n in range(9))]
)
def test_a_bad_or_long_tracestate_is_dropped_alone(api, collector, tracestate):
    caller = Caller()
    predict(api, "m", 1, caller.headers | {"tracestate": tracestate})

    assert collector.span("process model.m", caller.trace).state == ""


@pytest.mark.parametrize(
    ("model", "input", "error_type"),
    [
        ("m", {"say": "secret"}, None),
        ("m", {"do": "raise", "name": "secret"}, "model_error"),
        ("flow", [["fail", "secret code", "secret message"]], "_OTHER"),
    ],
)
def test_nothing_that_a_caller_sent_or_a_model_wrote_is_exported(
    api, collector, model, input, error_type
):
    caller = Caller()
    headers = caller.headers | {
        "Idempotency-Key": caller.id + "secret",
        "Authorization": "Bearer secret",
        "baggage": "user=secret",
    }
    fields = {"params": {"secret": "secret"}, "metadata": {"secret": "secret"}}
    assert "secret" in predict(api, model, input, headers, "?secret=secret", **fields).text
    api.get("/secret", headers=caller.headers)

    process = collector.span(f"process model.{model}", caller.trace)
    assert (process.is_error, process.attributes.get("error.type")) == (
        bool(error_type),
        error_type,
    )
    collector.span("GET", caller.trace)
    assert not [body for body in collector.bodies if b"secret" in body]


def test_a_refusal_and_an_end_in_the_queue_are_shown(api, collector):
    waiting, refused = Caller(), Caller()
    job_id = api.queue("idle", 1, headers=waiting.headers)
    assert api.submit("idle", 2, refused.headers).status_code == 429
    api.post(f"/v1/jobs/{job_id}/cancel", headers=waiting.headers).raise_for_status()

    assert collector.span("send model.idle", refused.trace).attributes["error.type"] == "queue_full"
    collector.span("POST /v1/jobs/{id}/cancel", waiting.trace)
    settle = collector.span("settle model.idle", waiting.trace)
    assert (settle.attributes["celeriac.job.status"], settle.is_error) == ("canceled", False)
    assert collector.span("wait model.idle", waiting.trace).parent == settle.parent


def test_the_first_token_is_in_the_trace_and_the_metrics(api, collector, upstream):
    caller, first, rest = Caller(), threading.Event(), threading.Event()
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    end = text("b"), text("c", "stop"), usage, "data: [DONE]\n\n"
    upstream.replies.put(stream(first, text("a"), rest, *end))
    job_id = api.queue("chat", "Hello", headers=caller.headers)
    api.await_running(job_id)
    with Client(api.url) as client:
        threading.Timer(0.2, first.set).start()
        assert next(client.job(job_id).stream()) == "a"
    threading.Timer(0.2, rest.set).start()
    timings = api.ended(job_id)["timings"]

    process = collector.span("process model.chat", caller.trace)
    before_s = process.events["first_token"] - process.start
    after_s = process.end - process.events["first_token"]
    assert min(before_s, after_s) > 0.19
    assert process.attributes["gen_ai.usage.output_tokens"] == 3
    seen = metrics(api)
    assert (seen["tokens_total", "chat", "input"], seen["tokens_total", "chat", "output"]) == (7, 3)
    assert seen["time_to_first_token_seconds_sum", "chat"] == pytest.approx(
        timings["queued_s"] + before_s, abs=0.05
    )
    assert seen["time_per_output_token_seconds_sum", "chat"] == pytest.approx(after_s / 2, abs=0.03)
    assert ("time_to_first_token_seconds_count", "m") not in seen


def test_a_stream_on_openai_s_route_is_traced(api, collector, upstream):
    caller, body = Caller(), {"model": "chat", "prompt": "Hello", "stream": True}
    upstream.replies.put(stream(text("a", "stop"), "data: [DONE]\n\n"))
    api.post("/v1/completions", json=body, headers=caller.headers).raise_for_status()

    request = collector.span("POST /v1/completions", caller.trace)
    assert collector.span("send model.chat", caller.trace).parent == request.id


def test_a_job_that_kills_its_replica_ends_in_an_error(api, collector):
    caller = Caller()
    predict(api, "flow", [["exit"]], caller.headers, "?wait_s=80")

    settle = collector.span("settle model.flow", caller.trace)
    assert (settle.service, settle.attributes["error.type"]) == ("celeriac-worker", "model_crashed")


def test_a_collector_that_hangs_holds_up_no_job_and_no_shutdown(api, collector, shared_stack):
    """It stops the processes, so it comes last."""
    collector.answering.clear()
    first = Caller()
    predict(api, "m", 0, first.headers)
    collector.span("process model.m", first.trace)

    assert [api.predict("m", n).json()["output"]["echo"] for n in range(20)] == [*range(20)]
    for role in shared_stack.roles:
        role.send(signal.SIGTERM)
    for role in shared_stack.roles:
        role.popen.wait(25)  # OpenTelemetry alone would wait for 30 s.
        assert "Traceback" not in role.log().replace("in its model.\nTraceback", "")
