"""The registry of models, which outlives the workers, and the survey of who serves them."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from celeriac.eta import Backlog
from celeriac.fleet import Fleet, ModelSpec, ReplicaInfo
from celeriac.store.scripts import Call, call, ignore

_decode_spec = msgspec.json.Decoder(ModelSpec).decode
_decode_replica = msgspec.json.Decoder(ReplicaInfo).decode
_decode_backlogs = msgspec.msgpack.Decoder(list[tuple[str, Backlog]]).decode


def register(
    specs: Iterable[ModelSpec] = (),
    removed: Iterable[str] = (),
    signatures: Mapping[str, Any] | None = None,
) -> Call[None]:
    return call(
        "register",
        ignore,
        specs={spec.name: _json(spec) for spec in specs},
        signatures={name: _json(value) for name, value in (signatures or {}).items()},
        removed=list(removed),
    )


def survey() -> Call[Fleet]:
    return call("survey", _fleet)


def _fleet(reply: Any) -> Fleet:
    specs, replicas, backlogs = reply
    return Fleet(
        map(_decode_spec, specs),
        [_decode_replica(replica) for replica in replicas if replica],
        dict(_decode_backlogs(backlogs)),
    )


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
