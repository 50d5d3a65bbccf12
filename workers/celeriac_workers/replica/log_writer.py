"""Turns a job's pieces into the entries of its log, and a log into the tokens to go on from."""

import msgspec

from celeriac._queue.consumer import Claimed
from celeriac._queue.event_log import START, Entry
from celeriac_workers.runtimes.base import Piece


class LogWriter:
    def __init__(self, job: Claimed, model_version: str | None, call: int | None = None) -> None:
        """A log that this model can't continue is replaced.

        `call` numbers a call that emits its text, since one claim may run a job more than once.
        """
        entries = msgspec.convert(job.events, list[Entry])
        self.tokens = [token for entry in entries for token in entry.tokens]
        self._text = ""
        self._new_tokens: list[int] = []
        self._header: Entry | None
        if self.tokens and entries[0].model_version == model_version:
            self._header, self._end = None, entries[-1].end
        else:
            claim = job.token if call is None else f"{job.token} {call}"
            self._header = Entry(
                claim=claim, model_version=model_version, is_emitted=call is not None
            )
            self._end, self.tokens, job.logged = START, [], 0
        self.would_restart = False
        """Whether it has text but no tokens, so that the next engine would have to begin again."""

    def add(self, piece: Piece) -> None:
        self._text += piece.text.encode(errors="replace").decode()
        self._new_tokens += piece.tokens
        self.would_restart |= bool(piece.text and not piece.tokens)

    def take(self) -> list[Entry]:
        """The entries for what has been added since the last call."""
        entries = [self._header] if self._header else []
        if self._text or self._new_tokens:
            self._end = self._end.after(self._text)
            entries.append(Entry(self._text, self._new_tokens, self._end))
        self._header, self._text, self._new_tokens = None, "", []
        return entries
