"""BART and Pegasus. BART has its norms after the embedding and each block, and Pegasus before."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from celeriac_workers.kernels.interface import Backend, Dense, Embedding, Heads, Layer
from celeriac_workers.kernels.portable import normalize
from celeriac_workers.runtimes.networks.blocks import Builder, norm_of, side_by_side
from celeriac_workers.runtimes.networks.decoder import EncoderDecoder
from celeriac_workers.runtimes.networks.encoder import Encoder


class Bart(EncoderDecoder):
    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        config, encoder, decoder = model.config, model.get_encoder(), model.get_decoder()
        build = Builder(backend, norms_first=config.model_type == "pegasus")
        encoder_norm, decoder_norm = (
            norm_of(stack.layer_norm) if build.norms_first else None for stack in (encoder, decoder)
        )
        encoder_layers = [bart_layer(build, layer, config) for layer in encoder.layers]
        self.cross_projections = [
            build.linear([cross.k_proj, cross.v_proj], norm_before=encoder_norm)
            for cross in (layer.encoder_attn for layer in decoder.layers)
        ]
        self.layers = [bart_layer(build, layer, config) for layer in decoder.layers]
        self.cache_shapes = [
            (it.self_attn.num_heads, it.self_attn.head_dim) for it in decoder.layers
        ]

        weight, _ = side_by_side([model.lm_head])
        bias = model.final_logits_bias[0].to(weight.dtype)
        self.head = backend.linear(Dense(weight, bias, norm_before=decoder_norm))
        encoder_embed, self.embed = (
            _embed(stack, build.embedding(stack.embed_tokens, model.lm_head, self.head), config)
            for stack in (encoder, decoder)
        )
        self.encoder = Encoder(backend, self.device, encoder_embed, encoder_layers)


def bart_layer(build: Builder, layer: Any, config: Any) -> Layer:
    own, cross = layer.self_attn, getattr(layer, "encoder_attn", None)
    heads = Heads(own.num_heads, own.scaling)
    attention = build.attention(
        layer.self_attn_layer_norm,
        [own.q_proj, own.k_proj, own.v_proj],
        own.out_proj,
        heads._replace(is_causal=cross is not None),
    )
    cross_attention = None
    if cross is not None:
        norm = layer.encoder_attn_layer_norm
        cross_attention = build.attention(norm, [cross.q_proj], cross.out_proj, heads)
    activation = config.activation_function
    feed_forward = build.feed_forward(layer.final_layer_norm, [layer.fc1], layer.fc2, activation)
    return Layer(attention, feed_forward, cross_attention)


def _embed(stack: Any, words: Embedding, config: Any) -> Callable[..., Tensor]:
    scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0
    table = stack.embed_positions
    by_position = table.weight[getattr(table, "offset", 0) :].clone()
    norm = norm_of(stack.layernorm_embedding) if config.model_type == "bart" else None
    return lambda tokens, at, *_: normalize(norm, words(tokens) * scale + by_position[at])
