"""Classifiers of the BERT family on a CPU, without the arithmetic that their answer doesn't need.

Sequences lie end to end, so there is no padding. The head reads only a sequence's first token, so
the last layer computes no other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Enough for a matrix product to reach full speed, and few enough to stay in the CPU's cache.
TOKENS_PER_PASS = 768


@dataclass(frozen=True)
class Family:
    """Finds the parts of an architecture."""

    layers: Callable[[Any], Sequence[Any]]
    projections: Callable[[Any], tuple[Any, Any, Any]]
    """A layer's query, key and value."""
    finish: Callable[[Any, Tensor, Tensor], Tensor]
    """A layer's output, from what attention has mixed and from the layer's input."""
    head: Callable[[Any, Tensor], Tensor]
    """The logits, from the vectors of the first tokens."""


def _finish_distilbert(layer: Any, mixed: Tensor, hidden: Tensor) -> Any:
    hidden = layer.sa_layer_norm(layer.attention.out_lin(mixed).add_(hidden))
    return layer.output_layer_norm(layer.ffn(hidden).add_(hidden))


def _finish_bert(layer: Any, mixed: Tensor, hidden: Tensor) -> Any:
    hidden = layer.attention.output(mixed, hidden)
    return layer.output(layer.intermediate(hidden), hidden)


def _like_bert(head: Callable[[Any, Tensor], Tensor]) -> Family:
    return Family(
        lambda model: model.base_model.encoder.layer,
        lambda it: (it.attention.self.query, it.attention.self.key, it.attention.self.value),
        _finish_bert,
        head,
    )


_ROBERTA = _like_bert(lambda model, firsts: model.classifier(firsts[:, None]))
FAMILIES = {
    "bert": _like_bert(lambda model, firsts: model.classifier(model.bert.pooler(firsts[:, None]))),
    "distilbert": Family(
        lambda model: model.distilbert.transformer.layer,
        lambda it: (it.attention.q_lin, it.attention.k_lin, it.attention.v_lin),
        _finish_distilbert,
        lambda model, firsts: model.classifier(model.pre_classifier(firsts).relu()),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def can_unpad(model: Any) -> bool:
    config = model.config
    is_causal = getattr(config, "is_decoder", False)
    return model.device.type == "cpu" and config.model_type in FAMILIES and not is_causal


class Unpadded:
    """Make it before the model is prepacked, which hides the weights that it reads."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._family = FAMILIES[model.config.model_type]
        self._heads: int = model.config.num_attention_heads
        _, key, value = self._family.projections(self._family.layers(model)[-1])
        by_head = (self._heads, -1)
        self._last_keys: Tensor = key.weight.unflatten(0, by_head).clone()
        self._last_values: Tensor = value.weight.unflatten(0, by_head).clone()
        self._last_value_bias: Tensor = value.bias.clone()

    def logits(self, sequences: Sequence[list[int]]) -> Tensor:
        passes: list[list[list[int]]] = [[]]
        for tokens in sequences:
            if sum(map(len, passes[-1])) >= TOKENS_PER_PASS:
                passes.append([])
            passes[-1].append(tokens)
        parts = [part for group in passes for part in self._before_last_layer(group)]
        return self._family.head(self._model, self._last_layer(parts))

    def _before_last_layer(self, sequences: Sequence[list[int]]) -> Sequence[Tensor]:
        embed = self._model.base_model.embeddings
        hidden = torch.cat([embed(input_ids=torch.tensor([it]))[0] for it in sequences])
        lengths = [len(tokens) for tokens in sequences]
        for layer in self._family.layers(self._model)[:-1]:
            projected = (
                project(hidden).view(1, len(hidden), self._heads, -1).transpose(1, 2)
                for project in self._family.projections(layer)
            )
            by_sequence = zip(*(it.split(lengths, dim=2) for it in projected), strict=True)
            mixed = [scaled_dot_product_attention(*it)[0].transpose(0, 1) for it in by_sequence]
            hidden = self._family.finish(layer, torch.cat(mixed).flatten(1), hidden)
        parts: Sequence[Tensor] = hidden.split(lengths)
        return parts

    def _last_layer(self, parts: Sequence[Tensor]) -> Tensor:
        """With one query, it is cheaper to project it and its result than every key and value.

        The keys' bias adds the same to all of a head's scores, so softmax drops it.
        """
        layer = self._family.layers(self._model)[-1]
        firsts = torch.stack([part[0] for part in parts])
        queries = self._family.projections(layer)[0](firsts).view(len(parts), self._heads, -1)
        probes = torch.einsum("shf,hfw->shw", queries * queries.shape[2] ** -0.5, self._last_keys)
        means = [(it @ part.T).softmax(-1) @ part for it, part in zip(probes, parts, strict=True)]
        mixed = torch.einsum("shw,hfw->shf", torch.stack(means), self._last_values).flatten(1)
        return self._family.finish(layer, mixed + self._last_value_bias, firsts)
