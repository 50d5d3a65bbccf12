"""Sequence classifiers, scored as transformers' `text-classification` pipeline scores them."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.networks.bert import classifier_head
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_params, integer
from celeriac_workers.runtimes.text.encoding import Run, fastest
from celeriac_workers.runtimes.text.reader import EXAMPLES, Reader

PARAMS = {"top_k": integer(1, 100_000)}


class Classifier(Predictor):
    examples = EXAMPLES

    def __init__(self, logits_of: Run, reader: Reader, config: Any) -> None:
        self._logits_of = logits_of
        self._reader = reader
        self._config = config

    @torch.inference_mode()
    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        top_k = checked_params(params, PARAMS).get("top_k")
        prompts = [self._reader.read(input) for input in inputs]
        logits = torch.stack(self._logits_of([prompt.tokens for prompt in prompts]))
        scores = to_scores(logits, self._config.problem_type)
        return [
            prompt.with_warnings(verdict(own, self._config.id2label, top_k))
            for prompt, own in zip(prompts, scores, strict=True)
        ]


def to_scores(logits: Tensor, problem_type: str | None) -> list[list[float]]:
    logits = logits.float()
    if problem_type == "regression":
        return logits.tolist()
    if problem_type == "multi_label_classification" or logits.shape[1] == 1:
        return logits.sigmoid().tolist()
    return logits.softmax(-1).tolist()


def verdict(scores: list[float], labels: dict[int, str], top_k: int | None) -> dict[str, Any]:
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    output: dict[str, Any] = {"label": labels[ranked[0]], "score": scores[ranked[0]]}
    if top_k is not None:
        output["scores"] = {labels[index]: scores[index] for index in ranked[:top_k]}
    return output


def load(setup: Setup) -> Predictor:
    checkpoint = load_checkpoint(setup, AutoModelForSequenceClassification)
    reader = Reader(checkpoint, setup.options)

    def on_encoder(encoder: Encoder) -> Run:
        head = classifier_head(checkpoint.model)
        return lambda sequences: list(head(encoder(sequences, only_first=True)))

    return Classifier(fastest(checkpoint, setup, on_encoder), reader, checkpoint.model.config)
