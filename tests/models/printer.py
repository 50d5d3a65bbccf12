"""A model that makes a large output of a small input: a letter, and how often to repeat it."""

from celeriac import Model


class Printer(Model):
    def predict(self, inputs, params):
        return [letter * count for letter, count in inputs]
