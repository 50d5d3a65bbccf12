"""The documents that routes answer with, besides a job and a problem."""

from typing import Any, Literal

import msgspec
from fastapi import Response

from celeriac._cluster import Canary, ModelState
from celeriac._jobs import Job
from celeriac._queue.metrics import GatewayLoad


class JobPage(msgspec.Struct):
    """Pass `next` as `cursor` for the page after."""

    jobs: list[Job]
    next: str | None


class OpenAIModel(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "celeriac"


class ModelList(msgspec.Struct):
    """`data` has the same models, for OpenAI's clients."""

    models: list[str]
    data: list[OpenAIModel]
    object: Literal["list"] = "list"


class ReplicaStatus(msgspec.Struct):
    worker: str
    pid: int
    device: str
    state: ModelState
    model_version: str | None
    error: str | None


class ModelStatus(msgspec.Struct):
    """A model is ready once one of its replicas is. It accepts jobs either way."""

    name: str
    runtime: str
    ready: bool
    paused: bool
    canary: Canary | None
    warnings: list[str]
    queued: int
    running: int
    oldest_s: float | None
    eta_s: float | None
    replicas: list[ReplicaStatus]


class ModelDetail(ModelStatus):
    """A model's status, with the members that OpenAI's clients read."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelActivity(ModelStatus):
    """A model's status, with figures from the last 10 to 20 seconds. Null stands for unknown."""

    rate: float | None
    error_rate: float | None
    p50_s: float | None
    p99_s: float | None
    batch_size: float | None
    replica_use: float | None


class Bottleneck(msgspec.Struct):
    code: Literal["none", "no_worker", "model_saturated", "gateway_saturated", "paused"]
    message: str


class CallerBacklog(msgspec.Struct):
    caller: str
    queued: int


class Status(msgspec.Struct):
    """`callers` has the API keys with the most waiting jobs. Only an admin sees others'."""

    models: list[ModelActivity]
    gateways: list[GatewayLoad]
    bottleneck: Bottleneck
    callers: list[CallerBacklog]


class Canceled(msgspec.Struct):
    canceled: int


class Health(msgspec.Struct):
    status: str


def json_response(
    document: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")
