"""A job's payload, which Redis holds as opaque bytes.

Ours is the JSON array [input, params]. A stock client's is its whole Celery message (protocol 2,
JSON, in kombu's Redis envelope), which is read here without importing Celery.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from celeriac.errors import InvalidInput

_USAGE = 'A model\'s task takes args=[input] and kwargs={"params": {...}}, serialized as JSON.'


@dataclass(slots=True)
class Task:
    """What a payload asks for."""

    input: msgspec.Raw
    params: dict[str, Any]
    not_before: float | None = None
    expires_at: float | None = None
    has_canvas: bool = False
    """Whether a chain, chord or link goes on from it."""


class _Schedule(msgspec.Struct):
    eta: datetime | None = None
    expires: datetime | None = None


class _Envelope(msgspec.Struct):
    body: bytes
    headers: _Schedule


class _TraceHeaders(msgspec.Struct):
    traceparent: str
    tracestate: str = ""


class _TracedEnvelope(msgspec.Struct):
    headers: _TraceHeaders


class _Kwargs(msgspec.Struct, forbid_unknown_fields=True):
    params: dict[str, Any] | None = None


_decode_ours = msgspec.json.Decoder(tuple[msgspec.Raw, dict[str, Any]]).decode
_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_decode_body = msgspec.json.Decoder(
    tuple[tuple[msgspec.Raw], _Kwargs, dict[str, Any] | None]
).decode


def task_name(model: str) -> str:
    """The name of a model's Celery task, and of its queue."""
    return f"model.{model}"


def encode(input: msgspec.Raw, params: dict[str, Any]) -> bytes:
    return msgspec.json.encode((input, params))


def decode(payload: bytes) -> Task:
    try:
        if payload.startswith(b"["):
            return Task(*_decode_ours(payload))
        envelope = _decode_envelope(payload)
        (input,), kwargs, canvas = _decode_body(envelope.body)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The message can't be read: {error}. {_USAGE}") from None
    return Task(
        input=input,
        params=kwargs.params or {},
        not_before=_timestamp(envelope.headers.eta),
        expires_at=_timestamp(envelope.headers.expires),
        has_canvas=any(canvas.values()) if canvas else False,
    )


def trace_headers(message: bytes) -> dict[str, str] | None:
    """The trace context that a stock client has put in its message, if any."""
    try:
        return msgspec.structs.asdict(msgspec.json.decode(message, type=_TracedEnvelope).headers)
    except (ValueError, RecursionError):
        return None


def _timestamp(moment: datetime | None) -> float | None:
    return None if moment is None else moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
