"""Assembles the scripts in `lua/` into a library of Redis functions.

A library defines its shared code once. EVAL would do so again at every call.
"""

import hashlib
from importlib.resources import files

_FOLDER = files(__package__) / "lua"
_SHARED = "\n".join(
    (_FOLDER / "lib" / f"{name}.lua").read_text()
    for name in ("keys", "base", "queue", "fair", "admit", "settle", "claim")
)
_BODIES = {
    file.name.removesuffix(".lua"): f"return run(function()\n{file.read_text()}end, ARGV)"
    for file in sorted(_FOLDER.iterdir(), key=lambda file: file.name)
    if file.name.endswith(".lua")
}

LIBRARY = "celeriac_" + hashlib.sha256(repr((_SHARED, _BODIES)).encode()).hexdigest()[:12]
"""It follows from the code, so that two releases of one format can share a Redis."""


def library_source() -> str:
    # A full Redis must still settle and archive jobs: that is what frees its memory.
    functions = [
        f"redis.register_function{{ function_name = '{LIBRARY}_{name}', "
        f"flags = {{ 'allow-oom' }}, callback = function(_, ARGV) {body} end }}"
        for name, body in _BODIES.items()
    ]
    return "\n".join([f"#!lua name={LIBRARY}", _SHARED, *functions])


def script_source(name: str) -> str:
    """For a Redis without the library. A full one can't load it until scripts free room."""
    return f"#!lua flags=allow-oom\n{_SHARED}\n{_BODIES[name]}"
