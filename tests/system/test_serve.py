"""`celeriac serve` as the one process that a user starts and stops."""

import os
import re
import signal
import socket
import stat
import subprocess

import psutil
import pytest
import redis

from tests.harness import eventually, free_port, is_running


def test_it_prints_a_curl_line_restarts_children_and_leaves_no_process_behind(stack):
    stack.add_puppet("echo", examples=["it's $HOME"])
    (stack.repository / "broken").mkdir()
    (stack.repository / "broken" / "model.yaml").write_text("runtme: python")
    serve = stack.serve("--durability", "disk", flower=True)

    curl = eventually(lambda: re.search(r"curl .*", serve.log()))[0]
    assert "it's $HOME" in subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
    assert "set FLOWER_BASIC_AUTH=user:password" in serve.log()
    refusal = serve.api.post(f"http://127.0.0.1:{stack.flower_port}/api/task/revoke/any")
    assert refusal.status_code == 401 and "FLOWER_BASIC_AUTH=user:password" in refusal.text
    assert "runtme: unknown key; did you mean 'runtime'?" in serve.log()
    assert stack.redis.config_get("append*sync") == {"appendfsync": "always"}
    assert list(stack.redis.config_get("auto-aof-rewrite-min-size").values()) == [str(256 * 2**20)]
    assert stack.redis.config_get("rdbcompression") == {"rdbcompression": "no"}
    assert stat.S_IMODE(stack.state.stat().st_mode) == 0o700
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(re.sub("//.*@", "//", stack.redis_url)).ping()

    children = psutil.Process(serve.pid).children()
    assert len(children) == 5
    for child in children:
        child.kill()
    eventually(lambda: not any(is_running(child.pid) for child in children))
    job_id = eventually(lambda: serve.api.predict("echo", 1).json().get("id"))
    eventually(lambda: job_id in serve.api.get("/v1/jobs").text)
    eventually(lambda: serve.api.get(f"http://127.0.0.1:{stack.flower_port}/").is_success)

    processes = serve.descendants()
    assert serve.stop(signal.SIGINT) == 0
    assert not [process for process in processes if is_running(process.pid)]


def test_after_kill_9_of_everything_the_same_state_folder_finishes_the_backlog(stack, gate):
    stack.add_puppet("echo")
    first = stack.serve()
    done = first.api.predict("echo", "done").json()
    ids = [first.api.queue("echo", {"gate": gate.name, "n": n}) for n in range(100)]
    first.api.await_running(ids[0])
    processes = first.descendants()

    for pid in [first.pid, *(process.pid for process in processes)]:
        os.kill(pid, signal.SIGSTOP)
    first.kill_tree()
    eventually(lambda: not any(is_running(process.pid) for process in processes))
    gate.open()
    api = stack.serve().api

    assert [api.ended(job_id)["output"]["echo"]["n"] for job_id in ids] == list(range(100))
    assert api.job(done["id"]) == done


@pytest.mark.parametrize("flag", ["--port", "--flower-port"])
def test_a_port_in_use_is_named(stack, flag):
    stack.add_puppet("echo")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

        result = stack.run("serve", flag, port, CELERIAC_HTTP_PORT=str(free_port()))

    assert result.returncode == 1
    assert (
        result.stderr == f"celeriac: Port {port} is already in use. Choose another with {flag}.\n"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["--durability", "strong"], "'process', 'disk' or 'replica'"),
        (["--redis-url", "redis://127.0.0.1:abc"], "no number up to 65535"),
        (["--memory-budget", "lots"], "MEMORY_BUDGET"),
        (["--redis-url", "redis://127.0.0.1:{port}"], "Redis can't be reached"),
    ],
)
def test_a_mistake_gets_a_sentence(stack, arguments, cause):
    stack.add_puppet("echo")
    arguments = [argument.format(port=free_port()) for argument in arguments]

    result = stack.run("serve", "--no-flower", "--port", free_port(), *arguments)

    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
