"""Sequence classifiers, scored as transformers' `text-classification` pipeline scores them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.text.checkpoint import Checkpoint, load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_params, integer
from celeriac_workers.runtimes.text.padding import encoder_batches
from celeriac_workers.runtimes.text.prepack import ENCODER_ROWS, prepack
from celeriac_workers.runtimes.text.reader import EXAMPLES, Reader

PARAMS = {"top_k": integer(1, 100_000)}

# Architectures whose head reads only the first token: where their layers are, and the module of
# a layer after which tokens no longer affect each other.
FIRST_TOKEN_HEADS = {
    "bert": ("encoder.layer", "attention.output"),
    "distilbert": ("transformer.layer", "sa_layer_norm"),
    "roberta": ("encoder.layer", "attention.output"),
    "xlm-roberta": ("encoder.layer", "attention.output"),
}


class Classifier(Predictor):
    examples = EXAMPLES

    def __init__(self, checkpoint: Checkpoint, reader: Reader) -> None:
        self._model = checkpoint.model
        self._reader = reader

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
        # A decoder finds a row's last token by the padding after it, so it can't batch without.
        alone = config.pad_token_id is None
        scores: dict[int, list[float]] = {}
        for indexes, inputs in encoder_batches(sequences, config.pad_token_id, device, alone):
            logits = self._model(**inputs).logits.float()
            scores.update(zip(indexes, to_scores(logits, config.problem_type), strict=True))
        return scores


def to_scores(logits: Tensor, problem_type: str | None) -> list[list[float]]:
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


def skip_unread_tokens(model: Any) -> None:
    """Spare the last feed-forward block every token that the head won't read."""
    config = model.config
    if config.model_type not in FIRST_TOKEN_HEADS or config.chunk_size_feed_forward:
        return

    def keep_first_token(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output[:, :1].contiguous()

    layers, last_mixing = FIRST_TOKEN_HEADS[config.model_type]
    last_layer = model.base_model.get_submodule(layers)[-1]
    last_layer.get_submodule(last_mixing).register_forward_hook(keep_first_token)


def load(setup: Setup) -> Predictor:
    checkpoint = load_checkpoint(setup, AutoModelForSequenceClassification)
    classifier = Classifier(checkpoint, Reader(checkpoint, setup.options))
    skip_unread_tokens(checkpoint.model)
    prepack(checkpoint.model, ENCODER_ROWS)
    return classifier
