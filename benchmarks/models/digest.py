"""A model whose answer shows which input it had, and which run of it gave the answer."""

import hashlib
import secrets
import time

from celeriac import Model


class Digest(Model):
    def predict(self, inputs, params):
        time.sleep(0.02)  # So that a kill mostly finds jobs in hand.
        run = secrets.token_hex(4)
        return [[hashlib.sha256(text.encode()).hexdigest()[:16], run] for text in inputs]
