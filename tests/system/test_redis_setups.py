"""A Redis that is set up otherwise, or is out of room, works or names the cause and its remedy."""

import resource
import signal

import psutil
import pytest

from celeriac._queue import scripts
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import _problem, _warnings, prepare
from celeriac._redis_access import RedisAccess
from celeriac.errors import ConfigError
from tests.harness import eventually, free_port
from tests.redis_pair import start_server


def prepared(url):
    connection = BlockingConnection(RedisAccess(url))
    return connection.run(prepare(connection))


@pytest.mark.parametrize("database", ["0", "1"])
def test_cluster_mode_is_refused(stack, database):
    stack.start_redis("--cluster-enabled", "yes", "--cluster-port", free_port())

    with pytest.raises(ConfigError, match="Cluster mode"):
        prepared(stack.redis_url[:-1] + database)


def test_a_sentinel_is_not_taken_for_redis(stack):
    port = free_port()
    process = start_server(stack, "sentinel", ("127.0.0.1", port), [], sentinel=True)
    eventually(lambda: "Sentinel ID" in process.log())

    with pytest.raises(ConfigError, match="Write sentinel://"):
        prepared(f"redis://127.0.0.1:{port}/0")


def test_an_acl_without_info_is_refused_with_one_that_works(stack):
    stack.add_puppet("echo")
    stack.start_redis()
    stack.redis.execute_command("ACL SETUSER app on >pw ~* &* +@all -@dangerous")
    url = stack.redis_url.replace("//", "//app:pw@")
    with pytest.raises(ConfigError, match="ACL") as refusal:
        prepared(url)

    stack.redis.execute_command("ACL SETUSER app", *str(refusal.value).split("`")[1].split())
    stack.environment["CELERIAC_REDIS_URL"] = url
    stack.worker()

    assert stack.gateway().api.predict("echo", 1).status_code == 200


def test_redis_6_is_refused_with_where_to_get_a_later_one():
    assert "Install one from" in _problem({"redis_version": "6.0.16"})


def test_a_redis_that_hides_its_size_takes_jobs_and_is_warned_of(stack):
    """Hosted servers leave lines out of INFO. Here the script gets such an INFO."""
    stack.start_redis()
    shared = scripts._SHARED.replace("call('INFO', 'memory')", r"'\nused_memory:9\r\n'")
    body = "now = 1 return has_memory_for(1000, 0.6)"

    assert shared != scripts._SHARED
    assert stack.redis.eval(f"{shared}\n{body}", 0) == 1
    assert "maxmemory" in _warnings({"aof_enabled": "1"}, is_everysec=False)[0]


def test_no_job_is_accepted_and_then_lost_to_a_full_disk(stack):
    stack.add_puppet("echo")
    server = stack.start_redis(prefix=["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"])
    api = (gateway := stack.gateway()).api
    accepted = [api.queue("echo", "before")]
    # To Redis, a limit on the size of its files is a full disk.
    size = stack.redis.info("persistence")["aof_current_size"] + 20_000
    psutil.Process(server.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    while (reply := api.submit("echo", "x" * 4000)).status_code == 202:
        accepted.append(reply.json()["id"])
    worker = stack.worker()
    eventually(lambda: "No space left" in worker.log())

    assert (reply.status_code, "disk" in reply.json()["detail"]) == (503, True)
    assert api.get("/readyz").status_code == 503
    server.stop(signal.SIGKILL)
    server.start()
    eventually(lambda: api.get("/readyz").is_success)
    assert [api.ended(job_id).get("status") for job_id in accepted] == ["succeeded"] * len(accepted)
    assert [role.log().count("is unavailable") for role in (gateway, worker)] == [1, 1]


def test_a_worker_that_starts_on_a_redis_past_its_memory_drains_the_backlog(stack):
    stack.add_puppet("echo")
    stack.start_redis()
    api = stack.gateway().api
    ids = [api.queue("echo", n) for n in range(5)]
    stack.redis.config_set("maxmemory", 1)

    worker = stack.worker()

    assert [api.ended(job_id)["status"] for job_id in ids] == ["succeeded"] * 5
    stack.redis.config_set("maxmemory", 0)
    eventually(lambda: stack.redis.keys("_kombu.binding.*pidbox"))
    assert worker.popen.poll() is None
    assert "Traceback" not in worker.log()


def test_a_log_that_ends_in_zeros_is_named_with_the_command_that_mends_it(stack):
    stack.add_puppet("echo")
    serve = stack.serve()
    job_id = serve.api.predict("echo", 1).json()["id"]
    serve.kill_tree()
    with next((stack.state / "redis").rglob("*.incr.aof")).open("ab") as log:
        log.write(bytes(4096))

    ended = stack.run("serve", "--no-flower", "--port", free_port())

    assert ended.returncode
    command = ended.stderr.strip().rpartition(": ")[2]
    assert stack.start("mend", ["sh", "-c", f"echo y | {command}"]).popen.wait(60) == 0
    assert stack.serve().api.job(job_id)["status"] == "succeeded"
