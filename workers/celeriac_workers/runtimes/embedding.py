"""Sentence embeddings, pooled and normalised as the checkpoint's own files say."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Annotated, Params, Predictor, Setup, Usage
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_params, integer
from celeriac_workers.runtimes.text.encoding import Run, fastest
from celeriac_workers.runtimes.text.pooling import Recipe, read_recipe
from celeriac_workers.runtimes.text.reader import EXAMPLES, Prompt, Reader

MAX_TEXTS = 2048


class Embedder(Predictor):
    """An input is one text, or a list of texts that gives a list of vectors."""

    examples = EXAMPLES

    def __init__(self, vectors_of: Run, reader: Reader, recipe: Recipe, max_rows: int) -> None:
        self._vectors_of = vectors_of
        self._reader = reader
        self._recipe = recipe
        self._max_rows = max_rows
        self._checks = {"dimensions": integer(1, self._embed([[0]]).shape[1])}

    def rows(self, input: Any) -> int:
        return len(input) if isinstance(input, list) else 1

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        dimensions = checked_params(params, self._checks).get("dimensions")
        jobs = [self._read(input) for input in inputs]
        pooled = self._embed([prompt.tokens for prompts in jobs for prompt in prompts])
        if dimensions:
            pooled = torch.nn.functional.normalize(pooled[:, :dimensions], dim=1)
        outputs, vectors = [], iter(pooled.tolist())
        for input, prompts in zip(inputs, jobs, strict=True):
            output = [next(vectors) for _ in prompts] if isinstance(input, list) else next(vectors)
            warnings = sorted({warning for prompt in prompts for warning in prompt.warnings})
            usage = Usage(sum(len(prompt.tokens) for prompt in prompts), 0)
            outputs.append(Annotated(output, warnings, usage))
        return outputs

    def _read(self, input: Any) -> list[Prompt]:
        if not isinstance(input, list):
            return [self._reader.read(input)]
        if not 0 < len(input) <= MAX_TEXTS:
            raise InvalidInput(f"A list must have 1 to {MAX_TEXTS} texts, not {len(input)}.")
        prompts = []
        for text in input:
            try:
                prompts.append(self._reader.read(text))
            except InvalidInput as error:
                raise InvalidInput(f"{error} It is at index {len(prompts)} of the list.") from None
        return prompts

    @torch.inference_mode()
    def _embed(self, sequences: list[list[int]]) -> Tensor:
        """In parts, so that a long list needs no more memory than a full batch."""
        starts = range(0, len(sequences), self._max_rows)
        parts = (self._vectors_of(sequences[start : start + self._max_rows]) for start in starts)
        return torch.cat([self._recipe.pool(part) for part in parts])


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
    return Embedder(fastest(checkpoint, setup, _on_encoder), reader, recipe, setup.max_batch_size)
