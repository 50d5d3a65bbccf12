"""Sequence classifiers, scored as transformers' `text-classification` pipeline scores them."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.text.checkpoint import Checkpoint, load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_params, integer
from celeriac_workers.runtimes.text.padding import encoder_batches
from celeriac_workers.runtimes.text.prepack import ENCODER_ROWS, prepack
from celeriac_workers.runtimes.text.reader import EXAMPLES, Reader
from celeriac_workers.runtimes.text.unpadded import Unpadded, can_unpad

PARAMS = {"top_k": integer(1, 100_000)}


class Classifier(Predictor):
    examples = EXAMPLES

    def __init__(self, checkpoint: Checkpoint, reader: Reader) -> None:
        self._model = checkpoint.model
        self._reader = reader
        self._unpadded = Unpadded(self._model) if can_unpad(self._model) else None

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        top_k = checked_params(params, PARAMS).get("top_k")
        prompts = [self._reader.read(input) for input in inputs]
        scores = self._score([prompt.tokens for prompt in prompts])
        labels = self._model.config.id2label
        return [
            prompt.with_warnings(verdict(scores[index], labels, top_k))
            for index, prompt in enumerate(prompts)
        ]

    @torch.inference_mode()
    def _score(self, sequences: list[list[int]]) -> dict[int, list[float]]:
        config, device = self._model.config, self._model.device
        if self._unpadded:
            return dict(enumerate(to_scores(self._unpadded.logits(sequences), config.problem_type)))
        # A decoder finds a row's last token by the padding after it, so it can't batch without.
        alone = config.pad_token_id is None
        scores: dict[int, list[float]] = {}
        for indexes, inputs in encoder_batches(sequences, config.pad_token_id, device, alone):
            logits = self._model(**inputs).logits
            scores.update(zip(indexes, to_scores(logits, config.problem_type), strict=True))
        return scores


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
    classifier = Classifier(checkpoint, Reader(checkpoint, setup.options))
    prepack(checkpoint.model, ENCODER_ROWS)
    return classifier
