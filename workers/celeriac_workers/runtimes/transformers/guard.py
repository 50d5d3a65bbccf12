"""Keeps a pipeline from the network and from the files that its input names.

Inputs have been checked by then. This is for processors that look into a text: that of Idefics
fetches any prompt that is a URL.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celeriac.errors import InvalidInput

_NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")

_callers_strings: ContextVar[set[str] | None] = ContextVar("callers_strings", default=None)


@contextmanager
def confined(*values: Any) -> Iterator[None]:
    """`values` are all that the caller sent."""
    token = _callers_strings.set(set(_strings(list(values))))
    try:
        yield
    finally:
        _callers_strings.reset(token)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, value.strip())
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (event == "open" or event in _NETWORK_EVENTS) and (named := _callers_strings.get()):
        if event != "open":
            raise InvalidInput("This model would fetch a URL in the input. Send a file instead.")
        if not isinstance(arguments[0], int) and os.fsdecode(arguments[0]) in named:
            raise InvalidInput("This model would read a path in the input. Send a file instead.")


sys.addaudithook(_audit)
