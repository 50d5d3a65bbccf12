"""Llama and the models built like it: Mistral, Qwen 2 and 3, and SmolLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from celeriac_workers.kernels.interface import Backend, Heads, Layer
from celeriac_workers.runtimes.networks.blocks import Builder, Unsupported, norm_of
from celeriac_workers.runtimes.networks.decoder import Decoder


class Llama(Decoder):
    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        build, config, body = Builder(backend, norms_first=True), model.config, model.model
        self.layers = [_layer(build, layer, config) for layer in body.layers]
        self.cache_shapes = [
            (config.num_key_value_heads, layer.self_attn.head_dim) for layer in body.layers
        ]
        self.head = build.linear([model.lm_head], norm_before=norm_of(body.norm))
        words = build.embedding(body.embed_tokens, model.lm_head, self.head)
        self.embed = lambda tokens, positions: words(tokens)
        # The model's own module has scaled these as its config says.
        self._frequencies: Tensor = body.rotary_emb.inv_freq.float()
        self._amplitude: float = body.rotary_emb.attention_scaling

    def rotation(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._amplitude).to(self.dtype)


def _layer(build: Builder, layer: Any, config: Any) -> Layer:
    own, mlp = layer.self_attn, layer.mlp
    # Qwen and SmolLM3 set the window by layer, and Mistral for the whole model.
    window = getattr(own, "sliding_window", getattr(config, "sliding_window", None))
    if config.model_type == "llama" and window and window < config.max_position_embeddings:
        raise Unsupported("transformers applies its sliding window to new tokens only")
    attention = build.attention(
        layer.input_layernorm,
        [own.q_proj, own.k_proj, own.v_proj],
        own.o_proj,
        Heads(config.num_attention_heads, own.scaling, is_causal=True, window=window or 0),
        rotates=bool(getattr(own, "use_rope", True)),
        normalize_heads=_head_norm(own, config) if hasattr(own, "q_norm") else None,
    )
    inputs = [mlp.gate_proj, mlp.up_proj]
    norm = layer.post_attention_layernorm
    return Layer(attention, build.feed_forward(norm, inputs, mlp.down_proj, config.hidden_act))


def _head_norm(own: Any, config: Any) -> Callable[[Tensor], None]:
    """Qwen 3 normalizes each head of the queries and of the keys."""
    weights = torch.stack(
        [own.q_norm.weight] * config.num_attention_heads
        + [own.k_norm.weight] * config.num_key_value_heads
    )
    (count, size), epsilon = weights.shape, own.q_norm.variance_epsilon

    def normalize(projected: Tensor) -> None:
        heads = projected.unflatten(1, (-1, size))[:, :count]
        torch.mul(rms_norm(heads, [size], eps=epsilon), weights, out=heads)

    return normalize
