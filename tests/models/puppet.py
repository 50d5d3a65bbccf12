"""A model that does what its inputs say, and writes each call down.

An input that is an object may have: sleep (seconds), gate (a file to wait for), hold_gil (seconds),
leak_mb, and do (raise, invalid, exit, hang, break, oom, unencodable, bytes, spawn).
"""

import ctypes
import json
import os
import subprocess
import time
from pathlib import Path

from celeriac import InvalidInput, Model

IMPORTED_BY = os.getpid()


class Puppet(Model):
    def load(self):
        self.is_broken = False
        self.leaked = []
        self.note("load")
        if gate := self.options.get("load_gate"):
            await_file(gate)
        if (needed := self.options.get("load_needs")) and not Path(needed).exists():
            raise FileNotFoundError("the weights are missing")
        if self.options.get("load_exits"):
            os._exit(3)
        self.weights = b"w" * (self.options.get("weights_mb", 0) << 20)

    def predict(self, inputs, params):
        self.note("call", inputs=inputs, params=params)
        if self.is_broken:
            raise RuntimeError("device-side assert triggered")
        if len(inputs) > self.options.get("fits", len(inputs)):
            raise MemoryError
        time.sleep(self.options.get("call_s", 0))
        outputs = [self.obey(item, params) for item in inputs]
        return outputs[1:] if self.options.get("one_short") else outputs

    def obey(self, item, params):
        order = item if isinstance(item, dict) else {}
        time.sleep(order.get("sleep", 0))
        if "gate" in order:
            await_file(order["gate"])
        if "hold_gil" in order:
            ctypes.PyDLL(None).sleep(order["hold_gil"])
        self.leaked.append(b"x" * (order.get("leak_mb", 0) << 20))
        match order.get("do"):
            case "raise":
                raise ValueError(f"secret of {order.get('name')}")
            case "invalid":
                raise InvalidInput("expected something else")
            case "exit":
                os._exit(0)
            case "hang":
                ctypes.PyDLL(None).pause()
            case "break":
                self.is_broken = True
                raise RuntimeError("device-side assert triggered")
            case "oom":
                raise MemoryError
            case "unencodable":
                return object()
            case "bytes":
                return order["data"][::-1]
            case "spawn":
                return subprocess.Popen(["sleep", "300"]).pid
            case "environment":
                return {
                    "device": self.device,
                    "pid": os.getpid(),
                    "imported_by": IMPORTED_BY,
                    **os.environ,
                }
        return {"echo": item, "params": params, "edition": self.options.get("edition")}

    def note(self, event, **details):
        line = json.dumps({"event": event, "pid": os.getpid(), **details}, default=repr)
        with Path(self.options["journal"]).open("a") as journal:
            journal.write(line + "\n")


def await_file(path):
    while not Path(path).exists():
        time.sleep(0.01)
