"""`/v1/batches`. A gateway only records a batch and reports on it. A keeper runs it."""

import asyncio
import re
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta

from celeriac._openai import CALLS, BadField
from celeriac._openai.calls import Json, read_field
from celeriac._openai.errors import NotFound, unsupported
from celeriac._sql.batches import Batch, new_batch_id
from celeriac._sql.pages import Paging
from celeriac.errors import InvalidRequest
from celeriac_api.access import caller_of
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.openai.described import route
from celeriac_api.openai.files import Expiry, find_file
from celeriac_api.openai.lists import After, list_response
from celeriac_api.reading import parse_json, read_body

router = APIRouter(tags=["OpenAI"])

_WINDOW_S = 24 * 3600
_BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class BatchRequest(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"]
    metadata: _Metadata | None = None
    output_expires_after: Expiry | None = None


@router.post(**route("/v1/batches", BatchRequest))
async def create_batch(request: Request) -> Response:
    """Run each line of a file at low priority."""
    gateway, caller = gateway_of(request), caller_of(request)
    if not isinstance(body := parse_json(await read_body(request)), dict):
        raise InvalidRequest("The body must be a JSON object.")
    asked = read_field(body, BatchRequest)
    if asked.endpoint not in CALLS:
        raise unsupported("endpoint", asked.endpoint, f"Use one of {', '.join(CALLS)}.")
    file = await find_file(request, asked.input_file_id)
    if file.purpose != "batch":
        raise BadField("input_file_id", f"The file's purpose is {file.purpose}, not batch.")
    now, expiry = gateway.producer.redis.now(), asked.output_expires_after
    batch = Batch(
        id=new_batch_id(),
        caller=caller.name,
        weight=caller.weight,
        max_queued=caller.max_queued,
        endpoint=asked.endpoint,
        input_file_id=file.id,
        input_owner=file.caller,
        input_size=file.size,
        metadata=msgspec.json.encode(asked.metadata),
        keep_output_s=expiry.seconds if expiry else gateway.settings.retention_s,
        created_at=now,
        expires_at=now + _WINDOW_S,
    )
    await asyncio.to_thread(gateway.batches.add, batch)
    return json_response(_document(batch))


@router.get(**route("/v1/batches"))
async def list_batches(
    request: Request, after: After = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """List the caller's batches, newest first."""
    page, scope = gateway_of(request).batches.page, caller_of(request).scope
    batches = await asyncio.to_thread(page, scope, Paging(limit, after))
    return list_response(list(map(_document, batches)), limit)


@router.get(**route("/v1/batches/{id}"))
async def get_batch(request: Request) -> Response:
    """Read a batch."""
    return json_response(_document(await _find(request)))


@router.post(**route("/v1/batches/{id}/cancel"))
async def cancel_batch(request: Request) -> Response:
    """Cancel a batch. It keeps the lines that are done. One that has ended stays as it is."""
    gateway, batch = gateway_of(request), await _find(request)
    await asyncio.to_thread(gateway.batches.cancel, batch.id, gateway.producer.redis.now())
    return await get_batch(request)


async def _find(request: Request) -> Batch:
    batches, batch_id = gateway_of(request).batches, request.path_params["id"]
    is_id, scope = _BATCH_ID.fullmatch(batch_id), caller_of(request).scope
    if is_id and (batch := await asyncio.to_thread(batches.get, batch_id, scope)):
        return batch
    raise NotFound(f"No batch has the id {batch_id!r:.80}.")


def _document(batch: Batch) -> Json:
    times = {
        f"{event}_at": getattr(batch, f"{event}_at")
        for event in ("created", "expires", "in_progress", "finalizing", "cancelling")
    } | {
        f"{ending}_at": batch.ended_at if batch.status == ending else None
        for ending in ("completed", "failed", "expired", "cancelled")
    }
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "completion_window": "24h",
        "status": batch.status,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "errors": {"object": "list", "data": msgspec.Raw(batch.errors)} if batch.errors else None,
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
        "metadata": msgspec.Raw(batch.metadata),
        **{name: time and int(time) for name, time in times.items()},
    }
