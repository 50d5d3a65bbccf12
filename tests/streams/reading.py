"""Reads a job's events over plain HTTP, apart from the client's code."""

import json
from contextlib import closing
from itertools import islice
from typing import NamedTuple


class Event(NamedTuple):
    name: str
    data: dict
    id: str | None


def events(api, job_id, after=None):
    headers = {"Last-Event-ID": after} if after else {}
    with api.stream("GET", f"/v1/jobs/{job_id}/events", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield from parse(response.iter_lines())


def parse(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            yield Event(fields["event"], json.loads(fields["data"]), fields.get("id"))
            fields = {}


def first_texts(api, job_id, count):
    """Reads that many `text` events, and hangs up."""
    with closing(events(api, job_id)) as stream:
        return list(islice((event for event in stream if event.name == "text"), count))


def text_of(events):
    return "".join(event.data["text"] for event in events if event.name == "text")


def names(events):
    return [event.name for event in events if event.name != "queued"]
