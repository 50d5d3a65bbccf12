"""Rank documents for a query, with the scores of sentence-transformers' `CrossEncoder`."""

from typing import Any

from sentence_transformers import CrossEncoder

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Params, Predictor, Setup
from celeriac_workers.runtimes.lists import ListPredictor, Row, Split, split_list
from celeriac_workers.runtimes.text.checks import checked_params, integer
from celeriac_workers.runtimes.text.reader import EXAMPLES
from celeriac_workers.runtimes.text.sentence_loading import load_sentence_model
from celeriac_workers.runtimes.text.sentence_runners import (
    Item,
    Runner,
    default_prompt,
    fastest_runner,
)

PARAMS = {"top_n": integer(1, 2**31 - 1)}

_FORM = 'an object with a string in "query" and a list of strings in "documents"'


class Reranker(ListPredictor):
    examples = ({"query": "When does building start?", "documents": list(EXAMPLES)},)

    def __init__(self, runner: Runner, prefix: str) -> None:
        super().__init__(lambda rows: runner.run(rows).tolist(), runner.tokens_per_call)
        self._read = runner.read
        self._prefix = prefix

    def split(self, input: Any, params: Params) -> Split:
        top_n = checked_params(params, PARAMS).get("top_n")
        query, documents = _query_and_documents(input)

        def read(document: Any) -> Row:
            if not isinstance(document, str):
                raise InvalidInput("A document must be a string.")
            return self._read(Item([query, document], self._prefix))

        return split_list(documents, read, lambda scores: ranking(scores)[:top_n])


def _query_and_documents(input: Any) -> tuple[str, list[Any]]:
    match input:
        case {"query": str(query), "documents": list(documents), **others}:
            if others:
                name = min(map(str, others))
                hint = " It is a param." if name in PARAMS else ""
                raise InvalidInput(f"The input has an unknown member, {name!r:.60}.{hint}")
            return query, documents
    raise InvalidInput(f"The input must be {_FORM}.")


def ranking(scores: list[float]) -> list[dict[str, Any]]:
    """Best first. Equal scores keep their order."""
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    return [{"index": index, "score": scores[index]} for index in ranked]


def load(setup: Setup) -> Predictor:
    model = load_sentence_model(setup, CrossEncoder)
    if model.num_labels != 1:
        raise ConfigError(
            f"This model gives {model.num_labels} scores for a pair, and a ranking needs one. "
            'Serve it with the text-classification runtime, and send "text" and "text_pair".'
        )
    activation = model.activation_fn
    runner = fastest_runner(
        model,
        setup,
        model.predict,
        lambda features: activation(features["scores"].float()).flatten(),
        takes_pairs=True,
    )
    return Reranker(runner, default_prompt(model, setup.options))
