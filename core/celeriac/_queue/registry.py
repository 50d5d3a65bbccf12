"""The registry of models, which outlives the workers, and the state of those who serve them."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from celeriac._cluster import Cluster, ModelSpec, ReplicaInfo
from celeriac._eta import Backlog
from celeriac._queue.connection import Connection

_decode_spec = msgspec.json.Decoder(ModelSpec).decode
_decode_replica = msgspec.json.Decoder(ReplicaInfo).decode
_decode_backlogs = msgspec.msgpack.Decoder(list[tuple[str, Backlog]]).decode


async def register(
    redis: Connection,
    specs: Iterable[ModelSpec] = (),
    removed: Iterable[str] = (),
    signatures: Mapping[str, Any] | None = None,
) -> None:
    await redis.script(
        "register",
        specs={spec.name: _json(spec) for spec in specs},
        signatures={name: _json(value) for name, value in (signatures or {}).items()},
        removed=list(removed),
    )


async def read_cluster(redis: Connection) -> Cluster:
    specs, replicas, backlogs = await redis.script("read_cluster")
    return Cluster(
        map(_decode_spec, specs),
        [_decode_replica(replica) for replica in replicas if replica],
        dict(_decode_backlogs(backlogs)),
    )


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
