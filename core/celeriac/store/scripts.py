"""Assembles the Lua scripts and describes calls to them."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Script:
    source: str
    sha: str


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    script: Script
    args: bytes
    decode: Callable[[Any], T]


def call(name: str, decode: Callable[[Any], T], /, **args: Any) -> Call[T]:
    """A call of `lua/<name>.lua`, which sees the keyword arguments as the table `args`."""
    return Call(_script(name), msgspec.msgpack.encode(args), decode)


def ignore(_reply: Any) -> None:
    """The decoder of a script that returns nothing."""


@cache
def _script(name: str) -> Script:
    folder = files("celeriac.store") / "lua"
    body = (folder / f"{name}.lua").read_text()
    uses = re.match(r"-- uses: (.*)", body)
    libraries = ["keys", "base", "reply", *(uses[1].split() if uses else [])]
    parts = [(folder / "lib" / f"{library}.lua").read_text() for library in libraries]
    # A full Redis must still settle and archive jobs: that is what frees its memory.
    source = "\n".join(["#!lua flags=allow-oom", *parts, body])
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())
