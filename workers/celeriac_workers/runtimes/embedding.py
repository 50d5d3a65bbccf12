"""Sentence embeddings, as sentence-transformers gives them."""

from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.lists import ListPredictor, Row, Split, split_input
from celeriac_workers.runtimes.text.checks import (
    PAIR,
    Check,
    checked_params,
    integer,
    member_warnings,
    text_of,
)
from celeriac_workers.runtimes.text.reader import EXAMPLES
from celeriac_workers.runtimes.text.sentence_loading import load_sentence_model
from celeriac_workers.runtimes.text.sentence_runners import (
    Item,
    Runner,
    default_prompt,
    fastest_runner,
    routes_of,
)

MAX_PREFIX_LENGTH = 4096
# With these, the library's `encode_query` and `encode_document` also name the task.
TASKS = {"query", "document"}


class Embedder(ListPredictor):
    """An input is one text, or a list of texts that gives a list of vectors."""

    examples = EXAMPLES

    def __init__(self, runner: Runner, model: Any, prefix: str) -> None:
        super().__init__(
            lambda rows: list(runner.run(rows).float().cpu().numpy()), runner.tokens_per_call
        )
        self._read = runner.read
        self._prefix = prefix
        # The library would embed an "image" too, if the model has such a modality.
        self._refused = {PAIR, *model.modalities}
        self._tasks = TASKS | routes_of(model)
        self._prompts: dict[str, str] = dict.fromkeys(self._tasks, "") | model.prompts
        names = sorted(self._prompts)
        (vector,) = self.run([runner.read(Item(["a"], ""))])
        self._checks = {
            "dimensions": integer(1, len(vector)),
            "prompt_name": Check(f"one of {', '.join(names)}", names.__contains__),
            "prefix": Check(
                f"a string of up to {MAX_PREFIX_LENGTH} characters",
                lambda value: isinstance(value, str) and len(value) <= MAX_PREFIX_LENGTH,
            ),
        }

    def split(self, input: Any, params: Params) -> Split:
        params = checked_params(params, self._checks)
        name = params.get("prompt_name")
        if name is not None and "prefix" in params:
            raise InvalidInput("The param 'prefix' can't be given beside 'prompt_name'.")
        prompt = params.get("prefix", self._prefix) if name is None else self._prompts[name]
        task = name if name in self._tasks else None

        def read(input: Any) -> Row:
            text = text_of(input, self._refused)
            return self._read(Item([text], prompt, task, member_warnings(input)))

        return split_input(input, read, lambda vector: _shorten(vector, params.get("dimensions")))


def _shorten(vector: np.ndarray[Any, Any], dimensions: int | None) -> Any:
    if dimensions:
        vector = vector[:dimensions] / max(float(np.linalg.norm(vector[:dimensions])), 1e-12)
    return vector.tolist()


def load(setup: Setup) -> Predictor:
    model = load_sentence_model(setup, SentenceTransformer)
    width = model.truncate_dim
    runner = fastest_runner(
        model, setup, model.encode, lambda it: it["sentence_embedding"][:, :width]
    )
    return Embedder(runner, model, default_prompt(model, setup.options))
