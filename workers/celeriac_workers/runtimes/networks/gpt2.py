"""GPT-2."""

from typing import Any

from celeriac_workers.kernels.interface import Backend, Heads, Layer
from celeriac_workers.runtimes.networks.blocks import Builder, norm_of
from celeriac_workers.runtimes.networks.decoder import Decoder


class Gpt2(Decoder):
    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        build, config, body = Builder(backend, norms_first=True), model.config, model.transformer
        self.layers = [_layer(build, block, config) for block in body.h]
        self.cache_shapes = [(config.n_head, config.n_embd // config.n_head)] * len(body.h)
        self.head = build.linear([model.lm_head], norm_before=norm_of(body.ln_f))
        words = build.embedding(body.wte, model.lm_head, self.head)
        by_position = body.wpe.weight.clone()
        self.embed = lambda tokens, positions: words(tokens) + by_position[positions]


def _layer(build: Builder, block: Any, config: Any) -> Layer:
    own, mlp = block.attn, block.mlp
    scale = own.head_dim**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= own.layer_idx + 1
    heads = Heads(config.n_head, scale, is_causal=True)
    return Layer(
        build.attention(block.ln_1, [own.c_attn], own.c_proj, heads),
        build.feed_forward(block.ln_2, [mlp.c_fc], mlp.c_proj, config.activation_function),
    )
