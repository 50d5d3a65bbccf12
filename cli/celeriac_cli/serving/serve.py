"""Starts every role, keeps them running, and stops them in order."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from functools import partial

from celeriac._processes import die_with_parent, python_command
from celeriac._queue import registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.startup import prepare
from celeriac._repository import Repository, read_repository
from celeriac._settings import Settings
from celeriac.errors import ConfigError, StoreUnavailable
from celeriac_cli.commands.roles import SUPERVISED
from celeriac_cli.serving.banner import Banner
from celeriac_cli.serving.children import Child
from celeriac_cli.serving.ports import listen
from celeriac_cli.serving.state import StateFolder

log = logging.getLogger(__name__)

_POLL_S = 0.05
_STOP_S = 12.0


class Serve:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._children: list[Child] = []
        self._interrupts = 0

    def run(self) -> None:
        settings = self._settings
        repository = _usable_repository(settings)
        listener = listen(settings.host, settings.http_port, "--port")
        if settings.flower:
            listen(settings.host, settings.flower_http_port, "--flower-port").close()
        state = StateFolder(settings.state_dir)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)
        signal.signal(signal.SIGHUP, lambda *_: self._signal(["worker"], signal.SIGHUP))

        try:
            connection = self._open_redis(state, repository)
            if self._interrupts:
                return
            self._start_roles(state, listener.fileno())
            banner = Banner(self._settings, repository, connection, state.keeper_heartbeat)
            while not self._interrupts:
                for child in self._children:
                    child.keep_alive()
                banner.show_when_ready()
                time.sleep(_POLL_S)
        finally:
            listener.close()
            # Waiters get their answers while the worker finishes, and Redis goes last.
            self._stop(["worker", "flower"], settings.drain_s + 5)
            self._stop(["gateway", "keeper"], _STOP_S)
            self._stop(["Redis"], _STOP_S)

    def _open_redis(self, state: StateFolder, repository: Repository) -> BlockingConnection:
        url, redis = self._settings.redis_url, None
        if url is None:
            command, url = state.private_redis(self._settings.durability)
            redis = Child(
                "Redis",
                command,
                cwd=state.path,
                preexec_fn=partial(die_with_parent, signal.SIGTERM),
            )
            self._children.append(redis)
        connection = BlockingConnection(self._settings.model_copy(update={"redis_url": url}).redis)
        while not self._interrupts:
            try:
                connection.run(prepare(connection))
                break
            except StoreUnavailable as error:
                if redis is None:
                    raise ConfigError(
                        f"Redis can't be reached at --redis-url: {error.__cause__}"
                    ) from None
                if not redis.is_alive():
                    raise ConfigError(state.why_redis_stopped()) from None
                time.sleep(_POLL_S)
        else:
            return connection

        # Others may serve models through a shared Redis, but not through the private one.
        known = connection.run(registry.read_cluster(connection)).specs.keys() if redis else set()
        gone = known - repository.models.keys() - repository.broken.keys()
        specs = [entry.spec() for entry in repository.models.values()]
        connection.run(registry.register(connection, specs, gone))
        state.write("redis.url", url)
        # Nor can others' gateways or workers see the state folder.
        files_url = self._settings.files_url or (str(state.path / "files") if redis else None)
        self._settings = self._settings.model_copy(
            update={"redis_url": url, "files_url": files_url}
        )
        return connection

    def _start_roles(self, state: StateFolder, listener_fd: int) -> None:
        secret = self._settings.webhook_secret or state.webhook_secret()
        settings = self._settings.model_copy(update={"webhook_secret": secret})
        environment = dict(os.environ) | settings.environment() | {SUPERVISED: "1"}
        command = partial(python_command, "celeriac_cli")
        self._children.append(Child("worker", command("worker"), env=environment))
        # In a process of its own, so that this one stays small.
        if subprocess.run(command("migrate"), env=environment).returncode and not self._interrupts:
            raise ConfigError("The database could not be migrated.")
        # A restarted gateway must not bring back models that have been removed since.
        environment = environment | {"CELERIAC_SOURCE": ""}
        for _ in range(settings.gateways):
            self._children.append(
                Child(
                    "gateway",
                    command("gateway", "--fd", listener_fd),
                    env=environment,
                    pass_fds=[listener_fd],
                )
            )
        state.keeper_heartbeat.unlink(missing_ok=True)
        beating = environment | {"CELERIAC_HEARTBEAT_FILE": str(state.keeper_heartbeat)}
        self._children.append(Child("keeper", command("keeper"), env=beating))
        if settings.flower:
            self._children.append(Child("flower", command("flower"), env=environment))

    def _interrupt(self, *_: object) -> None:
        self._interrupts += 1

    def _signal(self, names: Iterable[str], number: signal.Signals) -> list[Child]:
        children = [child for child in self._children if child.name in names]
        for child in children:
            child.signal(number)
        return children

    def _stop(self, names: list[str], within_s: float) -> None:
        """A second Ctrl-C ends the wait. Nothing is lost by that: leases bring the jobs back."""
        children, give_up_at = self._signal(names, signal.SIGTERM), time.monotonic() + within_s
        while (
            any(child.is_alive() for child in children)
            and time.monotonic() < give_up_at
            and self._interrupts < 2
        ):
            time.sleep(_POLL_S)
        for child in children:
            child.kill()


def _usable_repository(settings: Settings) -> Repository:
    source = settings.repository
    repository = read_repository(source, settings.dtype)
    if not repository.models:
        problems = "\n".join(repository.broken.values())
        raise ConfigError(
            problems or f"No folder in {source} has a model.yaml or a model-settings.json."
        )
    return repository
