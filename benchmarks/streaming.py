"""What streaming costs a chat model, and how soon a first token comes.

python -m benchmarks.streaming [--source MODEL] [--samples 40]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks import load
from benchmarks.report import Report, spread
from benchmarks.workloads import CHAT
from celeriac import AsyncClient
from celeriac._manifest import Manifest
from celeriac_workers.replica.loader import load_model
from celeriac_workers.runtimes.base import Request
from tests.harness import Stack, eventually

CLIENTS = 32
ROUNDS = 4
PAUSE_S = 0.1
"""Before each first token that is timed, so that the threads of the last one have gone to sleep."""
BRIEF = {"params": {"max_new_tokens": 2}}


def at_full_length(request):
    limit = request["params"]["max_new_tokens"]
    return request | {"params": {"min_new_tokens": limit, "max_new_tokens": limit}}


def tokens_per_s(port, chat, seed, stream):
    requests = [at_full_length(request) | {"stream": stream} for request in chat.draw(seed)]
    posts = [load.post(chat.predict_path, request) for request in requests]
    replies = load.closed_loop(port, posts.__getitem__, CLIENTS, count=len(posts))
    assert all(b'"status":"succeeded"' in reply.body for reply in replies)
    tokens = sum(request["params"]["max_new_tokens"] for request in requests)
    return tokens / max(reply.sent_s + reply.latency_s for reply in replies)


def throughput(report, port, chat):
    rates = {False: [], True: []}
    warm_up = [load.post(chat.predict_path, it | BRIEF) for it in chat.warm_up_requests]
    load.closed_loop(port, warm_up.__getitem__, CLIENTS, count=CLIENTS)
    for round in range(ROUNDS):
        for stream in (round % 2 == 0, round % 2 == 1):
            rates[stream].append(tokens_per_s(port, chat, f"{round} {stream}", stream))
    report.figure("tokens/s, whole answers", spread(rates[False], 0))
    report.figure("tokens/s, streamed", spread(rates[True], 0))
    shares = [100 * ours / theirs for ours, theirs in zip(rates[True], rates[False], strict=True)]
    report.target("streamed over whole, % (90)", spread(shares), statistics.median(shares) >= 90)


def inputs(chat, name, count):
    return [chat.draw(f"{name} {n}")[0]["input"] for n in range(count)]


def first_token_in_process_ms(engine, input):
    started = time.perf_counter()
    engine.join([Request("timed", input, BRIEF["params"])])
    while engine:
        engine.step()
        if any(piece.text for piece in engine.pieces()):
            break
    elapsed_s = time.perf_counter() - started
    engine.drop("timed")
    return 1000 * elapsed_s


async def first_token_ms(client, chat, input):
    started, times = time.perf_counter(), []
    async for _ in client.stream(chat.name, input, BRIEF["params"], priority="high"):
        times.append(time.perf_counter())
    return 1000 * (times[0] - started)


async def idle_first_tokens(report, url, chat, engine, samples):
    """Each prompt goes to the engine in this process and through the queue, in turn."""
    direct, served = [], []
    async with AsyncClient(url) as client:
        for input in inputs(chat, "idle", samples + 3):
            await asyncio.sleep(PAUSE_S)
            direct.append(first_token_in_process_ms(engine, input))
            await asyncio.sleep(PAUSE_S)
            served.append(await first_token_ms(client, chat, input))
    direct, served = direct[3:], served[3:]
    report.figure("first token, the engine alone, ms", spread(direct))
    report.figure("first token, through the queue, ms", spread(served))
    added = [ours - theirs for ours, theirs in zip(served, direct, strict=True)]
    report.target("added by the queue, ms (10)", spread(added), statistics.median(added) < 10)
    return statistics.median(served)


async def busy_first_tokens(report, api, chat, idle_ms, samples):
    """The backlog of low jobs outlasts the samples, which come at random moments."""
    for seed in range(samples // 8 + 2):
        for request in chat.draw(f"batch {seed}"):
            api.queue(chat.name, **at_full_length(request), priority="low")
    eventually(lambda: api.model(chat.name)["running"] == CLIENTS)
    rng, busy = random.Random(0), []
    async with AsyncClient(api.url) as client:
        for input in inputs(chat, "busy", samples):
            await asyncio.sleep(rng.uniform(0.2, 0.8))
            busy.append(await first_token_ms(client, chat, input))
    assert api.model(chat.name)["queued"], "The backlog ran out."
    report.figure("first token of a high job beside the batch, ms", spread(busy))
    ratio = statistics.median(busy) / idle_ms
    report.target("busy over idle first token (3)", f"{ratio:.2f}", ratio <= 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=CHAT.source)
    parser.add_argument("--samples", type=int, default=40, help="for each kind of first token")
    arguments = parser.parse_args()
    chat, samples = replace(CHAT, source=arguments.source), arguments.samples
    with Report() as report, tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        chat.add_to(stack, dtype="int16")
        api = stack.serve(flower=True).api
        manifest = Manifest(runtime=chat.runtime, source=chat.source, dtype="int16")
        engine = load_model(manifest, Path(folder), "cpu").engine
        chat.await_loaded(api)
        throughput(report, api.port, chat)
        idle_ms = uvloop.run(idle_first_tokens(report, api.url, chat, engine, samples))
        uvloop.run(busy_first_tokens(report, api, chat, idle_ms, samples))


if __name__ == "__main__":
    main()
