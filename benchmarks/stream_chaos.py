"""Reads sampled streams while it kills processes, then compares each with its job's output.

python -m benchmarks.stream_chaos [--streams 2000] [--kills 20] [--seed 1] [--source MODEL]
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections import Counter

import jsonschema_rs
import uvloop

from benchmarks.chaos import Killer
from benchmarks.report import Report
from celeriac import CeleriacError
from celeriac._client.calls import Calls
from celeriac._client.shared import new_stream
from celeriac._client.stream import Restart, Stream, Text
from tests.harness import Stack, eventually
from tests.runtimes.tiny_checkpoints import SCHEMA, save_speller

MODEL = "writer"
KINDS = ("replica", "worker", "gateway", "redis")
READERS = 24
FAULTS = ("lost or failed", "restarts", "texts unlike their output", "broken schemas")
_TIMEOUT_S = 120
_is_valid = jsonschema_rs.validator_for(SCHEMA).is_valid


def request(number, tokens):
    """Every fourth has a schema, and the next a stop string whose start is often held back."""
    params = {"do_sample": True, "seed": number, "max_new_tokens": tokens}
    if number % 4 == 0:
        params |= {"json_schema": SCHEMA, "max_new_tokens": 200}
    else:
        params |= {"min_new_tokens": tokens} | ({"stop": "e q"} if number % 4 == 1 else {})
    return {"messages": [{"role": "user", "content": f"Describe trip {number}."}]}, params


class Readers:
    """They use the client's own stream. After each failure they try a gateway at random."""

    def __init__(self, urls, seed, tokens):
        self.urls, self.rng, self.tokens = urls, random.Random(seed), tokens
        self.readings = {}
        self.reconnections = 0

    async def read_all(self, numbers):
        numbers = iter(numbers)

        async def read_some():
            calls = Calls(self.rng.choice(self.urls), None, _TIMEOUT_S)

            def change_gateway(_error):
                calls.connection.url = self.rng.choice(self.urls)
                self.reconnections += 1

            calls.connection.on_retry = change_gateway
            for number in numbers:
                self.readings[number] = await self.read(calls, number)
            await calls.connection.close()

        await asyncio.gather(*(read_some() for _ in range(READERS)))

    async def read(self, calls, number):
        """Every third job is submitted without a stream, and gets its reader afterwards."""
        input, params = request(number, self.tokens)
        reading = {"text": "", "restarts": 0, "job": None, "has_schema": "json_schema" in params}
        try:
            if number % 3:
                stream = new_stream(calls, MODEL, input, params, "normal", None, _TIMEOUT_S)
            else:
                job = await calls.submit(MODEL, input, params)
                stream = Stream(calls.connection, calls.policy_for(_TIMEOUT_S), job.id)
            while not stream.is_done:
                event = await stream.next()
                reading["text"] += event.text if isinstance(event, Text) else ""
                reading["restarts"] += isinstance(event, Restart)
            await stream.close()
        except CeleriacError:
            return reading
        return reading | {"job": event, "output": json.loads(bytes(event.output))}


def judge(readings):
    faults = Counter()
    for reading in readings:
        faults["restarts"] += reading["restarts"]
        if not reading.get("output"):
            faults["lost or failed"] += 1
        elif reading["text"] != reading["output"]["text"]:
            faults["texts unlike their output"] += 1
        elif reading["has_schema"] and not obeys_schema(reading["text"]):
            faults["broken schemas"] += 1
    return +faults


def obeys_schema(text):
    try:
        return _is_valid(json.loads(text))
    except ValueError:
        return False


def run_chaos(stack, streams, kills, seed, source=None, tokens=100, workers=2, kinds=KINDS):
    """Gives the faults, the readers, and the jobs that changed replica.

    With each of those comes whether an undisturbed run gives the same text.
    """
    manifest = {"source": source, "dtype": "int16"}
    if source is None:
        manifest = {"source": str(save_speller(stack.folder / "weights", "qwen3"))}
    stack.add_model(MODEL, runtime="text-generation", batch={"max_size": 8}, **manifest)
    stack.environment["OMP_NUM_THREADS"] = "1"
    killer = Killer(stack, seed, "process", MODEL, workers)
    readers = Readers([api.url for api in killer.apis], seed, tokens)
    kinds = list(kinds * kills)[:kills]
    killer.rng.shuffle(kinds)

    def kill_all():
        # By the readers' progress and not by the clock, so that every kill meets open streams.
        for count, kind in enumerate(kinds, 1):
            due = count * (streams - READERS) / (kills + 1)
            eventually(lambda due=due: len(readers.readings) >= due, _TIMEOUT_S)
            killer.kill(kind)

    async def run():
        await asyncio.gather(readers.read_all(range(streams)), asyncio.to_thread(kill_all))

    uvloop.run(run())
    moved = [n for n, it in readers.readings.items() if it["job"] and it["job"].attempts > 1]
    again = Readers(readers.urls, seed, tokens)
    uvloop.run(again.read_all(moved))
    faults = judge(readers.readings.values())
    faults["keys left in Redis"] = len(stack.leftovers()) + sum(
        stack.redis.ttl(log) == -1 for log in stack.redis.keys("celeriac:events:*")
    )
    is_same = {n: again.readings[n]["text"] == readers.readings[n]["text"] for n in moved}
    return +faults, readers, is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=100, help="for a stream without a schema")
    parser.add_argument("--source", help="a chat model; by default a tiny one, of random weights")
    arguments = parser.parse_args()
    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        faults, readers, is_same = run_chaos(stack, **vars(arguments))
        report.figure("streams", len(readers.readings))
        for name in (*FAULTS, "keys left in Redis"):
            report.target(name, faults[name], not faults[name])
        report.figure("requests that readers sent again", readers.reconnections)
        report.target("streams that changed replica", len(is_same), bool(is_same))
        report.figure("of those, with a schema", sum(number % 4 == 0 for number in is_same))
        report.figure("of those, equal to an undisturbed run", sum(is_same.values()))


if __name__ == "__main__":
    main()
