"""A model that gives its inputs back, whatever they say."""

from celeriac import Model


class Echo(Model):
    def predict(self, inputs, params):
        return inputs
