"""Sentence embeddings, pooled and normalised as the checkpoint's own files say."""

from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModel

from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.text.checkpoint import Checkpoint, load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_params
from celeriac_workers.runtimes.text.padding import encoder_batches
from celeriac_workers.runtimes.text.pooling import Recipe, read_recipe
from celeriac_workers.runtimes.text.prepack import ENCODER_ROWS, prepack
from celeriac_workers.runtimes.text.reader import EXAMPLES, Reader


class Embedder(Predictor):
    examples = EXAMPLES

    def __init__(self, checkpoint: Checkpoint, reader: Reader, recipe: Recipe) -> None:
        self._model = checkpoint.model
        self._pad_token: int | None = checkpoint.tokenizer.pad_token_id
        self._reader = reader
        self._recipe = recipe

    @torch.inference_mode()
    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        checked_params(params, {})
        prompts = [self._reader.read(input) for input in inputs]
        sequences = [prompt.tokens for prompt in prompts]
        vectors: dict[int, list[float]] = {}
        for indexes, batch in encoder_batches(sequences, self._pad_token, self._model.device):
            pooled = self._recipe.pool(self._model(**batch)[0].float(), batch["attention_mask"])
            vectors.update(zip(indexes, pooled.tolist(), strict=True))
        return [prompt.with_warnings(vectors[index]) for index, prompt in enumerate(prompts)]


def load(setup: Setup) -> Predictor:
    recipe = read_recipe(setup.source)
    options = {"prefix": recipe.prompt} | setup.options
    if options["prefix"] and not recipe.pools_prompt:
        raise ConfigError(
            "This model leaves its prompt out of pooling, which the embedding runtime can't do. "
            "Serve it with the python runtime."
        )
    checkpoint = load_checkpoint(replace(setup, source=recipe.model_folder), AutoModel)
    if checkpoint.model.config.is_encoder_decoder:
        checkpoint = replace(checkpoint, model=checkpoint.model.get_encoder())
    reader = Reader(checkpoint, options, recipe.max_tokens, lower_case=recipe.lower_case)
    prepack(checkpoint.model, ENCODER_ROWS)
    return Embedder(checkpoint, reader, recipe)
