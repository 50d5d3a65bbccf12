"""T5, Flan-T5 included."""

from typing import Any

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import Backend, Heads, Layer
from celeriac_workers.runtimes.networks.blocks import Builder, norm_of
from celeriac_workers.runtimes.networks.decoder import EncoderDecoder
from celeriac_workers.runtimes.networks.encoder import Encoder


class T5(EncoderDecoder):
    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        build, config = Builder(backend, norms_first=True), model.config
        encoder, decoder = model.encoder, model.decoder
        encoder_layers = _layers(build, encoder, config)
        self.cross_projections = [
            build.linear([cross.k, cross.v], norm_before=norm_of(encoder.final_layer_norm))
            for cross in (block.layer[1].EncDecAttention for block in decoder.block)
        ]
        self.layers = _layers(build, decoder, config)
        self.cache_shapes = [(config.num_heads, config.d_kv)] * len(self.layers)

        last_norm = norm_of(decoder.final_layer_norm)
        if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
            last_norm.weight.mul_(config.d_model**-0.5)
        self.head = build.linear([model.lm_head], norm_before=last_norm)
        words = build.embedding(decoder.embed_tokens, model.lm_head, self.head)
        self.embed = lambda tokens, positions: words(tokens)
        self.encoder = Encoder(
            backend, self.device, lambda tokens, *_: words(tokens), encoder_layers
        )


def _layers(build: Builder, stack: Any, config: Any) -> list[Layer]:
    bias = _bias_by_distance(stack.block[0].layer[0].SelfAttention)
    heads = Heads(config.num_heads, 1.0, is_causal=stack.is_decoder, bias=bias)
    layers = []
    for block in stack.block:
        first, *middle, last = block.layer
        own, dense = first.SelfAttention, last.DenseReluDense
        attention = build.attention(first.layer_norm, [own.q, own.k, own.v], own.o, heads)
        cross_attention = None
        if middle:
            norm, cross = middle[0].layer_norm, middle[0].EncDecAttention
            cross_attention = build.attention(norm, [cross.q], cross.o, Heads(heads.queries, 1.0))
        inputs = [dense.wi_0, dense.wi_1] if config.is_gated_act else [dense.wi]
        feed_forward = build.feed_forward(last.layer_norm, inputs, dense.wo, config.dense_act_fn)
        layers.append(Layer(attention, feed_forward, cross_attention))
    return layers


def _bias_by_distance(attention: Any) -> Tensor:
    """All layers share it, and it is constant beyond the greatest distance that has a bucket."""
    count = attention.relative_attention_max_distance + 1
    behind = attention.compute_bias(count, 1)[0, :, 1:, 0].flip(1)
    ahead = attention.compute_bias(1, count)[0, :, 0]
    return torch.cat([behind, ahead], dim=1).contiguous()
