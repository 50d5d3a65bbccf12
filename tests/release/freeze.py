"""Has the last release store a little of everything, and keeps that in `format_1.json`.

python -m tests.release.freeze
"""

import base64
import json
import socket
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import celery

from tests.harness import ROOT, Stack, eventually
from tests.release import as_released

FROZEN = Path(__file__).parent / "format_1.json"
WEBHOOK = "http://127.0.0.1:9/hook"
VARIABLES = {
    "CELERIAC_WEBHOOK_SECRET": "whsec_" + base64.b64encode(bytes(range(32))).decode(),
    "CELERIAC_WEBHOOK_ALLOW": "127.0.0.1/32",
}
LARGE = "x" * 33_000
GATED = {"gate": "gate"}


def add_models(stack):
    stack.add_puppet("echo")
    stack.add_puppet("held")
    flows = [ROOT / "tests" / "models" / "flows.py"]
    stack.add_model("flow", flows, runtime="pipeline", source="flows.py:script")
    stack.add_model("inner", flows, runtime="pipeline", source="flows.py:script")


def store_everything(stack):
    """Gives the API key, the jobs' ids, and the documents of those that have ended."""
    key = stack.run("keys", "create", "web", "--admin", "--max-queued", 50).stdout.strip()
    stack.start_redis()
    stack.worker("--models", "echo,held,flow")
    keeper, api = stack.keeper(), stack.gateway().api
    api.headers["Authorization"] = f"Bearer {key}"
    api.await_ready("echo", "held", "flow")

    ids = {"archived": api.queue("echo", "old"), "failed": api.queue("echo", {"do": "invalid"})}
    eventually(lambda: len(api.get("/v1/jobs").json()["jobs"]) == 2)
    keeper.stop()
    for job_id in ids.values():
        stack.redis.delete(f"celery-task-meta-{job_id}")
    ids["unarchived"] = api.queue("echo", "hooked", webhook=WEBHOOK)
    ids["failed, unarchived"] = api.queue("echo", {"do": "invalid"}, params={"p": 1})

    ids["running"] = api.queue("held", GATED)
    api.await_running(ids["running"])
    ids["canceled"] = api.queue("held", "unwanted")
    ids["first"] = api.queue("held", "first", params={"p": 2})
    ids["keyed"] = api.queue("held", "keyed", headers={"Idempotency-Key": "once"})
    ids["large"] = api.queue("held", LARGE)
    ids["urgent"] = api.queue("held", "urgent", priority="high", webhook=WEBHOOK)
    ids["overdue"] = api.queue("held", "overdue", deadline_s=30)
    api.post(f"/v1/jobs/{ids['canceled']}/cancel")
    ended = {name: api.ended(ids[name]) for name in [*list(ids)[:4], "canceled"]}

    later = ["gather", ["call", "held", "step"], ["call", "inner", [["call", "echo", "nested"]]]]
    ids["run"] = api.queue("flow", [["call", "echo", "done before"], later])
    eventually(lambda: len(api.job(ids["run"]).get("steps", [])) == 3)

    with celery.Celery(broker=stack.redis_url, backend=stack.redis_url) as app:
        held, echo = (app.signature(f"model.{m}", queue=f"model.{m}") for m in ("held", "echo"))
        ids["chain"] = (held.clone(["stock"]) | echo.clone()).delay().id
        ids["countdown"] = echo.clone(["later"]).apply_async(countdown=30).id
    eventually(lambda: api.job(ids["countdown"]).get("attempts") == 0)
    return key, ids, ended


def dump_redis(redis):
    readers = {
        b"string": redis.get,
        b"list": lambda key: redis.lrange(key, 0, -1),
        b"set": lambda key: sorted(redis.smembers(key)),
        b"hash": lambda key: list(redis.hgetall(key).items()),
        b"zset": lambda key: [pair[::-1] for pair in redis.zrange(key, 0, -1, withscores=True)],
    }
    return [
        [key, redis.type(key), redis.pttl(key), readers[redis.type(key)](key)]
        for key in sorted(redis.keys())
    ]


def restore(stack, frozen):
    writers = {"string": "SET", "list": "RPUSH", "set": "SADD", "hash": "HSET", "zset": "ZADD"}
    for key, kind, ttl_ms, value in frozen["redis"]:
        stack.redis.execute_command(writers[kind], key, *_words(value))
        if ttl_ms > 0:
            stack.redis.pexpire(key, ttl_ms)
    stack.state.mkdir()
    with closing(sqlite3.connect(stack.state / "history.db")) as database:
        database.executescript("\n".join(frozen["sql"]))


def _words(value):
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [value.encode("latin-1") if isinstance(value, str) else value]


def main():
    with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack, as_released(stack):
        stack.environment |= VARIABLES
        add_models(stack)
        key, ids, ended = store_everything(stack)
        for process in stack.processes[1:]:
            process.kill_tree()
        with closing(sqlite3.connect(stack.state / "history.db")) as database:
            sql = list(database.iterdump())
        frozen = {"key": key, "ids": ids, "ended": ended, "sql": sql}
        frozen["redis"] = dump_redis(stack.redis)
    text = json.dumps(frozen, indent=1, default=lambda data: data.decode("latin-1"))
    FROZEN.write_text(text.replace(socket.gethostname(), "host") + "\n")


if __name__ == "__main__":
    main()
