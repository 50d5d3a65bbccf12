"""What a reader is told of a job, from any point of its text to its end, in any protocol."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import msgspec

from celeriac._jobs import Ended, Progress, output_text
from celeriac._queue.event_log import START, Position
from celeriac._queue.lookup import Live
from celeriac.errors import StoreUnavailable, UnknownJob
from celeriac_api.gateway import Gateway
from celeriac_api.job_responses import describe

HEARTBEAT_S = 5.0
_RETRY_S = 0.2
_POLL_S, _MIN_POLL_S = 1.0, 0.5
# A waiting job is read about this many times in the course of its ETA.
_POLLS_PER_ETA = 10


@dataclass(frozen=True, slots=True)
class Queued:
    position: int | None
    eta_s: float | None


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    end: Position
    """Of all the text so far. Its `length` is the piece's number, the same for every reader."""


@dataclass(frozen=True, slots=True)
class Restart:
    """The job's text doesn't begin with what the reader has, and is about to come anew."""

    attempt: int


@dataclass(frozen=True, slots=True)
class Done:
    job: Ended


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Nothing has happened for a while."""


Event = Queued | Text | Progress | Restart | Done | Heartbeat


async def job_events(
    gateway: Gateway, job: Live | Ended, after: Position = START, *, can_reconnect: bool = False
) -> AsyncGenerator[Event, None]:
    """Ends with `Done`, and waits through outages of Redis. Raises `UnknownJob` if the job is lost.

    With `can_reconnect`, it ends early when the gateway begins to shut down.
    """
    producer, job_id = gateway.producer, job.record.id
    wait_s, heartbeat_at = _MIN_POLL_S, time.monotonic() + HEARTBEAT_S
    queued: Queued | None = None
    progress: Progress | None = None
    with producer.log_reader(job) as log:
        while not log.is_at_end:
            if can_reconnect and producer.is_closing:
                return
            try:
                pieces = await log.read(min(wait_s, heartbeat_at - time.monotonic()))
            except StoreUnavailable:
                if isinstance(job, Ended):  # Its output has all of the text.
                    break
                pieces = []
                await asyncio.sleep(_RETRY_S)
            events: list[Event] = []
            if log.job is not job and log.job is not None:
                job, was_queued, queued = log.job, queued, _queued(gateway, log.job)
                events += [queued] if queued and queued != was_queued else []
                wait_s = _poll_interval_s(job, queued)
            must_restart = log.invalidates(after)
            for start, text in () if must_restart else pieces:
                if must_restart := (new := unseen(after, start, text)) is None:
                    break
                if new:
                    events.append(Text(new, after := after.after(new)))
            if must_restart:
                events.append(Restart(job.record.attempts))
                after = START
                log.rewind()
            if job.record.progress != progress and (progress := job.record.progress):
                events.append(progress)
            if events or time.monotonic() >= heartbeat_at:
                for event in events or [Heartbeat()]:
                    yield event
                heartbeat_at = time.monotonic() + HEARTBEAT_S

    ended = job if isinstance(job, Ended) else await gateway.read_history(job_id)
    if ended is None:
        raise UnknownJob(job_id)
    for event in last_events(await _with_text(gateway, ended), after):
        yield event


def unseen(seen: Position, start: Position, piece: str) -> str | None:
    """What a piece adds to a reader's text, or None if that turns out to be another text."""
    overlap = seen.length - start.length
    if overlap > len(piece):
        return ""
    return piece[overlap:] if start.after(piece[:overlap]) == seen else None


def last_events(job: Ended, seen: Position) -> list[Event]:
    """An output's `text` has the last word, so the pieces equal it even if the job has no log."""
    if job.record.status != "succeeded" or (text := output_text(job.output)) is None:
        return [Done(job)]
    is_prefix = START.after(text[: seen.length]) == seen
    events: list[Event] = [] if is_prefix else [Restart(job.record.attempts)]
    if rest := text[seen.length :] if is_prefix else text:
        events.append(Text(rest, START.after(text)))
    return [*events, Done(job)]


def _queued(gateway: Gateway, job: Live | Ended) -> Queued | None:
    if job.record.status != "queued":
        return None
    document = describe(job, gateway.producer.cluster)
    return Queued(document.position, document.eta_s)


def _poll_interval_s(job: Live | Ended, queued: Queued | None) -> float:
    """Redis announces text and outcomes, but not a job's progress in its queue or its expiry."""
    eta_s = queued.eta_s if queued else None
    wait_s = _POLL_S if eta_s is None else max(eta_s / _POLLS_PER_ETA, _MIN_POLL_S)
    return min(wait_s, job.time_left_s) if isinstance(job, Live) else wait_s


async def _with_text(gateway: Gateway, job: Ended) -> Ended:
    """An output in the file store is read whole only for its text."""
    record, files = job.record, gateway.producer.files
    if record.output_file is None or not record.output_has_text:
        return job
    try:
        if files is None:
            raise FileNotFoundError
        output = await files.call(files.read_whole, record.caller, record.output_file)
    except FileNotFoundError:
        raise StoreUnavailable("The file store that has the output") from None
    return Ended(msgspec.structs.replace(record, output_file=None), msgspec.Raw(output))
