"""Redis's primary changing, and `--durability replica`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import celery
import httpx
import pytest

from celeriac._settings import load_settings
from celeriac.errors import ConfigError
from tests.harness import ROOT, eventually, free_port
from tests.redis_pair import MASTER, RedisPair
from tests.slow_link import start_slow_link
from tests.streams.reading import events
from tests.system.test_webhooks import LOOPBACK, SECRET, Receiver


def test_every_role_and_a_stock_client_follow_the_sentinels_to_a_new_primary(stack, gate):
    stack.add_puppet("echo")
    stack.add_puppet("held")
    flows = [ROOT / "tests" / "models" / "flows.py"]
    stack.add_model("flow", flows, runtime="pipeline", source="flows.py:script")
    pair = RedisPair.on_loopback(stack, sentinels=3)
    flower = f"http://127.0.0.1:{(port := free_port())}"
    stack.environment["FLOWER_UNAUTHENTICATED_API"] = "true"
    roles = [stack.worker(), stack.keeper(), stack.role("flower", "--port", port)]
    roles.append(gateway := stack.gateway())
    api = gateway.api
    api.await_ready("echo", "held", "flow")
    app = celery.Celery(broker=stack.redis_url, backend=stack.redis_url, set_as_current=False)
    app.conf.broker_transport_options = {"master_name": MASTER}
    app.conf.result_backend_transport_options = {"master_name": MASTER}

    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(api.predict, "held", {"gate": gate.name})
        eventually(lambda: stack.journal("held"))
        old = pair.primary()
        old.stop(signal.SIGKILL)
        eventually(lambda: api.predict("echo", "back").status_code == 200)
        gate.open()

    assert pair.primary() is not old
    assert waiter.result().status_code == 200
    assert api.predict("flow", [["call", "echo", 1]]).status_code == 200
    step = app.signature("model.echo", queue="model.echo")
    assert (step.clone(["x"]) | step).delay().get(timeout=60)["echo"]["echo"] == "x"
    assert eventually(lambda: app.control.ping(timeout=0.5))

    later_jobs = []

    def flower_shows_a_later_job():
        later_jobs.append(api.predict("echo", "seen").json()["id"])
        page = httpx.get(f"{flower}/api/tasks", trust_env=False).text
        return any(job_id in page for job_id in later_jobs)

    eventually(flower_shows_a_later_job)
    worker = eventually(
        lambda: httpx.get(f"{flower}/api/workers?refresh=1", trust_env=False).json()
    )
    assert pair.PASSWORD not in str(worker) + httpx.get(f"{flower}/broker", trust_env=False).text
    eventually(lambda: not stack.redis.exists("celeriac:outcomes") and not stack.leftovers())
    assert [role.popen.poll() for role in roles] == [None] * 4
    assert not any(pair.PASSWORD in role.log() for role in roles)
    assert "Traceback" not in roles[0].log() + gateway.log()


def test_a_primary_that_moves_behind_one_address_is_left_though_its_sockets_stay_open(stack):
    stack.add_puppet("echo")
    pair = RedisPair.on_loopback(stack)
    old, new = map(pair.client, pair.servers)
    target = stack.folder / "target"
    target.write_text(str(pair.servers[0].address[1]))
    stack.environment["CELERIAC_REDIS_URL"] = start_slow_link(stack, target_file=target)
    worker, api = stack.worker(), stack.gateway().api
    api.await_ready("echo")

    target.write_text(str(pair.servers[1].address[1]))
    old.execute_command("FAILOVER")
    eventually(lambda: new.role()[0] == b"master")

    eventually(lambda: api.predict("echo", "moved").status_code == 200)
    assert old.role()[0] == b"slave"
    assert worker.popen.poll() is None
    assert len(api.replicas("echo")) == 1


def test_nothing_is_acknowledged_or_shown_until_a_replica_has_it(stack, gate):
    craftsman = [ROOT / "tests" / "models" / "craftsman.py"]
    stack.add_model("held", craftsman, runtime="python", source="craftsman.py:Craftsman")
    stack.environment |= {"CELERIAC_DURABILITY": "replica", "CELERIAC_WEBHOOK_SECRET": SECRET}
    stack.environment |= LOOPBACK
    pair = RedisPair.on_loopback(stack)
    stack.worker()
    api = (gateway := stack.gateway()).api
    keeper = stack.keeper()
    api.await_ready("held")
    orders = {"orders": [["emit", "a"], ["await", gate.name], ["emit", "b"]]}
    texts = []

    def read(job_id):
        texts.extend(it.data["text"] for it in events(api, job_id) if it.name == "text")

    with ThreadPoolExecutor() as pool, Receiver() as receiver:
        job_id = api.queue("held", orders, webhook=receiver.url + "/")
        assert pair.client(pair.servers[1]).exists(f"celeriac:job:{job_id}")
        waiter, reader = pool.submit(api.job, job_id, wait_s=80), pool.submit(read, job_id)
        eventually(lambda: texts)
        pair.servers[1].send(signal.SIGSTOP)
        gate.open()
        eventually(lambda: stack.redis.exists(f"celery-task-meta-{job_id}"))

        refusals = [api.get(f"/v1/jobs/{job_id}"), api.submit("held", "no"), api.get("/readyz")]
        refusals.append(api.post("/v1/models/held/cancel"))
        assert [it.status_code for it in refusals] == [503] * 4
        assert all("no replica" in it.json()["detail"] for it in refusals)
        eventually(lambda: "no replica" in keeper.log() and "no replica" in gateway.log())
        assert api.get("/v1/jobs").json()["jobs"] == []
        assert (waiter.done(), texts, receiver.received["/"]) == (False, ["a"], [])

        pair.servers[1].send(signal.SIGCONT)
        assert waiter.result()["status"] == "succeeded"
        reader.result()
        assert texts == ["a", "b"]
    eventually(lambda: api.predict("held", "yes").status_code == 200)
    eventually(lambda: not stack.leftovers() and not stack.redis.exists("celeriac:outcomes"))
    assert len(api.get("/v1/jobs").json()["jobs"]) == 2
    assert gateway.log().count("is unavailable") == 1


@pytest.mark.parametrize(
    ("url", "master", "cause"),
    [
        ("sentinel://a:26379;sentinel://b", None, "CELERIAC_SENTINEL_MASTER"),
        ("sentinel://a:26379,b:26379", "m", "port"),
        ("sentinel://a;redis://b", "m", "sentinel://HOST:PORT"),
    ],
)
def test_a_mistake_in_the_sentinels_is_named(url, master, cause):
    with pytest.raises(ConfigError, match=cause):
        load_settings(redis_url=url, sentinel_master=master).redis  # noqa: B018


def test_the_private_redis_has_no_replica_to_wait_for(stack):
    stack.add_puppet("echo")

    ended = stack.run("serve", "--durability", "replica", "--no-flower", "--port", free_port())

    assert ended.returncode
    assert "--redis-url" in ended.stderr
