"""Pipelines that do what their inputs say."""

import asyncio
import os
import threading
import time
from pathlib import Path

from celeriac import InvalidInput, JobFailed


async def script(run, orders):
    return [await obey(run, *order) for order in orders]


async def obey(run, verb, *args):
    match verb:
        case "call":
            return await run.call(*args)
        case "gather":
            return await asyncio.gather(*(obey(run, *order) for order in args))
        case "try":
            try:
                return await run.call(*args)
            except JobFailed as error:
                return error.code
        case "give up":
            try:
                return await asyncio.wait_for(run.call(*args), 0.2)
            except TimeoutError:
                return "gave up"
        case "gate":
            while not Path(args[0]).exists():
                await asyncio.sleep(0.01)
        case "compute":
            return await run.compute(await_file, args[0])
        case "fetch":
            async with run.http.get(args[0]) as response:
                return await response.text()
        case "block":
            time.sleep(args[0])
        case "exit":
            os._exit(1)
        case "reject":
            raise InvalidInput("not this one")
        case "fail":
            raise JobFailed(*args)
        case "describe":
            return {"params": run.params, "options": run.options}
    return None


def await_file(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return threading.current_thread() is not threading.main_thread()


async def tree(run, depth):
    """Counts its leaves, calling `options.next` twice for each level."""
    if not depth:
        return 1
    branches = (run.call(run.options["next"], depth - 1) for _ in range(run.params.get("width", 2)))
    return sum(await asyncio.gather(*branches))


def not_async(run, input):
    return input
