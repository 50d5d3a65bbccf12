"""The Compose file's roles as processes, on PostgreSQL, with two gateways and two workers."""

import os
import re
import signal
from collections import defaultdict

import pytest
import redis
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy import queries
from tests.deploy.compose import SERVICES, Deployment
from tests.harness import ROOT, Api, eventually


@pytest.fixture(scope="module")
def deployment(shared_stack):
    shared_stack.add_puppet("echo", batch={"max_size": 1})
    shared_stack.add_puppet("slow", {"load_gate": str(shared_stack.folder / "loaded")})
    # The model that KEDA scales, here with no worker.
    shared_stack.add_model("pegasus", runtime="seq2seq", source="google/pegasus-xsum")
    deployment = Deployment(shared_stack, gateways=2, workers=2, CPU_MODELS="echo,slow")
    deployment.gateways[0].api.await_ready("echo", replicas=2)
    return deployment


def samples(gateway):
    response = gateway.api.get("/metrics").raise_for_status()
    return [s for family in text_string_to_metric_families(response.text) for s in family.samples]


def test_jobs_cross_both_gateways_and_both_workers_and_reach_postgres(deployment, gate):
    first, second = (gateway.api for gateway in deployment.gateways)
    ids = [api.queue("echo", {"gate": gate.name}) for api in (first, second)]
    eventually(lambda: len({call["pid"] for call in deployment.stack.journal("echo")}) == 2)
    gate.open()

    for api, job_id in zip((second, first), ids, strict=True):
        assert api.ended(job_id)["output"]["echo"] == {"gate": gate.name}
    eventually(lambda: {job["id"] for job in first.get("/v1/jobs").json()["jobs"]} >= set(ids))
    assert not deployment.stack.state.exists(), "The containers' file systems are read-only."


def test_a_file_sent_to_one_gateway_is_an_input_through_the_other(deployment):
    first, second = (gateway.api for gateway in deployment.gateways)
    file_id = first.post("/v1/files", files={"file": ("a.txt", b"hello")}).json()["id"]

    echoed = second.predict("echo", {"$file": file_id}).json()["output"]["echo"]

    assert first.get(f"/v1/files/{echoed['$file']}/content").content == b"hello"
    for name, service in SERVICES.items():
        has_store = "CELERIAC_FILES_URL" in service["environment"]
        assert has_store == ("files:/files" in service.get("volumes", ())), name


def test_the_gateway_flower_and_redis_each_want_a_login(deployment):
    assert Api(deployment.gateways[0].port).submit("echo", 1).status_code == 401

    eventually(deployment.flower.is_healthy)
    flower, login = Api(deployment.flower.port), ("admin", deployment.dotenv["FLOWER_PASSWORD"])
    assert flower.get("/api/workers").status_code == 401
    eventually(lambda: len(flower.get("/api/workers", auth=login).json()) == 2)

    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", deployment.local["6379"], retry=None).ping()


def test_redis_syncs_every_write_and_evicts_nothing(deployment):
    server = redis.Redis.from_url(deployment.keeper.variables["CELERIAC_REDIS_URL"])

    assert server.config_get("appendonly", "appendfsync", "maxmemory-policy", "rdbcompression") == {
        "appendonly": "yes",
        "appendfsync": "always",
        "maxmemory-policy": "noeviction",
        "rdbcompression": "no",
    }
    assert server.config_get("auto-aof-*-size") == {"auto-aof-rewrite-min-size": str(256 * 2**20)}


def test_keda_sees_the_backlog_of_a_model_that_has_no_worker(deployment):
    first, second = deployment.gateways
    (selector,) = queries.SCALERS

    def backlog():
        return {f'{s.name}{{model="{s.labels.get("model")}"}}': s.value for s in samples(second)}

    assert backlog()[selector] == 0
    first.api.queue("pegasus", "wake up")
    eventually(lambda: backlog()[selector] == 1)


def test_every_metric_and_label_that_a_query_names_exists(deployment):
    gateway = deployment.gateways[0]
    assert gateway.api.predict("echo", 1).status_code == 200
    written = [*queries.PANELS, *queries.VARIABLES, *queries.ALERTS.values(), *queries.SCALERS]
    named = defaultdict(set)
    for query in written:
        for by, name, selector in re.findall(
            r"(?:max by \((.*?)\) [a-z_(]*?)?(celeriac_\w+)(\{.*?\})?", query
        ):
            named[name] |= {*re.findall(r"\w+", by), *re.findall(r"(\w+)[=!]", selector)}
    assert named["celeriac_queue_seconds_bucket"] == {"model", "le"}

    def missing():
        live = {sample.name: sample.labels.keys() for sample in samples(gateway)}
        return [name for name in named if name not in live or not named[name] <= live[name]]

    try:
        eventually(lambda: not missing(), timeout_s=15)
    finally:
        assert missing() == []


def test_every_alert_says_what_to_do():
    (group,) = yaml.safe_load((ROOT / "monitoring" / "alerts.yml").read_text())["groups"]
    explained = [rule["alert"] for rule in group["rules"] if rule["annotations"].get("description")]

    assert explained == list(queries.ALERTS)


def test_a_worker_is_alive_while_a_model_loads_and_ready_only_after(deployment):
    patch = yaml.safe_load((ROOT / "k8s" / "base" / "patches" / "worker.yaml").read_text())
    probe = patch["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
    worker = deployment.workers[0]
    eventually(lambda: len(deployment.gateways[0].api.replicas("slow", "loading")) == 2)

    await_next_beat(worker)
    assert not worker.passes(probe)
    (deployment.stack.folder / "loaded").touch()
    eventually(lambda: worker.passes(probe))


@pytest.mark.parametrize("role", ["worker", "keeper"])
def test_a_frozen_role_fails_its_health_check(deployment, role):
    container = deployment.keeper if role == "keeper" else deployment.workers[0]
    await_next_beat(container)

    container.process.send(signal.SIGSTOP)
    os.waitid(os.P_PID, container.process.pid, os.WSTOPPED)
    age_heartbeat(container)
    is_healthy = container.is_healthy()
    container.process.send(signal.SIGCONT)

    assert not is_healthy


def test_workers_and_keepers_stay_healthy_while_redis_and_postgres_are_down(deployment):
    deployment.postgres.stop()
    deployment.redis.process.stop()

    for container in (deployment.keeper, *deployment.workers):
        await_next_beat(container)
    assert not deployment.gateways[0].is_healthy()

    deployment.postgres.start()
    deployment.redis.process.start()
    eventually(deployment.gateways[0].is_healthy)


def age_heartbeat(container):
    os.utime(container.variables["CELERIAC_HEARTBEAT_FILE"], (0, 0))


def await_next_beat(container):
    eventually(container.is_healthy, timeout_s=20)
    age_heartbeat(container)
    eventually(container.is_healthy, timeout_s=20)
