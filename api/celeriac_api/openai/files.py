"""`/v1/files`. Content passes through in chunks, between the caller and the file store."""

import asyncio
import re
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from celeriac._openai import BadField
from celeriac._openai.calls import Json, read_field
from celeriac._openai.errors import NotFound
from celeriac._queue.files import job_of_file
from celeriac._sql.files import File
from celeriac._sql.pages import Paging
from celeriac.errors import InvalidRequest, StoreUnavailable, TooLarge
from celeriac_api.access import caller_of
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.multipart import Form
from celeriac_api.openai.described import form_route, route
from celeriac_api.openai.lists import After, list_response
from celeriac_api.uploads import file_form, file_store, receive

router = APIRouter(tags=["OpenAI"])

_MAX_BATCH_BYTES = 200 * 2**20
_PURPOSE = r"^[\w-]{0,32}$"
_USUAL_PURPOSE = "user_data"
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "pattern": _PURPOSE, "default": _USUAL_PURPOSE},
    },
}


class Expiry(msgspec.Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=30 * 86400)]


@router.post(**form_route("/v1/files", _FORM_SCHEMA))
async def upload_file(request: Request) -> Response:
    """Upload a file, for a batch or for the input of jobs."""
    form, retention_s = file_form(request, "file"), gateway_of(request).settings.retention_s
    file = await receive(
        request, form, lambda size: (_purpose(form, size), _keep_s(form) or retention_s)
    )
    return json_response(_document(file))


@router.get(**route("/v1/files"))
async def list_files(
    request: Request,
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: Annotated[str, Query(pattern=_PURPOSE)] = "",
) -> Response:
    """List the caller's files."""
    page, paging = gateway_of(request).files.page, Paging(limit, after, order == "desc")
    files = await asyncio.to_thread(page, caller_of(request).scope, purpose, paging)
    return list_response(list(map(_document, files)), limit)


@router.get(**route("/v1/files/{id}"))
async def get_file(request: Request) -> Response:
    """Describe a file."""
    return json_response(_document(await find_file(request, request.path_params["id"])))


@router.get(**route("/v1/files/{id}/content"))
async def get_file_content(request: Request) -> Response:
    """Download a file."""
    file = await find_file(request, request.path_params["id"])
    store, name = file_store(request).locate(file.id)
    # While an error can still be answered.
    if await store.call(store.age_s, file.caller, name) is None:
        raise StoreUnavailable("The file store that has the file")
    headers = {"Content-Length": str(file.size), "X-Content-Type-Options": "nosniff"}
    content = store.stream(store.read(file.caller, name))
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete(**route("/v1/files/{id}"))
async def delete_file(request: Request) -> Response:
    """Delete a file. A batch or a job that needs it goes on."""
    file = await find_file(request, request.path_params["id"])
    if job_id := job_of_file(file.id):
        raise InvalidRequest(f"The file is in the output of job {job_id}, and expires with it.")
    store, name = file_store(request).locate(file.id)
    if await asyncio.to_thread(gateway_of(request).files.remove, file.id):
        with suppress(StoreUnavailable):  # The keeper deletes it then.
            await store.call(store.delete, file.caller, name)
    return json_response({"id": file.id, "object": "file", "deleted": True})


async def find_file(request: Request, file_id: str) -> File:
    """Another caller's file is unknown."""
    if file := (await gateway_of(request).find_files(request, [file_id])).get(file_id):
        return file
    raise NotFound(f"No file has the id {file_id!r:.80}.")


def _purpose(form: Form, size: int) -> str:
    purpose = form.fields.get("purpose") or _USUAL_PURPOSE
    if not re.fullmatch(_PURPOSE, purpose):
        raise BadField("purpose", "'purpose' has up to 32 letters, digits, dashes or underscores.")
    if purpose == "batch" and size > _MAX_BATCH_BYTES:
        raise TooLarge(f"A batch's file is larger than the limit of {_MAX_BATCH_BYTES >> 20} MiB.")
    return purpose


def _keep_s(form: Form) -> int | None:
    names = {name: f"expires_after[{name}]" for name in Expiry.__struct_fields__}
    given: Json = {name: form.fields[it] for name, it in names.items() if it in form.fields}
    with suppress(KeyError, ValueError):
        given["seconds"] = int(given["seconds"])
    return read_field(given, Expiry, "expires_after").seconds if given else None


def _document(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
