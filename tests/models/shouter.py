"""Answers OpenAI's endpoints in capitals, or with a text's length, and writes each text down.

A text that is a path waits for that file, "fail" fails, and "huge" has too large a vector.
"""

import time
from pathlib import Path

from celeriac import Model
from celeriac_workers.runtimes.base import Annotated, Usage


class Shouter(Model):
    def predict(self, inputs, params):
        return [Annotated(self.answer(input), (), Usage(3, 2)) for input in inputs]

    def answer(self, input):
        if isinstance(input, list):
            return [[1e99 if text == "huge" else len(text)] for text in input]
        text = input if isinstance(input, str) else input["messages"][-1]["content"]
        with Path(self.options["journal"]).open("a") as journal:
            print(text, file=journal)
        while text.startswith("/") and not Path(text).exists():
            time.sleep(0.01)
        if text == "fail":
            raise ValueError("as asked")
        return {"text": text.upper()}
