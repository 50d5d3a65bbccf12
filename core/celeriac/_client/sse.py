"""Splits a response's bytes into server-sent events. Pure."""

from typing import NamedTuple


class RawEvent(NamedTuple):
    name: bytes
    data: bytes
    id: bytes | None


class EventParser:
    """For a gateway's events, which have one line of data each."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._fields: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> list[RawEvent]:
        """Gives the events that this completes. One that is cut short never comes, nor its id."""
        *ends, rest = chunk.split(b"\n")
        events = []
        for end in ends:
            line, self._line = b"".join((self._line, end)).removesuffix(b"\r"), bytearray()
            if line:
                name, _, value = line.partition(b":")
                self._fields[name] = value.removeprefix(b" ")
                continue
            fields, self._fields = self._fields, {}
            if b"data" in fields:
                events.append(
                    RawEvent(fields.get(b"event", b""), fields[b"data"], fields.get(b"id"))
                )
        self._line += rest
        return events
