"""A response's stream of events.

A client resumes a stream by an event's number, perhaps days later, when the job's log of pieces
is gone. So the text is cut into deltas by its own characters, and not as it happened to arrive:
every reading of a job gives the same events under the same numbers, and none has to be stored.
"""

import re
from typing import Any

from celeriac._jobs import Ended, Record
from celeriac._openai.calls import Json
from celeriac._openai.responses import ResponseCall, message_item, text_part

# A word and the character after it. The quantifiers are possessive, so that text that comes later
# can't change a match.
_DELTA = re.compile(r"\s{0,16}+[A-Za-z0-9]{0,15}+.", re.DOTALL)


class ResponseEvents:
    """Gives only the events whose numbers are above `after`."""

    def __init__(self, call: ResponseCall, record: Record, after: int = -1) -> None:
        self._call, self._record, self._after = call, record, after
        self._count = 0
        self._events: list[Json] = []
        self._uncut = ""
        self._is_in_progress = self._has_message = False
        self._message = message_item(record, "in_progress", [])
        self._in_text = {"item_id": self._message["id"], "output_index": 0, "content_index": 0}

    def opening(self) -> list[Json]:
        if self._call.background:
            self._add_outline("created", "queued")
            self._add_outline("queued", "queued")
        else:
            self._add_outline("created", "in_progress")
        return self._take()

    def on_text(self, text: str) -> list[Json]:
        self._open_message()
        text, start = self._uncut + text, 0
        while delta := _DELTA.match(text, start):
            self._add_delta(delta[0])
            start = delta.end()
        self._uncut = text[start:]
        return self._take()

    def on_end(self, job: Ended) -> list[Json]:
        response = self._call.describe(job)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                self._close_message(item)
            else:
                self._add_call(index, item)
            self._add("output_item.done", output_index=index, item=item)
        if not response["output"]:
            # A job that failed keeps none of its text, so a reader may be past this number.
            self._count = max(self._count, self._after + 1)
        # OpenAI has no event for a cancel.
        last = "incomplete" if response["status"] == "cancelled" else response["status"]
        self._add(last, response=response)
        return self._take()

    def _begin(self) -> None:
        if not self._is_in_progress:
            self._is_in_progress = True
            self._add_outline("in_progress", "in_progress")

    def _open_message(self) -> None:
        if not self._has_message:
            self._has_message = True
            self._begin()
            self._add("output_item.added", output_index=0, item=self._message)
            self._add("content_part.added", **self._in_text, part=text_part(""))

    def _close_message(self, item: Json) -> None:
        self._open_message()
        if self._uncut:
            self._add_delta(self._uncut)
        (part,) = item["content"]
        self._add("output_text.done", **self._in_text, text=part["text"], logprobs=[])
        self._add("content_part.done", **self._in_text, part=part)

    def _add_call(self, index: int, item: Json) -> None:
        self._begin()
        empty = item | {"status": "in_progress", "arguments": ""}
        place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
        self._add("output_item.added", output_index=index, item=empty)
        self._add("function_call_arguments.delta", **place, delta=arguments)
        self._add("function_call_arguments.done", **place, name=item["name"], arguments=arguments)

    def _add_delta(self, text: str) -> None:
        self._add("output_text.delta", **self._in_text, delta=text, logprobs=[])

    def _add_outline(self, type: str, status: str) -> None:
        self._add(type, response=self._call.outline(self._record, status))

    def _add(self, type: str, **members: Any) -> None:
        if self._count > self._after:
            event = {"type": f"response.{type}", "sequence_number": self._count, **members}
            self._events.append(event)
        self._count += 1

    def _take(self) -> list[Json]:
        events, self._events = self._events, []
        return events
