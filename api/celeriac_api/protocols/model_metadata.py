"""What the registry says of a model, kept for a moment so that a request costs no extra read."""

import asyncio
import time
from dataclasses import dataclass
from functools import cache

import msgspec
from fastapi import Request

from celeriac._queue import keys
from celeriac._queue.producer import Producer
from celeriac._repository import Listing
from celeriac.errors import CeleriacError, UnknownModel
from celeriac_api.gateway import gateway_of

TABULAR = frozenset({"sklearn", "mlflow", "onnx"})
CUSTOM = frozenset({"python", "pipeline"})
MEDIA = frozenset({"speech-to-text", "transformers"})
"""They take images or recordings as bytes."""

_FRESH_FOR_S = 1.0
_SIGNATURE_DELAYS_S = (0, 0.01, 0.05, 0.2, 0.7)
_ANY_SIZE = -1


class TensorSpec(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]


class Signature(msgspec.Struct):
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []


def _one_each(**datatypes: str) -> list[TensorSpec]:
    return [TensorSpec(name, datatype, [_ANY_SIZE]) for name, datatype in datatypes.items()]


_TEXT = _one_each(text="BYTES")
_GENERATOR = Signature(_TEXT, _one_each(text="BYTES", tokens="INT64", finish_reason="BYTES"))
_BUILT_IN = {
    "seq2seq": _GENERATOR,
    "text-generation": _GENERATOR,
    "text-classification": Signature(_TEXT, _one_each(label="BYTES", score="FP32")),
    "embedding": Signature(_TEXT, [TensorSpec("embedding", "FP32", [_ANY_SIZE, _ANY_SIZE])]),
    "rerank": Signature(
        _one_each(query="BYTES", documents="BYTES"), _one_each(index="INT64", score="FP32")
    ),
    "speech-to-text": Signature(
        _one_each(audio="BYTES"),
        _one_each(text="BYTES", language="BYTES", duration_s="FP64", segments="BYTES"),
    ),
    "transformers": Signature(_one_each(input="BYTES")),
    "python": Signature(),
    "pipeline": Signature(),
}


class UnknownVersion(CeleriacError):
    code = UnknownModel.code


@dataclass(frozen=True, slots=True)
class RegisteredModel:
    listing: Listing
    signature: Signature | None
    """None until a tabular model has loaded once."""

    @property
    def versions(self) -> dict[str, str]:
        """Triton's clients often ask for version 1, so a model that states none has that."""
        return self.listing.versions or {"1": self.listing.name}

    @property
    def version(self) -> str:
        return next(reversed(self.versions))


async def metadata_of(request: Request, name: str, version: str | None = None) -> RegisteredModel:
    producer = gateway_of(request).producer
    read_at, model = _cached(producer).get(name, (0.0, None))
    if model is None or model.signature is None or time.monotonic() - read_at > _FRESH_FOR_S:
        model = await _read(producer, name)
    if version is None or version == model.version:
        return model
    if version not in model.versions:
        known = ", ".join(model.versions)
        raise UnknownVersion(f"{name} has no version {version!r:.60}. It has: {known}.")
    return await metadata_of(request, model.versions[version])


async def with_signature(request: Request, model: RegisteredModel) -> RegisteredModel:
    """For a model that has loaded: its first answer can outrun its worker's report."""
    for delay_s in _SIGNATURE_DELAYS_S:
        if model.signature is not None:
            break
        await asyncio.sleep(delay_s)
        model = await _read(gateway_of(request).producer, model.listing.name)
    return model


@cache
def _cached(_: Producer) -> dict[str, tuple[float, RegisteredModel]]:
    return {}


async def _read(producer: Producer, name: str) -> RegisteredModel:
    listed = await producer.redis.command("HGET", keys.SPECS, name)
    if listed is None:
        _cached(producer).pop(name, None)
        raise UnknownModel(name)
    listing = msgspec.json.decode(listed, type=Listing)
    signed = await producer.redis.command("HGET", keys.SIGNATURES, name)
    signature = msgspec.json.decode(signed, type=Signature) if signed else None
    model = RegisteredModel(listing, _BUILT_IN.get(listing.acts_as, signature))
    _cached(producer)[name] = time.monotonic(), model
    return model
