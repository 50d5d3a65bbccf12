"""A chat model that says what it was given, or obeys the JSON object in the last message.

The object may have: gate (a file to wait for), fail (a message to raise), and output.
"""

import json
import time
from pathlib import Path

from celeriac import Model


class Speaker(Model):
    def predict(self, inputs, params):
        return [self.obey(input, params) for input in inputs]

    def obey(self, input, params):
        last = input["messages"][-1]["content"]
        order = json.loads(last) if last.startswith("{") else {}
        while not Path(order.get("gate", ".")).exists():
            time.sleep(0.01)
        if "fail" in order:
            raise ValueError(order["fail"])
        return order.get("output", {"text": json.dumps(input | {"params": params})})
