"""Inputs and outputs as JSON. Bytes travel as {"$bytes": base64}, and files as {"$file": id}."""

import base64
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, ItemsView, KeysView, Mapping, Set, ValuesView
from contextlib import suppress
from datetime import date, datetime
from enum import Enum
from typing import Any

import msgspec

from celeriac import _arrays as arrays
from celeriac.errors import InvalidInput

Convert = Callable[[Any], Any]
"""Gives JSON's own types for a value that JSON lacks, or else that same value."""

_BYTES, _FILE = "$bytes", "$file"
_DOLLAR, _BACKSLASH = b"$\\"
_SCALARS = frozenset({str, int, float, bool, type(None)})


def encode(value: Any, convert: Convert | None = None) -> bytes:
    """Raises TypeError for a value that JSON can't hold. NaN and infinities become null."""
    return msgspec.json.encode(_plain(value, convert))


def decode(text: bytes | msgspec.Raw, loads: Callable[[bytes], Any] = msgspec.json.decode) -> Any:
    try:
        value = loads(text := bytes(text))
        return _replaced(value, _BYTES, _from_base64) if _may_have(text, _BYTES) else value
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The input can't be read: {error}") from None


def file_reference(file_id: str) -> dict[str, str]:
    return {_FILE: file_id}


def may_have_files(text: bytes | msgspec.Raw) -> bool:
    """Spares most values a search."""
    return _may_have(bytes(text), _FILE)


def with_files(value: Any, file_of: Callable[[str], Any]) -> Any:
    """A decoded value with each reference replaced by what `file_of` gives for its id."""
    return _replaced(value, _FILE, file_of)


def file_ids(text: bytes | msgspec.Raw) -> list[str]:
    """Each once, in order."""
    ids: list[str] = []
    if may_have_files(text):
        with_files(decode(text), ids.append)
    return list(dict.fromkeys(ids))


def _plain(value: Any, convert: Convert | None) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return _object(value, convert)
    if isinstance(value, list | tuple):
        is_flat = _SCALARS.issuperset(map(type, value))
        return value if is_flat else [_plain(item, convert) for item in value]
    if arrays.is_numeric(value):
        return value.tolist()
    if arrays.is_missing(value):
        return None
    if convert and (converted := convert(value)) is not value:
        return converted
    simpler = _simpler(value)
    return value if simpler is value else _plain(simpler, convert)


def _simpler(value: Any) -> Any:
    """One step towards JSON's types. What is given back as it is, is left to msgspec."""
    if isinstance(value, bytes | bytearray | memoryview):
        return {_BYTES: base64.b64encode(value).decode()}
    if isinstance(value, Enum):
        return value.value
    if (unpacked := arrays.unpacked(value)) is not value:
        return unpacked
    if isinstance(value, date) and type(value) not in (date, datetime):
        return value.isoformat().replace("+00:00", "Z")  # As msgspec, which takes no subclass.
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, ValuesView | KeysView | ItemsView | deque | range):
        return list(value)
    if isinstance(value, Set):
        with suppress(TypeError):
            return sorted(value)
        return list(value)
    if names := _field_names(value):
        return {name: getattr(value, name) for name in names}
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(
            value, builtin_types=(bytes, bytearray), enc_hook=lambda it: decode(encode(it))
        )
    if (pydantic := sys.modules.get("pydantic")) and isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    for kind, exact in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, kind):
            return exact(value)
    return value


def _field_names(value: Any) -> list[str]:
    """msgspec knows these classes, but not the arrays in them, and writes their bytes as text."""
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    attributes = getattr(type(value), "__attrs_attrs__", ())
    return [field.name for field in attributes if not field.name.startswith("_")]


def _object(value: dict[Any, Any], convert: Convert | None) -> dict[str, Any]:
    plain = {
        key if type(key) is str else _key(key): _plain(item, convert) for key, item in value.items()
    }
    if len(plain) < len(value):
        raise TypeError('two keys of one dict are the same as text, as 1 and "1" are')
    return plain


def _key(key: Any) -> str:
    text = encode(key)
    if text.startswith((b"[", b"{")):
        raise TypeError(f"a dict's key can't be of the type {type(key).__name__}")
    return msgspec.json.decode(text, type=str) if text.startswith(b'"') else text.decode()


def _may_have(text: bytes, tag: str) -> bool:
    # Some encoders write the dollar sign as an escape. One byte is ten times as quick to find.
    return (_DOLLAR in text and tag.encode() in text) or (_BACKSLASH in text and b"\\u0024" in text)


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _replaced(value: Any, tag: str, replace: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return [_replaced(item, tag, replace) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and isinstance(value.get(tag), str):
        return replace(value[tag])
    return {key: _replaced(item, tag, replace) for key, item in value.items()}
