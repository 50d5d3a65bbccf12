"""What the registry says of a model, kept for a moment so that a request costs no extra read."""

import asyncio
import time
from dataclasses import dataclass
from functools import cache

import msgspec
from fastapi import Request

from celeriac.desk.desk import Desk
from celeriac.errors import CeleriacError, UnknownModel
from celeriac.repository import Listing
from celeriac.store import keys
from celeriac_api.gateway import gateway_of

TABULAR = frozenset({"sklearn", "mlflow", "onnx"})
CUSTOM = frozenset({"python", "pipeline"})
"""Every other runtime takes one text."""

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
    "python": Signature(),
    "pipeline": Signature(),
}


class UnknownVersion(CeleriacError):
    code = UnknownModel.code


@dataclass(frozen=True, slots=True)
class Card:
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


async def card_of(request: Request, name: str, version: str | None = None) -> Card:
    desk = gateway_of(request).desk
    read_at, card = _shelf(desk).get(name, (0.0, None))
    if card is None or card.signature is None or time.monotonic() - read_at > _FRESH_FOR_S:
        card = await _read(desk, name)
    if version is None or version == card.version:
        return card
    if version not in card.versions:
        known = ", ".join(card.versions)
        raise UnknownVersion(f"{name} has no version {version!r:.60}. It has: {known}.")
    return await card_of(request, card.versions[version])


async def with_signature(request: Request, card: Card) -> Card:
    """For a model that has loaded: its first answer can outrun its worker's report."""
    for delay_s in _SIGNATURE_DELAYS_S:
        if card.signature is not None:
            break
        await asyncio.sleep(delay_s)
        card = await _read(gateway_of(request).desk, card.listing.name)
    return card


@cache
def _shelf(_: Desk) -> dict[str, tuple[float, Card]]:
    return {}


async def _read(desk: Desk, name: str) -> Card:
    listed = await desk.store.command("HGET", keys.MODELS, name)
    if listed is None:
        _shelf(desk).pop(name, None)
        raise UnknownModel(name)
    listing = msgspec.json.decode(listed, type=Listing)
    signed = await desk.store.command("HGET", keys.SIGNATURES, name)
    signature = msgspec.json.decode(signed, type=Signature) if signed else None
    card = Card(listing, _BUILT_IN.get(listing.runtime, signature))
    _shelf(desk)[name] = time.monotonic(), card
    return card
