"""A model that only sleeps: 250 ms a call and 2 ms an item, and longer on its first call."""

import time

from celeriac import Model


class Simulated(Model):
    def load(self):
        self.extra_s = self.options.get("first_call_s", 0)

    def predict(self, inputs, params):
        time.sleep(0.25 + 0.002 * len(inputs) + self.extra_s)
        self.extra_s = 0
        return inputs
