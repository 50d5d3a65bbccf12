"""Runs Celeriac's real processes on loopback, for tests and benchmarks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import msgspec
import psutil
import redis
import yaml

from celeriac._redis_access import RedisAccess

ROOT = Path(__file__).parent.parent
PUPPET = ROOT / "tests" / "models" / "puppet.py"
CELERIAC = [sys.executable, "-P", "-m", "celeriac_cli"]
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
}


def eventually(condition, timeout_s=60):
    """Wait until the condition gives something true, and return that."""
    give_up_at, last_error = time.monotonic() + timeout_s, None
    while time.monotonic() < give_up_at:
        try:
            if result := condition():
                return result
        except (
            httpx.TransportError,
            redis.ConnectionError,
            redis.TimeoutError,
            FileNotFoundError,
        ) as error:
            last_error = error
        time.sleep(0.02)
    raise AssertionError(f"Still not so after {timeout_s} s") from last_error


_ports_given = set()


def free_port():
    """Below the kernel's own range, so that no outgoing connection takes it before we do."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 20000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _ports_given:
                _ports_given.add(port)
                return port


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    """A command whose output goes to a file. It can be killed and started again."""

    def __init__(self, command, log_file, **options):
        self.command, self.log_file, self.options = list(map(str, command)), log_file, options
        self.start()

    def start(self):
        with self.log_file.open("a") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.options,
            )
        self.pid = self.popen.pid

    def log(self):
        return self.log_file.read_text()

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return (
                psutil.Process(self.pid).children(recursive=True)
                if self.popen.poll() is None
                else []
            )
        return []

    def send(self, number):
        self.popen.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        self.send(number)
        return self.popen.wait(60)

    def kill_tree(self):
        descendants = self.descendants()
        self.stop(signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Api(httpx.Client):
    """The gateway over plain HTTP."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None)
        super().__init__(
            base_url=self.url, timeout=90, trust_env=False, verify=False, limits=limits
        )

    def submit(self, model, input, headers=None, **fields):
        """Gives the response."""
        return self.post(
            f"/v1/models/{model}/jobs", json={"input": input, **fields}, headers=headers
        )

    def predict(self, model, input, wait_s=80, **fields):
        """Gives the response."""
        return self.post(
            f"/v1/models/{model}/predict?wait_s={wait_s}", json={"input": input, **fields}
        )

    def queue(self, model, input, **fields):
        """Gives the id of a job that must be accepted."""
        response = self.submit(model, input, **fields)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id, wait_s=0):
        return self.get(f"/v1/jobs/{job_id}?wait_s={wait_s}").json()

    def ended(self, job_id):
        job = self.job(job_id, wait_s=80)
        assert job.get("finished_at"), job
        return job

    def await_running(self, job_id):
        eventually(lambda: self.job(job_id)["status"] == "running")

    def model(self, name):
        return self.get(f"/v1/models/{name}").json()

    def replicas(self, name, state="ready"):
        return [
            replica for replica in self.model(name).get("replicas", []) if replica["state"] == state
        ]

    def await_ready(self, *names, replicas=1, timeout_s=120):
        for name in names:
            eventually(lambda name=name: len(self.replicas(name)) >= replicas, timeout_s)


class Stack:
    """A folder with a model repository, and the processes that were started on it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.repository = self.folder / "models"
        self.repository.mkdir(parents=True)
        self.state = self.folder / "state"
        self.processes = []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CELERIAC_")}
        self.environment = inherited | QUIET | {"CELERIAC_STATE_DIR": str(self.state)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.kill_tree()

    @property
    def redis_access(self):
        return RedisAccess(self.redis_url)

    def add_model(self, name, files=(), **manifest):
        folder = self.repository / name
        folder.mkdir(exist_ok=True)
        for file in files:
            shutil.copy(file, folder)
        (folder / "model.yaml").write_text(yaml.safe_dump(manifest))
        return folder

    def add_puppet(self, name, options=None, **manifest):
        options = {"journal": str(self.folder / f"{name}.journal"), **(options or {})}
        return self.add_model(
            name, [PUPPET], runtime="python", source="puppet.py:Puppet", options=options, **manifest
        )

    def journal(self, name, event="call"):
        """What a puppet has done."""
        file = self.folder / f"{name}.journal"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def inputs_seen(self, name):
        return [item for call in self.journal(name) for item in call["inputs"]]

    def start(self, name, command, **variables):
        log_file = self.folder / f"{name}-{len(self.processes)}.log"
        process = Process(command, log_file, cwd=self.folder, env=self.environment | variables)
        self.processes.append(process)
        return process

    def role(self, role, *arguments, **variables):
        return self.start(role, [*CELERIAC, role, *arguments], **variables)

    def run(self, *arguments, **variables):
        """Run a `celeriac` command to its end."""
        command = [*CELERIAC, *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=240,
        )

    def serve(self, *arguments, flower=False, **variables):
        """Start `celeriac serve`, and wait for its gateway. The process has an `api`."""
        port, self.flower_port = free_port(), free_port()
        flags = ["--flower-port", self.flower_port] if flower else ["--no-flower"]
        process = self._with_api(
            self.role("serve", "--port", port, *flags, *arguments, **variables), port
        )
        self.redis_url = (self.state / "redis.url").read_text().strip()
        self.redis = redis.Redis.from_url(self.redis_url)
        return process

    def start_redis(self, *options, prefix=()):
        """Start a Redis for roles that run one by one."""
        port = free_port()
        base = [
            "--port",
            port,
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            "no",
            "--auto-aof-rewrite-min-size",
            "256mb",
            "--rdbcompression",
            "no",
        ]
        process = self.start(
            "redis", [*prefix, shutil.which("redis-server") or "valkey-server", *base, *options]
        )
        self.redis_url = self.environment["CELERIAC_REDIS_URL"] = f"redis://127.0.0.1:{port}/0"
        self.redis = redis.Redis.from_url(self.redis_url)
        eventually(self.redis.ping)
        return process

    def migrate(self):
        from celeriac._sql.database import Database

        url = self.environment.get(
            "CELERIAC_DATABASE_URL", f"sqlite:///{self.state / 'history.db'}"
        )
        database = Database(url)
        database.migrate()
        database.engine.dispose()

    def gateway(self, **variables):
        """Start a gateway that knows the repository, and wait for it. The process has an `api`."""
        port = free_port()
        self.migrate()
        return self._with_api(
            self.role("gateway", self.repository, "--port", port, **variables), port
        )

    def worker(self, *arguments, **variables):
        return self.role("worker", self.repository, *arguments, **variables)

    def keeper(self, **variables):
        return self.role("keeper", **variables)

    def leftovers(self):
        """Keys that count or hold unfinished work. An idle system has none."""
        live = (
            "job",
            "held",
            "order",
            "shares",
            "slack",
            "purged",
            "tolerances",
            "nested",
            "steps",
            "step",
            "upload",
        )
        patterns = [
            "model.*",
            "celeriac:expiring",
            "celeriac:deferred",
            "celeriac:listeners",
            "celeriac:callers",
            *(f"celeriac:{kind}:*" for kind in live),
        ]
        found = [key for pattern in patterns for key in self.redis.keys(pattern)]
        for kind, counts in (("sums", lambda sums: sums[:4]), ("batches", list)):
            names = self.redis.keys(f"celeriac:{kind}:*")
            stored = zip(names, self.redis.mget(names), strict=True)
            found += [name for name, it in stored if it and any(counts(msgspec.msgpack.decode(it)))]
        return found

    def _with_api(self, process, port):
        process.api = Api(port)

        def is_up():
            assert process.popen.poll() is None, process.log()
            return process.api.get("/readyz", timeout=1).status_code == 200

        eventually(is_up)
        return process
