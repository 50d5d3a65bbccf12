"""The limits on a request's JSON, whether it is an HTTP body or a line of a batch."""

import re
from array import array
from itertools import accumulate

from celeriac.errors import InvalidRequest, TooLarge

MAX_JSON_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 2**20
"""Arrays and objects. An empty one takes three bytes in a body, and twenty times that in memory."""
_ITEM_BYTES, _CONTAINER_BYTES = 80, 350
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_STRING = re.compile(rb'"[^"]*"?')


def parsed_bytes(body: bytes) -> int:
    """About how much memory the body takes as Python objects, while they are made into jobs."""
    # One wide character makes all of its string wide, and the encoder adds a copy in UTF-8.
    width = 1 if body.isascii() and b"\\u" not in body else 5
    containers = body.count(b"[") + body.count(b"{")
    return width * len(body) + _ITEM_BYTES * body.count(b",") + _CONTAINER_BYTES * containers


def check_structure(body: bytes) -> None:
    """Measure the JSON before a parser builds it, with no Python loop over its bytes."""
    if body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two adjacent quotes moves no bracket into or out of a string.
    structure = unescaped.translate(_BRACKETS_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = _STRING.sub(b"", structure)
    if len(steps) > 2 * MAX_JSON_CONTAINERS:
        raise TooLarge(f"The JSON has more than {MAX_JSON_CONTAINERS:,} arrays and objects.")
    if max(accumulate(array("b", steps)), default=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(f"The JSON is nested deeper than {MAX_JSON_DEPTH} levels.")
