"""The services of docker-compose.sentinel.yml as processes, through a failover and restarts."""

import signal

import pytest
import redis

from tests.deploy.compose import SentinelDeployment
from tests.harness import eventually

MASTER = "celeriac"


def client(container):
    password = container.variables["REDISCLI_AUTH"]
    return redis.Redis("127.0.0.1", container.port, password=password, retry=None, protocol=2)


def replication(server):
    return client(server).info("replication")


def views(deployment):
    return [client(sentinel).sentinel_master(MASTER) for sentinel in deployment.sentinels]


def named_primaries(deployment):
    return {(view["ip"], view["port"]) for view in views(deployment)}


def test_a_failover_loses_no_job_and_the_new_roles_survive_every_restart(stack, gate):
    stack.add_puppet("echo")
    deployment = SentinelDeployment(stack, gateways=1, workers=1)
    api, (old, new) = deployment.gateways[0].api, deployment.servers
    eventually(
        lambda: all(it["num-slaves"] and it["num-other-sentinels"] == 2 for it in views(deployment))
    )
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", deployment.sentinels[0].port, retry=None).ping()
    ids = [api.queue("echo", {"gate": gate.name, "n": n}) for n in range(20)]

    old.process.stop(signal.SIGKILL)
    eventually(lambda: named_primaries(deployment) == {("localhost", new.port)})
    assert api.submit("echo", 1).status_code == 503, "No replica could have the job."

    # It doesn't know that it was deposed.
    old.process.start()
    assert eventually(lambda: replication(old))["role"] == "master"
    with pytest.raises(redis.ResponseError, match="NOREPLICAS"):
        client(old).set("key", 1)
    eventually(lambda: replication(old).get("master_link_status") == "up")

    for container in (*deployment.sentinels, old, new):
        container.process.stop(signal.SIGKILL)
    for container in (old, new):
        container.process.start()
    assert eventually(lambda: replication(new))["role"] == "master"
    follows = eventually(lambda: replication(old))
    assert (follows["master_host"], follows["master_port"]) == ("localhost", new.port)
    for container in deployment.sentinels:
        container.process.start()
    assert eventually(lambda: named_primaries(deployment)) == {("localhost", new.port)}
    assert [view["config-epoch"] > 0 for view in views(deployment)] == [True] * 3

    gate.open()
    eventually(deployment.gateways[0].is_healthy)
    assert [api.ended(job_id)["output"]["echo"]["n"] for job_id in ids] == list(range(20))
    assert api.predict("echo", 1).status_code == 200
