"""What `serve` prints once it is up: the URLs, and a request that works."""

import http.client
import json
import shlex
import time
from contextlib import closing, suppress

from celeriac._cluster import Cluster
from celeriac._queue import registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._repository import ModelEntry, Repository
from celeriac._settings import Settings
from celeriac.errors import StoreUnavailable

_LOOK_EVERY_S = 0.25
_TEXT_RUNTIMES = ("seq2seq", "text-generation", "text-classification", "embedding")
_SAMPLE_TEXT = (
    "The town library will close for three months from March while its roof is repaired. "
    "Books can be borrowed from a van in the market square on Tuesdays and Fridays."
)


class Banner:
    def __init__(
        self, settings: Settings, repository: Repository, redis: BlockingConnection
    ) -> None:
        self._settings = settings
        self._entries = list(repository.models.values())
        self._redis = redis
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self._next_look = 0.0

    def show_when_ready(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        with suppress(StoreUnavailable, OSError, http.client.HTTPException):
            cluster = self._redis.run(registry.read_cluster(self._redis))
            if (
                all(_has_settled(cluster, entry) for entry in self._entries)
                and self._gateway_answers()
            ):
                print(self._text(cluster), flush=True)
                self._next_look = float("inf")

    def _gateway_answers(self) -> bool:
        with closing(
            http.client.HTTPConnection(self._host, self._settings.http_port, timeout=0.2)
        ) as gateway:
            gateway.request("GET", "/healthz")
            return gateway.getresponse().status == 200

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
        entry = max(
            self._entries,
            key=lambda e: (
                cluster.is_ready(e.name),
                _sample(e) is not None,
                e.manifest.runtime == "seq2seq",
            ),
        )
        body = json.dumps({"input": _sample(entry) if _sample(entry) is not None else "hello"})
        curl = f"curl {url}/v1/models/{entry.name}/predict -d {shlex.quote(body)}"
        return "\n".join([*lines, "", f"  {curl}", ""])


def _has_settled(cluster: Cluster, entry: ModelEntry) -> bool:
    states = {replica.models[entry.name].state for replica in cluster.replicas(entry.name)}
    return bool(states - {"loading"}) or entry.name not in cluster.specs


def _state(cluster: Cluster, entry: ModelEntry) -> str:
    if cluster.is_ready(entry.name):
        return "ready"
    has_failed = any(replica.models[entry.name].error for replica in cluster.replicas(entry.name))
    return "failed to load" if has_failed else "loads at its first job"


def _sample(entry: ModelEntry) -> object:
    if entry.manifest.examples:
        return entry.manifest.examples[0]
    return _SAMPLE_TEXT if entry.spec().acts_as in _TEXT_RUNTIMES else None
