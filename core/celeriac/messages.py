"""Celery's task message (protocol 2, JSON, in kombu's Redis envelope), without importing Celery."""

import base64
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from celeriac.errors import InvalidInput
from celeriac.jobs import NULL

_CELERY_PRIORITY = {1: 0, 2: 3, 3: 6}
_USAGE = 'A model\'s task takes args=[input] and kwargs={"params": {...}}, serialized as JSON.'


@dataclass(slots=True)
class Task:
    """What a message asks for."""

    input: msgspec.Raw
    params: dict[str, Any]
    not_before: float | None
    expires_at: float | None
    has_canvas: bool
    """Whether a chain, chord or link goes on from it."""


class _Schedule(msgspec.Struct):
    eta: datetime | None = None
    expires: datetime | None = None


class _Envelope(msgspec.Struct):
    body: bytes
    headers: _Schedule


class _Kwargs(msgspec.Struct, forbid_unknown_fields=True):
    params: dict[str, Any] | None = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_decode_body = msgspec.json.Decoder(
    tuple[tuple[msgspec.Raw], _Kwargs, dict[str, Any] | None]
).decode


def task_name(model: str) -> str:
    """The name of a model's Celery task, and of its queue."""
    return f"model.{model}"


def encode(
    job_id: str,
    model: str,
    level: int,
    input: msgspec.Raw = NULL,
    params: dict[str, Any] | None = None,
) -> str:
    task = task_name(model)
    body = base64.b64encode(msgspec.json.encode(([input], {"params": params or {}}, {}))).decode()
    # The id comes first so that the claim script finds it without parsing the rest.
    return (
        f'{{"headers":{{"id":"{job_id}","task":"{task}","lang":"py","root_id":"{job_id}"}},'
        f'"properties":{{"correlation_id":"{job_id}","delivery_tag":"{job_id}","delivery_mode":2,'
        f'"priority":{_CELERY_PRIORITY[level]},"body_encoding":"base64",'
        f'"delivery_info":{{"exchange":"","routing_key":"{task}"}}}},'
        f'"content-type":"application/json","content-encoding":"utf-8","body":"{body}"}}'
    )


def decode(message: bytes) -> Task:
    try:
        envelope = _decode_envelope(message)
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


def _timestamp(moment: datetime | None) -> float | None:
    return None if moment is None else moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
