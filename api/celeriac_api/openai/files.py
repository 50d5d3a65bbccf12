"""`/v1/files`. Content passes through in chunks, between the caller and the file store."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from celeriac._openai import BadField
from celeriac._openai.calls import Json, read_field
from celeriac._openai.errors import NotFound, unsupported
from celeriac._queue.files import UploadStore, Writer
from celeriac._sql.files import File, new_file_id
from celeriac._sql.pages import Paging
from celeriac.errors import InvalidRequest, StoreUnavailable
from celeriac_api.access import caller_of
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.multipart import Form
from celeriac_api.openai.described import route
from celeriac_api.openai.lists import After, list_response

router = APIRouter(tags=["OpenAI"])

MAX_FILE_BYTES = 200 * 2**20
_MAX_FILENAME_LENGTH = 255
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": ["batch"]},
    },
}


class Expiry(msgspec.Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=30 * 86400)]


def _upload_route() -> Json:
    arguments = route("/v1/files")
    content = {"multipart/form-data": {"schema": _FORM_SCHEMA}}
    arguments["openapi_extra"]["requestBody"] = {"required": True, "content": content}
    return arguments


@router.post(**_upload_route())
async def upload_file(request: Request) -> Response:
    """Upload a file."""
    gateway, owner, file_id = gateway_of(request), caller_of(request).name, new_file_id()
    store, form = upload_store(request), Form(request, "file", MAX_FILE_BYTES)
    async with _new_file(store, owner, file_id) as writer:
        async for chunk in form.content():
            await asyncio.to_thread(writer.write, chunk)
        filename, purpose, keep_s = _filename(form), _purpose(form), _keep_s(form)
        await asyncio.to_thread(writer.close)
    now = time.time()
    expires_at = now + (keep_s or gateway.settings.retention_s)
    file = File(file_id, owner, filename, purpose, writer.size, now, expires_at)
    await asyncio.to_thread(gateway.files.add, file)
    return json_response(_document(file))


@router.get(**route("/v1/files"))
async def list_files(
    request: Request,
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: Annotated[str, Query(pattern=r"^[\w-]{0,32}$")] = "",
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
    file, store = await find_file(request, request.path_params["id"]), upload_store(request)
    # While an error can still be answered.
    if await asyncio.to_thread(store.age_s, file.caller, file.id) is None:
        raise StoreUnavailable("The file store that has the file")
    headers = {"Content-Length": str(file.size), "X-Content-Type-Options": "nosniff"}
    content = store.read(file.caller, file.id)
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete(**route("/v1/files/{id}"))
async def delete_file(request: Request) -> Response:
    """Delete a file. A batch that reads it goes on."""
    file, store = await find_file(request, request.path_params["id"]), upload_store(request)
    if await asyncio.to_thread(gateway_of(request).files.remove, file.id):
        await asyncio.to_thread(store.delete, file.caller, file.id)
    return json_response({"id": file.id, "object": "file", "deleted": True})


async def find_file(request: Request, file_id: str) -> File:
    """Another caller's file is unknown."""
    files, scope = gateway_of(request).files, caller_of(request).scope
    is_id = UploadStore.NAME.fullmatch(file_id)
    if is_id and (file := await asyncio.to_thread(files.get, file_id, scope)):
        return file
    raise NotFound(f"No file has the id {file_id!r:.80}.")


def upload_store(request: Request) -> UploadStore:
    if store := gateway_of(request).uploads:
        return store
    raise InvalidRequest("Files are off, because this gateway has no CELERIAC_FILES_URL.")


@asynccontextmanager
async def _new_file(store: UploadStore, owner: str | None, name: str) -> AsyncIterator[Writer]:
    writer = await asyncio.to_thread(store.create, owner, name)
    try:
        yield writer
    except Exception:
        with suppress(StoreUnavailable):
            await asyncio.to_thread(writer.close)
        await asyncio.to_thread(store.delete, owner, name)
        raise


def _filename(form: Form) -> str:
    if form.filename is None:
        raise BadField("file", "'file': This field is required.")
    if len(form.filename) > _MAX_FILENAME_LENGTH or "\0" in form.filename:
        raise BadField("file", f"A filename has up to {_MAX_FILENAME_LENGTH} characters, no NUL.")
    return form.filename


def _purpose(form: Form) -> str:
    if not (purpose := form.fields.get("purpose")):
        raise BadField("purpose", "'purpose': This field is required.")
    if purpose != "batch":
        raise unsupported("purpose", purpose, "Only batch is.")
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
