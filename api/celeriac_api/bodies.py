"""Receives a whole body, within the limit for one and the gateway's budget for all."""

import asyncio
import zlib
from io import BytesIO

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message

from celeriac._json_limits import MAX_JSON_BYTES
from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.budget import Reservation, reservation_of

_COPIES = 3
"""The body, its job's payload, and the copy that is being searched or sent."""
# After this, a body counts only as far as it has come, so stalled uploads keep no room from others.
_KEEP_ROOM_S = 2
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PART_BYTES = 2**16


async def receive_body(request: Request) -> bytes:
    """The limits hold for the body as it is sent, and again once it is decompressed.

    Parse it before waiting for anything else: a large one is given when it is its turn for that.
    """
    reservation = reservation_of(request)
    reserve(reservation, int(header(request, b"content-length") or 0))
    if reservation.size > _COPIES * _PART_BYTES:
        body = await _receive_in_parts(request, reservation, None)
    elif (first := await request.receive()).get("more_body", True):
        body = await _receive_in_parts(request, reservation, first)
    else:
        reserve(reservation, len(body := first["body"]))
    if (encoding := (header(request, b"content-encoding") or "").lower()) not in ("", "identity"):
        body = await _decompressed(body, encoding, reservation)
    await reservation.take_turn()
    return body


def header(request: Request, name: bytes) -> str | None:
    for key, value in request.scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


def reserve(reservation: Reservation, body_bytes: int) -> None:
    """Make room for a body of that size, and for the copies of it that every route makes."""
    if body_bytes > MAX_JSON_BYTES:
        raise TooLarge(f"The body is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    if _COPIES * body_bytes > reservation.size:
        reservation.resize(_COPIES * body_bytes)


async def _receive_in_parts(
    request: Request, reservation: Reservation, first: Message | None
) -> bytes:
    body = BytesIO()
    lapse = asyncio.get_running_loop().call_later(
        _KEEP_ROOM_S, lambda: reservation.resize(_COPIES * body.tell())
    )
    try:
        message = first or await request.receive()
        while message["type"] != "http.disconnect":
            reserve(reservation, body.tell() + len(message["body"]))
            body.write(message["body"])
            if not message["more_body"]:
                return body.getvalue()
            if body.tell() > _PART_BYTES:
                await reservation.budget.pace()
            message = await request.receive()
    finally:
        lapse.cancel()
    raise ClientDisconnect


async def _decompressed(packed: bytes, encoding: str, reservation: Reservation) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise InvalidRequest(f"Content-Encoding must be gzip or deflate, not {encoding!r:.60}.")
    stream, source, body = zlib.decompressobj(_GZIP_OR_ZLIB), BytesIO(packed), BytesIO()
    while not stream.eof:
        given = stream.unconsumed_tail or source.read(_PART_BYTES)
        try:
            part = stream.decompress(given, _PART_BYTES)
        except zlib.error as error:
            raise InvalidRequest(f"The body is not {encoding} data: {error}") from None
        if not (given or part):
            break
        reserve(reservation, body.tell() + len(part))
        body.write(part)
        if body.tell() >= _PART_BYTES:
            await reservation.budget.pace()
    if not stream.eof or stream.unused_data or source.read(1):
        raise InvalidRequest(f"The body is not one whole {encoding} stream.")
    return body.getvalue()
