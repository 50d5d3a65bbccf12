"""Models whose time passes on a clock of their own, so that timings are exact."""

from celeriac import InvalidInput
from celeriac_workers.runtimes.base import Answer, Engine, Predictor, Request


class Clock:
    """Stands in for the `time` module."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.now / 2


class SlowPredictor(Predictor):
    def __init__(self, clock, first_call_s=0, rows=1):
        self.clock, self.extra_s, self.rows = clock, first_call_s, lambda _: rows

    def predict(self, inputs, params):
        self.clock.now += 0.25 + 0.002 * len(inputs) + self.extra_s
        self.extra_s = 0
        if "bad" in inputs:
            raise InvalidInput("that is no good")
        return inputs


class SlowGenerator(Engine):
    """An input is the number of steps that its job takes."""

    def __init__(self, clock, first_step_s=0):
        self.clock, self.extra_s, self.left = clock, first_step_s, {}

    def __len__(self):
        return len(self.left)

    def room(self):
        return 8 - len(self)

    def join(self, requests):
        self.clock.now += 0.02 * len(requests)
        self.left |= {request.id: request.input for request in requests}
        return []

    def step(self):
        self.clock.now += 0.01 + 0.001 * len(self) + self.extra_s
        ended = [Answer(job, None, len(self)) for job, left in self.left.items() if left == 1]
        self.left = {job: left - 1 for job, left in self.left.items() if left > 1}
        self.extra_s = 0
        return ended

    def drop(self, job_id):
        self.left.pop(job_id, None)


class SlowReader(SlowGenerator):
    """Joining is free. A job's prompt is read in its first two steps."""

    def join(self, requests):
        self.left |= {request.id: request.input for request in requests}
        self.reading = [0.01 * len(requests)] * 2
        return []

    def step(self):
        self.prompt_s = self.reading.pop() if self.reading else 0
        self.clock.now += self.prompt_s
        return super().step()


def requests(count, input="text", **params):
    return [Request(f"job {n}", input, params) for n in range(count)]
