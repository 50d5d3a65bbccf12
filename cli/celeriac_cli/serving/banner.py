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
_TEXT_TASKS = (
    *("seq2seq", "text-generation", "text-classification", "embedding", "token-classification"),
    *("ner", "zero-shot-classification", "feature-extraction", "text-to-audio"),
)
_SAMPLE_TEXT = (
    "The town library will close for three months from March while its roof is repaired. "
    "Books can be borrowed from a van in the market square on Tuesdays and Fridays."
)
_SAMPLE_SEARCH = {
    "query": "When does the library close?",
    "documents": ["The market is on Tuesdays.", "The library closes in March."],
}
_SAMPLE_LABELS = ["buildings", "food", "animals"]
# By a word in the task's name.
_SAMPLE_FILES = {"speech": "talk.mp3", "audio": "talk.mp3", "video": "clip.mp4"} | dict.fromkeys(
    ("image", "object", "depth", "mask-generation"), "photo.jpg"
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
        curl = f"curl {url}/v1/models/{entry.name}/predict {shlex.join(curl_arguments(entry))}"
        return "\n".join([*lines, "", f"  {curl}", ""])


def _has_settled(cluster: Cluster, entry: ModelEntry) -> bool:
    states = {replica.models[entry.name].state for replica in cluster.replicas(entry.name)}
    return bool(states - {"loading"}) or entry.name not in cluster.specs


def _state(cluster: Cluster, entry: ModelEntry) -> str:
    if cluster.is_ready(entry.name):
        return "ready"
    has_failed = any(replica.models[entry.name].error for replica in cluster.replicas(entry.name))
    return "failed to load" if has_failed else "loads at its first job"


def curl_arguments(entry: ModelEntry) -> list[str]:
    """Those of a request that the model takes."""
    manifest, input = entry.manifest, _sample(entry)
    task = _task(entry)
    needs_labels = task.startswith("zero-shot") and "candidate_labels" not in manifest.params
    params = {"candidate_labels": _SAMPLE_LABELS} if needs_labels else None
    file = next((name for word, name in _SAMPLE_FILES.items() if word in task), None)
    if input is None and file:
        return ["-F", f"input=@{file}", *(["-F", f"params={json.dumps(params)}"] if params else [])]
    body = {"input": "hello" if input is None else input} | ({"params": params} if params else {})
    return ["-d", json.dumps(body)]


def _sample(entry: ModelEntry) -> object:
    if entry.manifest.examples:
        return entry.manifest.examples[0]
    if _task(entry) == "rerank":
        return _SAMPLE_SEARCH
    return _SAMPLE_TEXT if _task(entry) in _TEXT_TASKS else None


def _task(entry: ModelEntry) -> str:
    is_pipeline = entry.manifest.runtime == "transformers"
    return str(entry.manifest.options.get("task")) if is_pipeline else entry.spec().acts_as
