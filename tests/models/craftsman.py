"""A model and a pipeline that work with files and take their time.

An input is a list of orders, each a verb and its argument. Any other input is described.
"""

import hashlib
import logging
import os
import threading
import time
from pathlib import Path

from celeriac import Model, current_jobs
from celeriac_workers.runtimes.base import Annotated


class Craftsman(Model):
    def predict(self, inputs, params):
        return [
            self.obey(job, input["orders"]) if is_order(input) else described(input)
            for job, input in zip(current_jobs(), inputs, strict=True)
        ]

    def obey(self, job, orders):
        output = None
        for verb, argument in orders:
            match verb:
                case "emit":
                    job.emit(argument)
                case "progress":
                    job.progress(*argument)
                case "progress_in_a_thread":
                    threading.Thread(target=report, args=argument).start()
                case "await":
                    wait_until(Path(argument).exists)
                case "await_cancel":
                    wait_until(lambda: job.canceled)
                    Path(argument).touch()
                case "exit_once" if not Path(argument).exists():
                    Path(argument).touch()
                    os._exit(3)
                case "raise_once" if not Path(argument).exists():
                    Path(argument).touch()
                    raise ValueError("not this time")
                case "log":
                    logging.getLogger("mine").info("%s", argument)
                case "describe":
                    output = described(argument)
                case "shout":
                    output = {"loud": job.folder / "LOUD.txt"}
                    output["loud"].write_bytes(argument.read_bytes().upper())
                case "append":
                    with (output := Path(argument[0])).open("a") as file:
                        file.write(argument[1])
                case "return_path":
                    output = Path(argument)
                case "warn":
                    output = Annotated("cut", [argument])
                case "return":
                    output = argument
        return output


async def flow(run, input):
    """Hands a file that it was given, one that it made and one that a step made to its steps."""
    if is_order(input):
        return await run.call("craftsman", input)
    made = run.folder / "made.txt"
    made.write_text("made here")
    loud = (await run.call("craftsman", {"orders": [["shout", input["file"]]]}))["loud"]
    seen = await run.call("craftsman", [made, loud])
    if (flag := input.get("exit_once")) and not Path(flag).exists():
        Path(flag).touch()
        os._exit(3)
    return {"seen": seen, "loud": loud}


def is_order(input):
    return isinstance(input, dict) and "orders" in input


def described(value):
    if isinstance(value, list):
        return list(map(described, value))
    if isinstance(value, dict):
        return {name: described(item) for name, item in value.items()}
    if isinstance(value, Path):
        digest = hashlib.sha256(value.read_bytes()).hexdigest()
        return {"name": value.name, "sha256": digest, "path": str(value)}
    return value


def report(fraction, message):
    current_jobs()[0].progress(fraction, message)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)
