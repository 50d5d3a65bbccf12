"""What `serve` prints once it is up: the URLs, and a request that works."""

import http.client
import json
import os
import shlex
import time
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path

from celeriac._cluster import Cluster
from celeriac._queue import keys, registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._repository import ModelEntry, Repository
from celeriac._settings import Settings
from celeriac.errors import StoreUnavailable
from celeriac_cli.serving.exposure import flower_has_login
from celeriac_cli.serving.sample_request import curl_arguments, sample_input

_LOOK_EVERY_S = 0.25
_TIMEOUT_S = 1.0


class Banner:
    def __init__(
        self,
        settings: Settings,
        repository: Repository,
        redis: BlockingConnection,
        keeper_heartbeat: Path,
    ) -> None:
        self._settings = settings
        self._entries = list(repository.models.values())
        self._redis = redis
        self._keeper_heartbeat = keeper_heartbeat
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self._next_look = 0.0

    def show_when_ready(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        with suppress(StoreUnavailable, OSError, http.client.HTTPException):
            cluster = self._redis.run(registry.read_cluster(self._redis))
            if self._every_role_answers(cluster):
                print(self._text(cluster), flush=True)
                self._next_look = float("inf")

    def _every_role_answers(self, cluster: Cluster) -> bool:
        settings = self._settings
        return (
            all(_has_settled(cluster, entry) for entry in self._entries)
            and self._keeper_heartbeat.read_text() == "ready\n"
            and self._status(settings.http_port, "/readyz") == HTTPStatus.OK
            and (
                not settings.flower
                or self._status(settings.flower_http_port, "/ready") == HTTPStatus.OK
            )
        )

    def _status(self, port: int, path: str) -> int:
        with closing(http.client.HTTPConnection(self._host, port, timeout=_TIMEOUT_S)) as server:
            server.request("GET", path)
            return server.getresponse().status

    def _text(self, cluster: Cluster) -> str:
        settings = self._settings
        origin = f"http://[{self._host}]" if ":" in self._host else f"http://{self._host}"
        url = f"{origin}:{settings.http_port}"
        models = ", ".join(
            f"{entry.name} ({_state(cluster, entry)})" for entry in self._entries[:20]
        )
        more = f" and {len(self._entries) - 20} more" if len(self._entries) > 20 else ""
        lines = [
            "",
            "Celeriac is up.",
            f"  Models    {models}{more}",
            f"  Gateway   {url}",
            f"  API docs  {url}/docs",
        ]
        if settings.flower:
            lines.append(f"  Flower    {origin}:{settings.flower_http_port}")
            if not (flower_has_login() or os.environ.get("FLOWER_UNAUTHENTICATED_API")):
                lines.append("            For its buttons, set FLOWER_BASIC_AUTH=user:password.")
        return "\n".join([*lines, "", f"  {self._curl(url, cluster)}", ""])

    def _curl(self, url: str, cluster: Cluster) -> str:
        entry = max(
            self._entries,
            key=lambda e: (
                cluster.is_ready(e.name),
                sample_input(e) is not None,
                e.manifest.runtime == "seq2seq",
            ),
        )
        signature = self._redis.run(self._redis.command("HGET", keys.SIGNATURES, entry.name))
        arguments = shlex.join(curl_arguments(entry, json.loads(signature or "null")))
        needs_key = self._status(self._settings.http_port, "/v1/models") == HTTPStatus.UNAUTHORIZED
        key = '-H "Authorization: Bearer $CELERIAC_API_KEY" ' if needs_key else ""
        return f"curl {url}/v1/models/{entry.name}/predict {key}{arguments}"


def _has_settled(cluster: Cluster, entry: ModelEntry) -> bool:
    states = {replica.models[entry.name].state for replica in cluster.replicas(entry.name)}
    return bool(states - {"loading"}) or entry.name not in cluster.specs


def _state(cluster: Cluster, entry: ModelEntry) -> str:
    if cluster.is_ready(entry.name):
        return "ready"
    has_failed = any(replica.models[entry.name].error for replica in cluster.replicas(entry.name))
    return "failed to load" if has_failed else "loads at its first job"
