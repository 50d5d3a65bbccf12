"""The state folder: its lock, its secrets, and the private Redis that lives in it."""

import base64
import fcntl
import re
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from celeriac._queue.startup import version_problem
from celeriac.errors import ConfigError
from celeriac_cli.serving.ports import free_port
from celeriac_workers.worker.machine import memory_bytes

_FSYNC = {"process": "no", "disk": "always"}
_REDIS_MEMORY_SHARE = 0.25


def private_redis_server(durability: str) -> str:
    """The program that `serve` runs as its Redis. Raises ConfigError if none will do."""
    if durability not in _FSYNC:
        raise ConfigError(
            f"--durability {durability} needs a Redis that has a replica. Pass --redis-url."
        )
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise ConfigError(
            "redis-server is not installed. Get it with `apt-get install redis-server`, "
            "`dnf install valkey` or `brew install redis`, or pass --redis-url."
        )
    said = subprocess.run([server, "--version"], capture_output=True, text=True).stdout
    if (version := re.search(r" v=(\S+)", said)) and (problem := version_problem(version[1])):
        raise ConfigError(problem)
    return server


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.keeper_heartbeat = self.path / "keeper.heartbeat"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o700)
            # Held for the life of the process: two Redis servers would ruin one append-only file.
            self._lock: IO[str] = (self.path / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another `celeriac serve` is using {path}. Give this one its own --state-dir."
            ) from None
        except OSError as error:
            raise ConfigError(f"Can't use {path} as the state folder: {error.strerror}.") from None

    def write(self, name: str, text: str) -> Path:
        draft = self.path / f"{name}.new"
        draft.touch(mode=0o600)
        draft.write_text(text + "\n")
        return draft.replace(self.path / name)

    def webhook_secret(self) -> str:
        return self._kept(
            "webhook.secret", "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        )

    def private_redis(self, durability: str) -> tuple[list[str], str]:
        """Gives the command that starts it, and its URL, which stays the same while it can."""
        server = private_redis_server(durability)
        earlier = urlsplit(
            self._kept("private-redis.url", f"redis://:{secrets.token_hex(16)}@127.0.0.1:0/0")
        )
        port = free_port(earlier.port or 0)
        url = f"redis://:{earlier.password}@127.0.0.1:{port}/0"
        self.write("private-redis.url", url)
        (self.path / "redis").mkdir(exist_ok=True)
        lines = [
            "bind 127.0.0.1",
            f"port {port}",
            f"requirepass {earlier.password}",
            "dir redis",
            "logfile ../redis.log",
            'save ""',
            "appendonly yes",
            f"appendfsync {_FSYNC[durability]}",
            # Each rewrite delays requests, so these two make them rarer and shorter.
            "auto-aof-rewrite-min-size 256mb",
            "rdbcompression no",
            f"maxmemory {int(memory_bytes() * _REDIS_MEMORY_SHARE)}",
            "maxmemory-policy noeviction",
        ]
        return [server, str(self.write("redis.conf", "\n".join(lines)))], url

    def why_redis_stopped(self) -> str:
        log = self.path / "redis.log"
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        if not any("redis-check-aof" in line or "valkey-check-aof" in line for line in lines[-3:]):
            return f"Redis did not start. See {log}."
        manifest = self.path / "redis" / "appendonlydir" / "appendonly.aof.manifest"
        return (
            "Redis did not start, because its log of writes is damaged, as after a power cut. "
            f"Copy {manifest.parent}, then cut the damage off with: "
            f"redis-check-aof --fix {shlex.quote(str(manifest))}"
        )

    def _kept(self, name: str, fresh: str) -> str:
        file = self.path / name
        return (file if file.exists() else self.write(name, fresh)).read_text().strip()
