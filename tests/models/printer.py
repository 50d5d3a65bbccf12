"""A model that makes a large output of a small input: a letter, and how often to repeat it."""

from celeriac import Model


class Printer(Model):
    def predict(self, inputs, params):
        texts = [letter * count for letter, count in inputs]
        return [{"text": text} for text in texts] if params.get("as_text") else texts
