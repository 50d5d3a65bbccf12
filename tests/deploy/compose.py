"""Runs the Compose file's services as plain processes on loopback.

Commands, variables and health checks are the file's. Only addresses and paths are replaced.
"""

import re
import secrets
import subprocess

import psycopg
import yaml

from tests.harness import CELERIAC, ROOT, Api, eventually, free_port
from tests.postgres import start_postgres

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PASSWORDS = re.findall(r"^(\w+)=$", (ROOT / ".env.example").read_text(), re.MULTILINE)


def with_override(name):
    """The services under an override file. `validate.py` holds this against Compose's own merge."""
    merged = dict(SERVICES)
    for service, changes in yaml.safe_load((ROOT / name).read_text())["services"].items():
        base = SERVICES.get(changes.get("extends", {}).get("service", service), {})
        environment = base.get("environment", {}) | changes["environment"]
        merged[service] = base | changes | {"environment": environment}
    return merged


def interpolate(text, dotenv):
    """Compose's `$$`, `${NAME:-default}` and `${NAME:?error}`."""

    def value(match):
        name, kind, default = match.groups()
        if name is None:
            return "$"
        return dotenv[name] if kind == "?" else dotenv.get(name, default)

    return re.sub(r"\$\$|\$\{(\w+):([-?])([^}]*)\}", value, text)


class Container:
    """One copy of a service, with a port and a /tmp of its own."""

    def __init__(self, deployment, name, ports=()):
        self._stack, self._dotenv, self.name = deployment.stack, deployment.dotenv, name
        self._service, self.port = deployment.services[name], free_port()
        self.tmp = self._stack.folder / f"{name}-{self.port}"
        self.tmp.mkdir()
        own = {"8000": self.port, "5555": self.port, "/tmp": self.tmp}
        self._local = deployment.local | own | dict(ports)
        variables = self._service["environment"]
        self.variables = {name: self._localize(value) for name, value in variables.items()}
        words = self._service.get("entrypoint", []) + self._service.get("command", [])
        self.command = list(map(self._localize, words))

    def start(self, *more):
        # The folder stands for the volume, which is the Redis image's working directory.
        entrypoint = CELERIAC if "build" in self._service else ["env", "-C", self.tmp]
        command = [*entrypoint, *self.command, *more]
        self.process = self._stack.start(self.name, command, **self.variables)
        return self

    def run(self, *arguments):
        """As `docker compose run` does. Gives the standard output."""
        done = self._stack.run(*(arguments or self.command), **self.variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def passes(self, command):
        assert self.process.popen.poll() is None, self.process.log()
        environment = self._stack.environment | self.variables
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    def is_healthy(self):
        kind, script = self._service["healthcheck"]["test"]
        assert kind == "CMD-SHELL"
        return self.passes(["sh", "-c", self._localize(script)])

    def _localize(self, text):
        # Before the passwords go in, since one may have a port's digits.
        text = re.sub("|".join(map(re.escape, self._local)), lambda m: str(self._local[m[0]]), text)
        return interpolate(text, self._dotenv)


class Deployment:
    """The first start, as docs/deploying.md gives it, up to the gateways being healthy."""

    services = SERVICES

    def __init__(self, stack, gateways, workers, **dotenv):
        self.stack = stack
        self.dotenv = {name: secrets.token_hex(24) for name in PASSWORDS} | dotenv
        self.postgres = start_postgres(stack)
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            connection.execute("CREATE DATABASE celeriac")
        self.local = {
            "@postgres:5432": f"@127.0.0.1:{self.postgres.port}",
            "0.0.0.0": "127.0.0.1",
            "/models": stack.repository,
            "/files": stack.folder / "files",
        }
        self.start_redis()
        self.workers = [Container(self, "worker").start() for _ in range(workers)]
        self.flower = Container(self, "flower").start()

        Container(self, "migrate").run()
        self.key = Container(self, "gateway").run("keys", "create", "admin", "--admin")
        self.keeper = Container(self, "keeper").start()
        self.gateways = [Container(self, "gateway").start() for _ in range(gateways)]
        for gateway in self.gateways:
            gateway.api = Api(gateway.port)
            gateway.api.headers["Authorization"] = f"Bearer {self.key}"
            eventually(gateway.is_healthy)

    def start_redis(self):
        port = free_port()
        self.local |= {"@redis:": "@127.0.0.1:", "6379": port}
        self.redis = Container(self, "redis").start("--bind", "127.0.0.1", "--port", port)
        eventually(self.redis.is_healthy)


class SentinelDeployment(Deployment):
    """Every service's name becomes localhost, so that addresses are still names."""

    services = with_override("docker-compose.sentinel.yml")

    def start_redis(self):
        self.dotenv["SENTINEL_PASSWORD"] = secrets.token_hex(24)
        addresses = {
            name: address
            for name, service in self.services.items()
            if (address := service["environment"].get("OWN_ADDRESS"))
        }
        ports = {name: free_port() for name in addresses}
        self.local |= {addresses[name]: f"localhost:{port}" for name, port in ports.items()}
        self.local["/scripts"] = ROOT / "k8s" / "sentinel"
        self.servers, self.sentinels = [], []
        for name, port in ports.items():
            container = Container(self, name, {f"-p {addresses[name].split(':')[1]}": f"-p {port}"})
            container.port = port
            (self.sentinels if "sentinel" in name else self.servers).append(container)
            eventually(container.start("--bind", "127.0.0.1").is_healthy)
