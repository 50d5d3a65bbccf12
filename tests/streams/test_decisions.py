"""The pure parts: what a reader lacks, how bytes become events, and who yields."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from celeriac._client.sse import EventParser
from celeriac._jobs import LEVELS, Ended, Record
from celeriac._queue.event_log import START
from celeriac_api import sse
from celeriac_api.job_events import Restart, Text, last_events, unseen
from celeriac_workers.replica.yielding import job_to_yield

TEXTS = st.text("ab🥬", max_size=6)


@given(TEXTS, st.lists(TEXTS, max_size=4))
def test_whatever_a_reader_has_it_ends_with_the_output_and_restarts_only_if_it_must(had, pieces):
    whole, text, start = "".join(pieces), had, START
    for piece in pieces:
        if (new := unseen(START.after(text), start, piece)) is None:
            break
        text, start = text + new, start.after(piece)
    output = msgspec.Raw(msgspec.json.encode({"text": whole}))
    events = last_events(Ended(Record("id", "m", 1, 0, "succeeded"), output), START.after(text))
    for event in events:
        text = "" if isinstance(event, Restart) else text
        text += event.text if isinstance(event, Text) else ""

    assert text == whole
    assert isinstance(events[0], Restart) != whole.startswith(had)


@given(st.lists(st.text(), max_size=3), st.integers(1, 40), st.sampled_from([b"\n", b"\r\n"]))
def test_events_survive_any_chunking_and_one_that_is_cut_never_comes(texts, size, newline):
    frames = [sse.HEARTBEAT + sse.frame(text, "text", str(n)) for n, text in enumerate(texts)]
    body = b"".join([*frames, sse.frame("cut", "text", "9")[:-1]]).replace(b"\n", newline)
    parser = EventParser()

    events = [it for at in range(0, len(body), size) for it in parser.feed(body[at : at + size])]

    assert [(int(it.id), msgspec.json.decode(it.data)) for it in events] == list(enumerate(texts))


def test_the_youngest_low_job_without_a_deadline_yields():
    def job(name, priority="low", **fields):
        return Record(name, "m", LEVELS[priority], 0, **fields)

    held = [job("old"), job("young"), job("due", deadline_at=1), job("normal", "normal")]

    assert job_to_yield(held, would_restart=(), is_full=True).id == "young"
    assert job_to_yield(held, would_restart={"young"}, is_full=True).id == "old"
    assert job_to_yield(held, would_restart=(), is_full=False) is None
    assert job_to_yield(held[:2], would_restart=(), is_full=False).id == "young"
