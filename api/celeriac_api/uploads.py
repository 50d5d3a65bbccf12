"""Takes a form's file into the file store, a chunk at a time."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
from fastapi import Request

from celeriac import _values as values
from celeriac._openai import BadField
from celeriac._queue.files import FileStore, Writer
from celeriac._sql.files import JOB_INPUT, File, new_file_id
from celeriac.errors import CeleriacError, InvalidRequest, JobFailed, StoreUnavailable
from celeriac_api.access import caller_of
from celeriac_api.bodies import reserve
from celeriac_api.budget import reservation_of
from celeriac_api.gateway import gateway_of
from celeriac_api.multipart import Form

log = logging.getLogger(__name__)

_MAX_FILENAME_LENGTH = 255
# How long a job's file is kept until the job is queued. Then it stays while the job needs it.
_JOB_INPUT_S = 30.0

_Terms = Callable[[int], tuple[str, float]]


def file_store(request: Request) -> FileStore:
    if store := gateway_of(request).producer.files:
        return store
    raise InvalidRequest("Files are off, because this gateway has no CELERIAC_FILES_URL.")


def file_form(request: Request, file_field: str) -> Form:
    return Form(request, file_field, gateway_of(request).settings.max_file_bytes)


async def receive(request: Request, form: Form, terms: _Terms) -> File:
    """`terms` takes the file's size once the form is complete, and gives its purpose and lifetime.

    If that raises, or the upload breaks off, nothing is kept.
    """
    try:
        return await _store(request, form, terms)
    except StoreUnavailable as error:
        # Its caller isn't told the cause, such as a full disk, which only an operator can mend.
        log.warning("An upload failed. %s %r", error, error.__cause__)
        raise


async def _store(request: Request, form: Form, terms: _Terms) -> File:
    owner, (store, file_id) = caller_of(request).name, file_store(request).locate(new_file_id())
    reservation, declared = reservation_of(request), request.headers.get("content-length")
    reserve(reservation, min(int(declared or store.buffer_bytes), store.buffer_bytes))
    writer = await store.call(store.create, owner, file_id)
    try:
        async for chunk in form.content():
            await store.call(writer.write, chunk)
        filename, (purpose, keep_s) = _filename(form), terms(writer.size)
        await store.call(writer.close)
        now, size = time.time(), writer.size
        file = File(file_id, owner, filename, purpose, size, now, now + keep_s, writer.digest)
        await asyncio.to_thread(gateway_of(request).files.add, file)
    except Exception:
        with suppress(StoreUnavailable):
            await store.call(_abandon, store, writer, owner, file_id)
        raise
    reservation.resize(0)
    return file


@asynccontextmanager
async def job_input(request: Request, form: Form) -> AsyncIterator[msgspec.Raw]:
    """The form's file, as the input of a job that the block queues. A refusal deletes it."""
    file = await receive(request, form, lambda _: (JOB_INPUT, _JOB_INPUT_S))
    try:
        yield msgspec.Raw(values.encode(values.file_reference(file.id)))
    except CeleriacError as error:
        may_have_job = isinstance(error, StoreUnavailable | JobFailed)
        if not (may_have_job or isinstance(error.__cause__, JobFailed)):
            await discard(request, file.id)
        raise


async def discard(request: Request, file_id: str) -> None:
    """Delete a `job_input` that has no job. If that fails, it expires."""
    store, name = file_store(request).locate(file_id)
    with suppress(StoreUnavailable):
        await asyncio.to_thread(gateway_of(request).files.discard, file_id)
        await store.call(store.delete, caller_of(request).name, name)


def _abandon(store: FileStore, writer: Writer, owner: str | None, name: str) -> None:
    with suppress(StoreUnavailable):
        writer.close()
    store.delete(owner, name)


def _filename(form: Form) -> str:
    if form.filename is None:
        raise BadField(form.file_field, f"'{form.file_field}': This field is required.")
    if len(form.filename) > _MAX_FILENAME_LENGTH or "\0" in form.filename:
        message = f"A filename has up to {_MAX_FILENAME_LENGTH} characters, no NUL."
        raise BadField(form.file_field, message)
    return form.filename
