"""A job's log of generated text: its entries, and one reader's way through them."""

import asyncio
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import msgspec

from celeriac._jobs import Ended, decode_entry
from celeriac._queue import keys
from celeriac._queue.connection import Connection
from celeriac._queue.lookup import Found, Live

# The most entries that a reader holds. One that falls further behind reads the rest from Redis.
PAGE = 128
_NEW_PROGRESS = b"0%"


class Position(NamedTuple):
    """The end of a text. It means the same whether or not the text is still in a log."""

    length: int = 0
    crc: int = 0
    """The text's CRC-32, which tells it from another attempt's."""

    def after(self, text: str) -> "Position":
        return Position(self.length + len(text), zlib.crc32(text.encode(), self.crc))


START = Position()


class Entry(msgspec.Struct, omit_defaults=True):
    """A piece of text. A log's first entry has none, and says who began the log."""

    text: str = ""
    tokens: Sequence[int] = ()
    end: Position = START
    claim: str | None = None
    model_version: str | None = None
    is_emitted: bool = False
    """A model's own code wrote the log, and so it continues no earlier one."""


_decode = msgspec.json.Decoder(Entry).decode


class LogReader:
    """Gets entries as Redis publishes them, and reads the log only for those that it missed."""

    def __init__(self, job: Live | Ended, redis: Connection, find: Callable[[], Awaitable[Found]]):
        """`find` reads the job, and has Redis publish its entries and outcome from then on."""
        self.job: Found = job
        """As it was last seen. None once it has left Redis."""
        self._key = keys.EVENTS + job.record.id
        self._redis = redis
        self._find = find
        self._published: deque[bytes] = deque()
        self._arrived = asyncio.Event()
        self._header = Entry()
        self._is_replaced = False
        self.rewind()

    @property
    def is_at_end(self) -> bool:
        return not (isinstance(self.job, Live) or self._is_behind)

    def invalidates(self, seen: Position) -> bool:
        """Whether a reader's text is from an earlier run of a model's own code. Says so once."""
        is_replaced, self._is_replaced = self._is_replaced, False
        is_shorter = self.is_at_end and self._end.length < seen.length
        return self._header.is_emitted and seen != START and (is_replaced or is_shorter)

    def rewind(self) -> None:
        self._count, self._end, self._is_behind = 0, START, True

    def on_message(self, message: bytes) -> None:
        """Takes an entry with its number, or the outcome. Other news has the job read again."""
        if message not in (b"", _NEW_PROGRESS) and len(self._published) < PAGE:
            self._published.append(message)
        else:
            self._is_behind = True
        self._arrived.set()

    async def read(self, wait_s: float) -> list[tuple[Position, str]]:
        """The next pieces, each with its start. They begin again if the log was replaced.

        After `wait_s` without a message, it reads the job again.
        """
        if not (self._is_behind or self._published):
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(wait_s, self.on_message, b"")
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        return await self._read_page() if self._is_behind else self._take_published()

    def _take_published(self) -> list[tuple[Position, str]]:
        pieces = []
        while self._published and not self._is_behind:
            number, _, rest = (message := self._published.popleft()).partition(b" ")
            if not number.isdigit():
                self.job = decode_entry(message)
            elif int(number) == self._count and self._follows(entry := _decode(rest)):
                pieces.append(self._take(entry))
            elif int(number) == 0:  # It begins a new log.
                self.rewind()
            else:  # An earlier number has come with a page already.
                self._is_behind = int(number) >= self._count
        return pieces

    async def _read_page(self) -> list[tuple[Position, str]]:
        self._published.clear()
        self._is_behind = False
        # From the last entry that was read, to see that the log is still the same one.
        first = max(0, self._count - 1)
        try:
            # The job first: if it has ended by then, the entries that follow are all there are.
            if isinstance(self.job, Live):
                self.job = await self._find()
            socket = self._redis.next_socket
            page = await self._redis.command("LRANGE", self._key, first, first + PAGE - 1)
            await self._redis.await_replica(socket)
        except BaseException:
            self._is_behind = True
            raise
        entries = [_decode(entry) for entry in page]
        if self._count and not (entries and entries.pop(0).end == self._end):
            self.rewind()
            return []
        self._is_behind |= len(page) == PAGE
        return [self._take(entry) for entry in entries]

    def _follows(self, entry: Entry) -> bool:
        return self._end.after(entry.text) == entry.end

    def _take(self, entry: Entry) -> tuple[Position, str]:
        if self._count == 0:
            self._is_replaced |= self._header.claim not in (None, entry.claim)
            self._header = entry
        start, self._end, self._count = self._end, entry.end, self._count + 1
        return start, entry.text
