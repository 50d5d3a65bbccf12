"""Health, metadata and the repository's index."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from celeriac._cluster import Cluster
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.problems import PlainError
from celeriac_api.protocols.described import route
from celeriac_api.protocols.model_metadata import RegisteredModel, TensorSpec, metadata_of
from celeriac_api.protocols.running import NotReady
from celeriac_api.protocols.v2.documents import (
    IndexEntry,
    IndexRequest,
    ModelConfig,
    ModelMetadata,
    ServerMetadata,
    TensorConfig,
)
from celeriac_api.protocols.v2.translation import declared_outputs
from celeriac_api.reading import parse_json, read_body

router = APIRouter(tags=["Open Inference"])

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters", "schedule_policy"]
_index_decoder = msgspec.json.Decoder(IndexRequest)


def _for_each_version(suffix: str, answer: Any) -> Callable[[Callable[..., Any]], None]:
    def add(endpoint: Callable[..., Any]) -> None:
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            router.get(**route(model + suffix, answer, PlainError))(endpoint)

    return add


@router.get(**route("/v2", ServerMetadata, PlainError))
async def server_metadata() -> Response:
    return json_response(ServerMetadata("celeriac", version("celeriac"), _EXTENSIONS))


@router.get(**route("/v2/health/live", dict[str, bool], PlainError))
async def server_live() -> Response:
    return json_response({"live": True})


@router.get(**route("/v2/health/ready", dict[str, bool], PlainError))
async def server_ready(request: Request) -> Response:
    """Ready when every model is."""
    # This route needs no key, so it names no model.
    if any(entry.state != "READY" for entry in await _index(request)):
        raise NotReady("Not every model is ready. /v2/repository/index says which.")
    return json_response({"ready": True})


@_for_each_version("/ready", dict[str, Any])
async def model_ready(request: Request) -> Response:
    model = await _requested_model(request)
    entry = _entry(
        await gateway_of(request).producer.read_cluster(), model, request.path_params["model"]
    )
    if entry.state != "READY":
        raise NotReady(f"{entry.name} is not ready: {entry.reason}")
    return json_response({"name": entry.name, "ready": True})


@_for_each_version("", ModelMetadata)
async def model_metadata(request: Request) -> Response:
    """A tabular model lists its tensors once it has loaded."""
    model = await _requested_model(request)
    return json_response(
        ModelMetadata(
            name=request.path_params["model"],
            versions=list(model.versions),
            platform=model.listing.runtime,
            inputs=_declared_inputs(model),
            outputs=declared_outputs(model),
        )
    )


@_for_each_version("/config", ModelConfig)
async def model_config(request: Request) -> Response:
    model = await _requested_model(request)
    return json_response(
        ModelConfig(
            name=request.path_params["model"],
            platform=model.listing.runtime,
            backend=model.listing.runtime,
            max_batch_size=0,
            input=list(map(_as_config, _declared_inputs(model))),
            output=list(map(_as_config, declared_outputs(model))),
        )
    )


@router.post(
    **route(
        "/v2/repository/index", list[IndexEntry], PlainError, {"application/json": IndexRequest}
    )
)
async def repository_index(request: Request) -> Response:
    """List each version of each model, or with `ready` only those that can answer."""
    asked: IndexRequest = parse_json(await read_body(request) or b"{}", _index_decoder)
    entries = await _index(request)
    return json_response([entry for entry in entries if entry.state == "READY" or not asked.ready])


async def _requested_model(request: Request) -> RegisteredModel:
    return await metadata_of(
        request, request.path_params["model"], request.path_params.get("version")
    )


async def _index(request: Request) -> list[IndexEntry]:
    cluster = await gateway_of(request).producer.read_cluster()
    models = {name: await metadata_of(request, name) for name in sorted(cluster.specs)}
    listed_as = {
        served_as: name
        for name, model in models.items()
        for served_as in model.versions.values()
        if served_as != name
    }
    return [_entry(cluster, model, listed_as.get(name, name)) for name, model in models.items()]


def _entry(cluster: Cluster, model: RegisteredModel, name: str) -> IndexEntry:
    infos = [replica.models[model.listing.name] for replica in cluster.replicas(model.listing.name)]
    # A model that loads on demand can answer, whether it was never needed or was unloaded.
    if any(
        info.state == "ready"
        or (info.state != "failed" and (info.version or not model.listing.preload))
        for info in infos
    ):
        return IndexEntry(name, model.version, "READY", "")
    if any(info.state != "failed" for info in infos):
        return IndexEntry(name, model.version, "LOADING", "It is loading.")
    reason = (infos[0].error or "It failed to load.") if infos else "No worker serves it."
    return IndexEntry(name, model.version, "UNAVAILABLE", reason)


def _declared_inputs(model: RegisteredModel) -> list[TensorSpec]:
    return model.signature.inputs if model.signature else []


def _as_config(spec: TensorSpec) -> TensorConfig:
    return TensorConfig(spec.name, f"TYPE_{spec.datatype.replace('BYTES', 'STRING')}", spec.shape)
