"""What a worker and its replica tell each other: JSON lines on a socket, and a shared watchdog."""

import mmap
import socket
import time
from typing import Any, Generic, TypeVar

import msgspec

from celeriac._cluster import ModelInfo
from celeriac._redis_access import RedisAccess

Incoming = TypeVar("Incoming")


class AssignedModel(msgspec.Struct, frozen=True):
    name: str
    folder: str
    manifest_json: str
    revision: str
    """Changes when the manifest or the model's files do."""


class Assignment(msgspec.Struct, tag=True):
    """The first message to a replica."""

    replica_id: str
    redis: RedisAccess
    files_url: str | None
    result_ttl_s: float
    log_level: str
    log_format: str
    device: str
    models: list[AssignedModel]
    preload: list[str]
    unloadable: dict[str, str]
    """Models whose loading has kept killing its process, and how."""
    memory_budget: int


class Retire(msgspec.Struct, tag=True):
    """Claim no more jobs of these models. A replica exits when it has no model and no job left."""

    models: list[str]


class Report(msgspec.Struct, tag=True, omit_defaults=True):
    """What changed in a replica since its last report."""

    models: dict[str, ModelInfo] = {}
    signatures: dict[str, Any] = {}
    finished: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    has_started: bool = False
    """Every model to preload has been tried."""
    is_done: bool = False
    """It is exiting on purpose, and holds no job."""
    fatal_error: str | None = None


class Link(Generic[Incoming]):
    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self._decoder = msgspec.json.Decoder(incoming)
        self._unread = b""

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(msgspec.json.encode(message) + b"\n")

    def receive_one(self) -> Incoming:
        """Wait for a message, and read no further."""
        with self.socket.makefile("rb", buffering=0) as stream:
            line = stream.readline()
        if not line:
            raise EOFError
        message: Incoming = self._decoder.decode(line)
        return message

    def receive(self) -> list[Incoming]:
        """The whole messages that have arrived. Raises EOFError once the other side is gone."""
        try:
            data = self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        lines, _, self._unread = (self._unread + data).rpartition(b"\n")
        return self._decoder.decode_lines(lines)


class Watchdog:
    """The replica writes when its call must end, and the worker reads it.

    Shared memory needs no cooperation from a process that is stuck in native code.
    """

    _ID_BYTES = 128
    SIZE = 16 + _ID_BYTES

    def __init__(self, fd: int) -> None:
        memory = memoryview(mmap.mmap(fd, self.SIZE))
        self._cells, self._job_id = memory[:16].cast("d"), memory[16:]

    def arm(self, timeout_s: float, job_id: str = "") -> None:
        """`job_id` is given when one job alone answers for the call."""
        self._job_id[:] = job_id.encode().ljust(self._ID_BYTES)
        self._cells[1] = timeout_s
        self._cells[0] = time.monotonic() + timeout_s

    def disarm(self) -> None:
        self._cells[0] = 0

    def culprit(self) -> str | None:
        return bytes(self._job_id).decode().strip() or None if self._cells[0] else None

    def overrun_timeout_s(self, counted_from: float) -> float | None:
        """A call that began before `counted_from` gets its whole time again from then."""
        ends_at, timeout_s = self._cells
        is_over = ends_at > 0 and max(ends_at, counted_from + timeout_s) < time.monotonic()
        return timeout_s if is_over else None
