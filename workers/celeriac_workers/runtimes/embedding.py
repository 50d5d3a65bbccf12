"""Sentence embeddings, pooled and normalised as the checkpoint's own files say."""

from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModel

from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_params
from celeriac_workers.runtimes.text.encoding import Run, fastest
from celeriac_workers.runtimes.text.pooling import Recipe, read_recipe
from celeriac_workers.runtimes.text.reader import EXAMPLES, Reader


class Embedder(Predictor):
    examples = EXAMPLES

    def __init__(self, vectors_of: Run, reader: Reader, recipe: Recipe) -> None:
        self._vectors_of = vectors_of
        self._reader = reader
        self._recipe = recipe

    @torch.inference_mode()
    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        checked_params(params, {})
        prompts = [self._reader.read(input) for input in inputs]
        pooled = self._recipe.pool(self._vectors_of([prompt.tokens for prompt in prompts])).tolist()
        return [prompt.with_warnings(it) for prompt, it in zip(prompts, pooled, strict=True)]


def _on_encoder(encoder: Encoder) -> Run:
    return lambda sequences: list(encoder(sequences).split([len(it) for it in sequences]))


def load(setup: Setup) -> Predictor:
    recipe = read_recipe(setup.source)
    if setup.adapter and (setup.adapter / "modules.json").is_file():
        recipe = replace(read_recipe(setup.adapter), model_folder=recipe.model_folder)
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
    return Embedder(fastest(checkpoint, setup, _on_encoder), reader, recipe)
