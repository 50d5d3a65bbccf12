"""From an encoder's vectors for one text to the workload's output, in NumPy."""

import json

import numpy as np

from benchmarks.peers.engines import settings


def load():
    return _embedding if settings().runtime == "embedding" else _distilbert_classifier()


def _embedding(vectors):
    total = vectors.sum(0)
    return (total / np.linalg.norm(total)).tolist()


def _distilbert_classifier():
    weights = dict(np.load(settings().file("head.npz")))
    labels = json.loads(settings().file("labels.json").read_text())

    def linear(name, vector):
        return weights[f"{name}.weight"] @ vector + weights[f"{name}.bias"]

    def classify(vectors):
        logits = linear("classifier", np.maximum(linear("pre_classifier", vectors[0]), 0))
        score = 1 / np.exp(logits - logits.max()).sum()
        return {"label": labels[logits.argmax()], "score": float(score)}

    return classify
