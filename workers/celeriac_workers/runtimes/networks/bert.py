"""BERT, DistilBERT, RoBERTa and XLM-RoBERTa."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from celeriac_workers.kernels.interface import Backend, Heads, Layer
from celeriac_workers.kernels.portable import normalize
from celeriac_workers.runtimes.networks.blocks import Builder, norm_of
from celeriac_workers.runtimes.networks.encoder import Embed, Encoder, FirstTokenAttention

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")


def is_bert(config: Any) -> bool:
    return config.model_type in MODEL_TYPES and not getattr(config, "is_decoder", False)


def bert_encoder(model: Any, backend: Backend) -> Encoder:
    """That of a classifier gives only the first tokens' vectors."""
    build, config, body = Builder(backend, norms_first=False), model.config, model.base_model
    count = config.num_attention_heads
    heads = Heads(count, (config.hidden_size // count) ** -0.5)
    if config.model_type == "distilbert":
        layers = [_distilled_layer(build, it, heads, config) for it in body.transformer.layer]
        last = body.transformer.layer[-1].attention
        query, key, value = last.q_lin, last.k_lin, last.v_lin
    else:
        layers = [_layer(build, it, heads, config) for it in body.encoder.layer]
        last = body.encoder.layer[-1].attention.self
        query, key, value = last.query, last.key, last.value
    only_first = None
    if hasattr(model, "classifier"):
        only_first = FirstTokenAttention(backend, heads, build.linear([query]), key, value)
    return Encoder(backend, model.device, _embed(body.embeddings, backend), layers, only_first)


def classifier_head(model: Any) -> Callable[[Tensor], Tensor]:
    """From the first tokens' vectors to the logits, on copies of the model's own modules."""
    if model.config.model_type == "distilbert":
        modules = [nn.Flatten(), model.pre_classifier, nn.ReLU(), model.classifier]
    elif model.config.model_type == "bert":
        modules = [model.bert.pooler, model.classifier]
    else:
        modules = [model.classifier]
    head = deepcopy(nn.Sequential(*modules))
    return lambda firsts: head(firsts[:, None])


def _layer(build: Builder, layer: Any, heads: Heads, config: Any) -> Layer:
    own, mixer = layer.attention.self, layer.attention.output
    inner, outer = layer.intermediate, layer.output
    return Layer(
        build.attention(mixer.LayerNorm, [own.query, own.key, own.value], mixer.dense, heads),
        build.feed_forward(outer.LayerNorm, [inner.dense], outer.dense, config.hidden_act),
    )


def _distilled_layer(build: Builder, layer: Any, heads: Heads, config: Any) -> Layer:
    own, ffn = layer.attention, layer.ffn
    return Layer(
        build.attention(layer.sa_layer_norm, [own.q_lin, own.k_lin, own.v_lin], own.out_lin, heads),
        build.feed_forward(layer.output_layer_norm, [ffn.lin1], ffn.lin2, config.activation),
    )


def _embed(module: Any, backend: Backend) -> Embed:
    words, norm = backend.embedding(module.word_embeddings.weight), norm_of(module.LayerNorm)
    by_position = module.position_embeddings.weight.clone()
    has_types = hasattr(module, "token_type_embeddings")
    by_type = module.token_type_embeddings.weight.clone() if has_types else None
    padding = module.position_embeddings.padding_idx

    def embed(tokens: Tensor, positions: Tensor, types: Tensor | None) -> Tensor:
        if padding is not None:
            positions = _roberta_positions(tokens, positions, padding)
        hidden = words(tokens).add_(by_position.index_select(0, positions))
        if by_type is not None:
            hidden += by_type[0] if types is None else by_type.index_select(0, types)
        return normalize(norm, hidden)

    return embed


def _roberta_positions(tokens: Tensor, positions: Tensor, padding: int) -> Tensor:
    """They count from just after the padding index, and skip any "<pad>" that a text holds."""
    is_counted = tokens != padding
    before = is_counted.cumsum(0) - is_counted.long()
    starts = torch.arange(len(tokens), device=tokens.device) - positions
    return (before - before[starts] + 1) * is_counted + padding
