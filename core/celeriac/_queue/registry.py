"""The registry of models, which outlives the workers, and the state of those who serve them."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from celeriac._cluster import Cluster, ModelSpec, ReplicaInfo
from celeriac._eta import Backlog
from celeriac._queue import keys
from celeriac._queue.connection import Connection
from celeriac._queue.lookup import pairs
from celeriac.errors import UnknownModel

_decode_spec = msgspec.json.Decoder(ModelSpec).decode
_decode_replica = msgspec.json.Decoder(ReplicaInfo).decode
_decode_backlogs = msgspec.msgpack.Decoder(list[tuple[str, Backlog]]).decode


async def register(
    redis: Connection,
    specs: Iterable[ModelSpec] = (),
    removed: Iterable[str] = (),
    signatures: Mapping[str, Any] | None = None,
    only_missing: bool = False,
) -> None:
    """`only_missing` is for specs that a reload may have outdated since they were read."""
    await redis.script(
        "register",
        specs={spec.name: _json(spec) for spec in specs},
        signatures={name: _json(value) for name, value in (signatures or {}).items()},
        removed=list(removed),
        only_missing=only_missing,
    )


async def set_paused(redis: Connection, model: str, is_paused: bool) -> None:
    socket = redis.next_socket
    if not await redis.script("pause", model=model, is_paused=is_paused):
        raise UnknownModel(model)
    await redis.await_stored(socket)


async def queued_by_caller(redis: Connection) -> dict[str, int]:
    """Each API key's waiting jobs over all models, as its quota counts them."""
    flat = await redis.command("HGETALL", keys.CALLERS)
    return {name.decode(): int(count) for name, count in pairs(flat)}


async def read_cluster(redis: Connection) -> Cluster:
    specs, replicas, backlogs, paused = await redis.script("read_cluster")
    return Cluster(
        map(_decode_spec, specs),
        [_decode_replica(replica) for replica in replicas if replica],
        dict(_decode_backlogs(backlogs)),
        map(bytes.decode, paused),
    )


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
