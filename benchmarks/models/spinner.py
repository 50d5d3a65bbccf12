"""A model that takes 20 ms of CPU for each input, and answers with its process's id."""

import os
import time

from celeriac import Model


class Spinner(Model):
    def predict(self, inputs, params):
        until = time.process_time() + 0.02 * len(inputs)
        while time.process_time() < until:
            pass
        return [os.getpid()] * len(inputs)
