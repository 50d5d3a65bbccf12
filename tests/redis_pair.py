"""Redis with a replica, and Sentinels that watch them."""

import shutil
from contextlib import suppress

import redis

from tests.harness import eventually, free_port

MASTER = "celeriac"
SERVER = shutil.which("redis-server") or "valkey-server"


def start_server(stack, name, address, lines, prefix=(), sentinel=False):
    """From a file, in which Sentinel has each server record its role."""
    folder = stack.folder / name
    folder.mkdir(exist_ok=True)
    config = stack.folder / f"{name}.conf"
    host, port = address
    basics = [f"bind {host}", f"port {port}", f"dir {folder}", "protected-mode no"]
    config.write_text("\n".join([*basics, *lines, ""]))
    process = stack.start(name, [*prefix, SERVER, config, *["--sentinel"] * sentinel])
    process.address = address
    return process


def data_lines(password, primary=None):
    return [
        'save ""',
        "appendonly yes",
        "appendfsync no",
        "auto-aof-rewrite-min-size 256mb",
        "repl-diskless-sync-delay 0",
        f"requirepass {password}",
        f"masterauth {password}",
        *([f"replicaof {primary[0]} {primary[1]}"] if primary else []),
    ]


def sentinel_lines(password, primary, down_after_ms):
    return [
        f"sentinel monitor {MASTER} {primary[0]} {primary[1]} 2",
        f"sentinel auth-pass {MASTER} {password}",
        f"sentinel down-after-milliseconds {MASTER} {down_after_ms}",
        f"sentinel failover-timeout {MASTER} {2 * down_after_ms}",
    ]


class RedisPair:
    """It becomes the stack's Redis: through its Sentinels if it has any, or else its primary."""

    PASSWORD = "s3cret"

    def __init__(self, stack, servers, sentinels=(), down_after_ms=1000, needs_replica=False):
        """`servers` and `sentinels` are each one's address and the command that goes before it."""
        self.stack = stack
        first, password = servers[0][0], self.PASSWORD
        guard = ["min-replicas-to-write 1", "min-replicas-max-lag 3"] * needs_replica
        self.servers = [
            start_server(
                stack, f"redis-{n}", at, data_lines(password, first if n else None) + guard, prefix
            )
            for n, (at, prefix) in enumerate(servers)
        ]
        eventually(self.is_replicating)
        lines = sentinel_lines(password, first, down_after_ms)
        self.sentinels = [
            start_server(stack, f"sentinel-{n}", at, lines, prefix, sentinel=True)
            for n, (at, prefix) in enumerate(sentinels)
        ]
        stack.redis_url, stack.redis = self.url(self.servers[0]), self.client(self.servers[0])
        if sentinels:
            self._watchers = redis.Sentinel([at for at, _ in sentinels], socket_timeout=1)
            stack.redis = self._watchers.master_for(MASTER, password=password, socket_timeout=5)
            stack.redis_url = ";".join(self.url(it, "sentinel") for it in self.sentinels)
            stack.environment["CELERIAC_SENTINEL_MASTER"] = MASTER
            eventually(self.can_fail_over)
        stack.environment["CELERIAC_REDIS_URL"] = stack.redis_url

    @classmethod
    def on_loopback(cls, stack, sentinels=0):
        def places(count):
            return [(("127.0.0.1", free_port()), ()) for _ in range(count)]

        return cls(stack, places(2), places(sentinels))

    def url(self, server, scheme="redis"):
        return f"{scheme}://:{self.PASSWORD}@{server.address[0]}:{server.address[1]}/0"

    def client(self, server):
        return redis.Redis.from_url(self.url(server), socket_timeout=1, socket_connect_timeout=1)

    def primary(self):
        address = eventually(lambda: self._watchers.discover_master(MASTER))
        return next(server for server in self.servers if server.address == address)

    def fail_over(self):
        """Gives whether a Sentinel has begun to."""
        with suppress(redis.ResponseError):
            return self._watchers.sentinels[-1].execute_command("SENTINEL FAILOVER", MASTER)
        return False

    def failovers(self):
        return sum(sentinel.log().count("+promoted-slave") for sentinel in self.sentinels)

    def is_watching(self, sentinel):
        watcher = redis.Redis(*sentinel.address, socket_timeout=1)
        return not watcher.sentinel_master(MASTER)["is_disconnected"]

    def is_replicating(self):
        infos = [self.client(server).info("replication") for server in self.servers]
        return any(info.get("slave0", {}).get("state") == "online" for info in infos)

    def can_fail_over(self):
        views = [sentinel.sentinel_master(MASTER) for sentinel in self._watchers.sentinels]
        named = {(view["ip"], view["port"]) for view in views}
        is_settled = len(named) == 1 and all(view["flags"] == "master" for view in views)
        return (
            is_settled
            and self.is_replicating()
            and all(
                view["num-slaves"] and view["num-other-sentinels"] == len(views) - 1
                for view in views
            )
        )
