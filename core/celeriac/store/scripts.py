"""Assembles the Lua scripts into a library of Redis functions, and describes calls to them.

A library defines its shared code once. EVAL would do so again at every call.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Generic, TypeVar

import msgspec
from redis.exceptions import ResponseError

T = TypeVar("T")

Command = tuple[Any, ...]

_SHARED = ("keys", "base", "gathered", "timings", "queue", "steps", "finish", "release")


@dataclass(slots=True)
class Call(Generic[T]):
    name: str
    args: bytes
    decode: Callable[[Any], T]

    def by_function(self) -> Command:
        return "FCALL", f"{_library().name}_{self.name}", 0, self.args

    def by_source(self) -> Command:
        """For a Redis without the library. A full one can't load it until scripts free room."""
        library = _library()
        source = f"#!lua flags=allow-oom\n{library.shared}\n{_run(library.scripts[self.name])}"
        return "EVAL", source, 0, self.args


def call(name: str, decode: Callable[[Any], T], /, **args: Any) -> Call[T]:
    """A call of `lua/<name>.lua`, which sees the keyword arguments as the table `args`."""
    return Call(name, msgspec.msgpack.encode(args), decode)


def ignore(_reply: Any) -> None:
    """The decoder of a script that returns nothing."""


def lacks_library(error: ResponseError) -> bool:
    return str(error).startswith("Function not found")


def load_library() -> Command:
    library = _library()
    # A full Redis must still settle and archive jobs: that is what frees its memory.
    functions = [
        f"redis.register_function{{ function_name = '{library.name}_{name}', "
        f"flags = {{ 'allow-oom' }}, callback = function(_, ARGV) {_run(body)} end }}"
        for name, body in library.scripts.items()
    ]
    source = "\n".join([f"#!lua name={library.name}", library.shared, *functions])
    return "FUNCTION", "LOAD", "REPLACE", source


@dataclass(frozen=True)
class _Library:
    name: str
    """Follows from the code, so that two releases can share a Redis during an upgrade."""
    shared: str
    scripts: dict[str, str]


@cache
def _library() -> _Library:
    folder = files("celeriac.store") / "lua"
    shared = "\n".join((folder / "lib" / f"{name}.lua").read_text() for name in _SHARED)
    scripts = {
        file.name.removesuffix(".lua"): file.read_text()
        for file in folder.iterdir()
        if file.name.endswith(".lua")
    }
    digest = hashlib.sha256(msgspec.json.encode((shared, scripts), order="sorted")).hexdigest()
    return _Library(f"celeriac_{digest[:12]}", shared, scripts)


def _run(body: str) -> str:
    return f"return run(function()\n{body}end, ARGV[1])"
