"""Redis going away, and the ways of reaching it."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import celery
import pytest
import redis

from benchmarks import load
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.leases import LEASE_S
from celeriac._queue.startup import FORMAT_VERSION, prepare
from celeriac.errors import ConfigError
from tests.harness import ROOT, eventually, free_port


def test_work_and_waiters_resume_after_three_restarts_under_load(stack, gate):
    stack.add_puppet("echo")
    stack.add_puppet("held")
    server = stack.start_redis()
    stack.worker()
    api = stack.gateway().api
    api.await_ready("echo", "held")

    def request(n):
        return load.post("/v1/models/echo/jobs", {"input": n})

    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(api.predict, "held", {"gate": gate.name})
        traffic = pool.submit(load.open_loop, api.port, request, [(100, 5)])
        eventually(lambda: stack.journal("held") and stack.journal("echo"))
        for _ in range(3):
            server.stop(signal.SIGKILL)
            refused = api.submit("echo", "refused")
            assert (refused.status_code, refused.json()["code"]) == (503, "store_unavailable")
            assert refused.headers["retry-after"]
            assert (api.get("/healthz").status_code, api.get("/readyz").status_code) == (200, 503)
            server.start()
            eventually(lambda: api.predict("echo", "back").status_code == 200)
        gate.open()

    assert waiter.result().status_code == 200
    assert {reply.status for reply in traffic.result()} <= {202, 503}
    for reply in traffic.result():
        if reply.status == 202:
            assert api.ended(reply.json()["id"])["output"]["echo"] == reply.number
    eventually(lambda: not stack.leftovers())


def test_a_pipeline_answers_every_accepted_run_through_cut_connections_and_a_restart(stack):
    stack.add_puppet("echo")
    flows = [ROOT / "tests" / "models" / "flows.py"]
    stack.add_model("flow", flows, runtime="pipeline", source="flows.py:script", max_concurrency=8)
    server = stack.start_redis()
    stack.worker()
    api = stack.gateway().api
    api.await_ready("echo", "flow")

    def request(n):
        return load.post("/v1/models/flow/jobs", {"input": [["call", "echo", n]]})

    def await_progress():
        before = len(stack.inputs_seen("echo"))
        eventually(lambda: traffic.done() or len(stack.inputs_seen("echo")) > before + 20)

    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(load.open_loop, api.port, request, [(200, 4)])
        for _ in range(5):
            await_progress()
            stack.redis.client_kill_filter(_type="normal")
        server.stop(signal.SIGKILL)
        server.start()

    accepted = [reply for reply in traffic.result() if reply.status == 202]
    assert len(accepted) > 100
    for reply in accepted:
        assert api.ended(reply.json()["id"])["output"][0]["echo"] == reply.number
    eventually(lambda: not stack.leftovers())


def test_a_stall_longer_than_a_lease_costs_no_worker_its_jobs(stack, gate):
    stack.add_puppet("echo")
    server, api = stack.start_redis(), stack.gateway().api
    workers = [stack.worker(), stack.worker()]
    stack.keeper()
    api.await_ready("echo", replicas=2)
    ids = []
    for _ in workers:
        ids.append(api.queue("echo", {"gate": gate.name}))
        api.await_running(ids[-1])

    # One worker is the last to come back, as after a timeout and a slow reconnect.
    for process in (server, workers[0]):
        process.send(signal.SIGSTOP)
    time.sleep(LEASE_S + 1)
    server.send(signal.SIGCONT)
    for _ in range(2):
        stamp = stack.redis.get("celeriac:last_tick")
        eventually(lambda stamp=stamp: stack.redis.get("celeriac:last_tick") != stamp)
    workers[0].send(signal.SIGCONT)
    gate.open()

    assert [api.ended(job_id)["attempts"] for job_id in ids] == [1, 1]
    assert 'celeriac_replica_restarts_total{model="echo"} 0.0' in api.get("/metrics").text


def test_gateways_and_workers_register_their_models_again_in_an_emptied_redis(stack):
    stack.add_puppet("known-to-the-gateway")
    stack.start_redis()
    api = stack.gateway().api
    stack.add_puppet("served")
    stack.worker("--models", "served")
    api.await_ready("served")

    stack.redis.flushall()

    eventually(lambda: api.get("/v1/models").json()["models"] == ["known-to-the-gateway", "served"])
    assert api.predict("served", 1).status_code == 200


def test_a_full_redis_that_lacks_the_library_still_gives_up_its_jobs(stack, gate):
    stack.add_puppet("echo")
    stack.start_redis()
    stack.worker()
    api = stack.gateway().api
    api.await_running(api.queue("echo", {"gate": gate.name}))
    job_id = api.queue("echo", "waiting")
    stack.redis.config_set("maxmemory", 1)
    stack.redis.function_flush()

    gate.open()

    assert api.ended(job_id)["output"]["echo"] == "waiting"
    assert api.submit("echo", 1).json()["limit"] == "redis_memory"
    assert stack.redis.function_list() == []
    stack.redis.config_set("maxmemory", 0)
    assert api.predict("echo", 2).json()["output"]["echo"] == 2
    assert len(stack.redis.function_list()) == 1


def test_a_redis_that_may_lose_jobs_is_warned_of(stack):
    stack.start_redis("--appendonly", "no", "--maxmemory-policy", "allkeys-lru")

    keeper = stack.keeper()

    eventually(lambda: "eviction policy is allkeys-lru" in keeper.log())
    eventually(lambda: "no persistence" in keeper.log())


def test_data_of_a_later_format_is_refused(stack):
    stack.start_redis()
    connection = BlockingConnection(stack.redis_access)
    assert connection.run(prepare(connection)) == []
    assert int(stack.redis.get("celeriac:format")) == FORMAT_VERSION

    stack.redis.incr("celeriac:format")

    with pytest.raises(ConfigError, match="Upgrade Celeriac"):
        connection.run(prepare(connection))


def test_a_url_with_tls_and_a_password_works_for_every_role(stack):
    key, certificate, port = stack.folder / "key.pem", stack.folder / "cert.pem", free_port()
    make_certificate = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*make_certificate.split(), *names, "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    stack.start_redis(*tls, "--tls-auth-clients", "no")
    stack.redis.config_set("requirepass", "p@ss/word")
    url = f"rediss://:p%40ss%2Fword@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
    assert redis.Redis.from_url(url).ping()
    stack.add_puppet("echo")

    serve = stack.serve("--redis-url", url, flower=True)

    job_id = serve.api.predict("echo", 1).raise_for_status().json()["id"]
    eventually(lambda: job_id in serve.api.get("/v1/jobs").text)
    eventually(
        lambda: (
            "celeriac-"
            in serve.api.get(f"http://127.0.0.1:{stack.flower_port}/workers?json=1").text
        )
    )
    checked = url + "&ssl_cert_reqs=required"
    with celery.Celery(broker=checked, backend=checked) as app:
        echo = app.signature("model.echo", queue="model.echo")
        assert (echo.clone([1]) | echo.clone()).delay().get(60)["echo"]["echo"] == 1
    assert "p@ss" not in serve.log()
    assert "p%40ss" not in serve.log()
