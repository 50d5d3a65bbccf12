"""The opaque `cursor` of a list of jobs: where its last page ended."""

import base64
from contextlib import suppress
from typing import Any

import msgspec

from celeriac.errors import InvalidRequest


def make_cursor(place: tuple[Any, ...]) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode()


def read_cursor(cursor: str, shape: Any) -> tuple[Any, ...]:
    with suppress(ValueError):
        place: tuple[Any, ...] = msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=shape)
        if all(str(member).isprintable() for member in place):
            return place
    raise InvalidRequest("cursor must be the `next` of an earlier page.")
