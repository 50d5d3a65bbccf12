"""Inputs and outputs as JSON: bytes travel as {"$bytes": base64}, arrays and tensors as lists."""

import base64
from typing import Any

import msgspec

from celeriac.errors import InvalidInput

_BYTES = "$bytes"
_SCALARS = frozenset({str, int, float, bool, type(None)})


def encode(value: Any) -> bytes:
    """Raises TypeError for a value that JSON can't hold. NaN and infinities become null."""
    return msgspec.json.encode(_plain(value))


def decode(text: bytes | msgspec.Raw) -> Any:
    try:
        value = msgspec.json.decode(text)
        return _with_bytes(value) if _BYTES.encode() in bytes(text) else value
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The input can't be read: {error}") from None


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return value if _SCALARS.issuperset(map(type, value)) else [_plain(item) for item in value]
    if isinstance(value, bytes | bytearray | memoryview):
        return {_BYTES: base64.b64encode(value).decode()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value


def _with_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_bytes(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and isinstance(value.get(_BYTES), str):
        return base64.b64decode(value[_BYTES], validate=True)
    return {key: _with_bytes(item) for key, item in value.items()}
