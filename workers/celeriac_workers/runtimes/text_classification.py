"""Sequence classifiers, scored as transformers' `text-classification` pipeline scores them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.lists import ListPredictor, Split, split_input
from celeriac_workers.runtimes.networks.bert import classifier_head
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.choice import Backends
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.text import encoding
from celeriac_workers.runtimes.text.checkpoint import Checkpoint, load_checkpoint
from celeriac_workers.runtimes.text.checks import (
    PAIR,
    checked_params,
    integer,
    member_warnings,
    text_of,
)
from celeriac_workers.runtimes.text.padding import limits_on, pad
from celeriac_workers.runtimes.text.reader import EXAMPLES, Prompt, Reader, sample_texts

PARAMS = {"top_k": integer(1, 100_000)}


class Classifier(ListPredictor):
    """An input is a text, a pair, or a list of those that gives a list."""

    examples = EXAMPLES

    def __init__(self, logits_of: encoding.Run[Prompt], reader: Reader, model: Any) -> None:
        problem_type = model.config.problem_type
        super().__init__(
            lambda prompts: to_scores(logits_of(prompts), problem_type),
            limits_on(model.device).tokens,
        )
        self._reader = reader
        self._labels = model.config.id2label
        self._type_count = getattr(model.config, "type_vocab_size", 0)

    def split(self, input: Any, params: Params) -> Split:
        top_k = checked_params(params, PARAMS).get("top_k")
        return split_input(input, self._read, lambda scores: _output(scores, self._labels, top_k))

    def _read(self, input: Any) -> Prompt:
        text = text_of(input, refused=())
        pair = input.get(PAIR) if isinstance(input, dict) else None
        if not isinstance(pair, str | None):
            raise InvalidInput(f'"{PAIR}" must be a string.')
        # The pipeline takes an empty second text for none.
        texts = [text, pair] if pair else [text]
        prompt = self._reader.read_texts(texts, self._reader.prefix, member_warnings(input, [PAIR]))
        if prompt.types and 0 < self._type_count <= max(prompt.types):
            raise InvalidInput(f'This model has no token type for "{PAIR}". Send it one text.')
        return prompt


def to_scores(logits: Tensor, problem_type: str | None) -> list[list[float]]:
    logits = logits.float()
    if problem_type == "regression":
        return logits.tolist()
    if problem_type == "multi_label_classification" or logits.shape[1] == 1:
        return logits.sigmoid().tolist()
    return logits.softmax(-1).tolist()


def _output(scores: list[float], labels: dict[int, str], top_k: int | None) -> dict[str, Any]:
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    output: dict[str, Any] = {"label": labels[ranked[0]], "score": scores[ranked[0]]}
    if top_k is not None:
        output["scores"] = {labels[index]: scores[index] for index in ranked[:top_k]}
    return output


def load(setup: Setup) -> Predictor:
    checkpoint = load_checkpoint(setup, AutoModelForSequenceClassification)
    reader = Reader(checkpoint, setup.options)
    return Classifier(_fastest(checkpoint, setup), reader, checkpoint.model)


@torch.inference_mode()
def _fastest(checkpoint: Checkpoint, setup: Setup) -> encoding.Run[Prompt]:
    model, backends = checkpoint.model, Backends(checkpoint.model, setup)
    reader, (long, short) = Reader(checkpoint, {}), sample_texts(checkpoint.tokenizer)
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    texts = [[long], [short], *([[short, long]] if has_types else [])]
    samples = [reader.read_texts(it, "", ()) for it in texts]

    def call(prompts: Sequence[Prompt]) -> Tensor:
        filler = getattr(model.config, "pad_token_id", None) or 0
        inputs = pad([prompt.tokens for prompt in prompts], filler, model.device)
        if types := [prompt.types for prompt in prompts if prompt.types]:
            inputs["token_type_ids"] = pad(types, 0, model.device)["input_ids"]
        logits: Tensor = model(**inputs).logits
        return logits

    def end_tokens(prompt: Prompt) -> int:
        """BART's and T5's classifiers raise unless every row of a batch has as many."""
        is_read = model.config.is_encoder_decoder
        return prompt.tokens.count(model.config.eos_token_id) if is_read else 0

    if encoding.can_fuse(model):
        head = classifier_head(model)

        def on_encoder(encoder: Encoder, prompts: Sequence[Prompt]) -> Tensor:
            return head(encoding.encode(encoder, prompts))

        with suppress(Unsupported):
            return encoding.fused(model, backends, on_encoder, samples, call(samples))
    return encoding.stock(model, backends, call, samples, end_tokens)
