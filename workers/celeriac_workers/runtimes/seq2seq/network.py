"""One decode step over a model's own submodules, with a position of its own for each row.

It calls no attention `forward` and no cache class of transformers, which change between releases.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from celeriac_workers.runtimes.seq2seq.cache import Cache
from celeriac_workers.runtimes.text.decoding import MAX_NEW_TOKENS

Transform = Callable[[Tensor], Tensor]

# Not cuDNN's kernel, which builds a plan for each new shape: here, at every step.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Transform
    query: Transform
    key: Transform
    value: Transform
    output: Transform


@dataclass(frozen=True, slots=True)
class Layer:
    own: Attention
    cross: Attention
    feed_forward_norm: Transform
    feed_forward: Transform


@dataclass(frozen=True, slots=True)
class Layout:
    """Which rows belong to which job. A job's rows share one slot of the cross-attention cache."""

    job_rows: Tensor
    """Jobs by width: each job's rows, repeated up to the width of the widest job."""
    row_places: Tensor
    """Where each row is in the flattened `job_rows`."""
    input_mask: Tensor
    """Added to cross-attention's scores, to hide what lies past each job's input."""


class Network(ABC):
    layers: list[Layer]
    heads: int
    head_size: int
    attention_scale: float
    norms_first: bool
    """Whether a block normalises its input, or else its sum with the residual."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocabulary_size: int = model.config.vocab_size
        self.pad_token: int | None = model.config.pad_token_id
        settings = model.generation_config
        start = settings.decoder_start_token_id
        self.start_token: int = settings.bos_token_id if start is None else start

    def new_cache(self) -> Cache:
        return Cache(len(self.layers), self.heads, self.head_size, self.dtype, self.device)

    def encode(self, inputs: dict[str, Tensor], cross: Tensor) -> None:
        """Encode a padded batch, and write its keys and values to a view of its cache slots."""
        with sdpa_kernel(KERNELS):
            encoded = self._model.get_encoder()(**inputs)[0]
        padding = inputs["attention_mask"][:, None, :, None] == 0
        for layer, (keys, values) in zip(self.layers, cross, strict=True):
            keys.copy_(self._split_heads(layer.cross.key(encoded)))
            values.copy_(self._split_heads(layer.cross.value(encoded)))
        cross.masked_fill_(padding, 0)

    def decode(
        self, tokens: Tensor, positions: Tensor, own: Tensor, cross: Tensor, layout: Layout
    ) -> Tensor:
        """Each row's logits for its next token. `own` and `cross` are views of the two caches.

        It takes only tensors and never reads them back, so a CUDA graph can capture it.
        """
        rows = torch.arange(len(tokens), device=self.device)
        distances = positions[:, None] - torch.arange(own.shape[4], device=self.device)
        bias = self._position_bias(distances).masked_fill(distances[:, None, None] < 0, -math.inf)
        hidden = self._embed(tokens, positions)
        with sdpa_kernel(KERNELS):
            for layer, own_cache, cross_cache in zip(self.layers, own, cross, strict=True):
                look_back = partial(self._look_back, layer.own, own_cache, rows, positions, bias)
                look_across = partial(self._look_across, layer.cross, cross_cache, layout)
                hidden = self._block(hidden, layer.own.norm, look_back)
                hidden = self._block(hidden, layer.cross.norm, look_across)
                hidden = self._block(hidden, layer.feed_forward_norm, layer.feed_forward)
        return self._logits(hidden).float()

    def _block(self, hidden: Tensor, norm: Transform, transform: Transform) -> Tensor:
        if self.norms_first:
            return hidden + transform(norm(hidden))
        return norm(hidden + transform(hidden))

    def _look_back(
        self,
        attention: Attention,
        cache: Tensor,
        rows: Tensor,
        positions: Tensor,
        bias: Tensor,
        hidden: Tensor,
    ) -> Tensor:
        keys, values = cache.unbind()
        keys[rows, :, positions] = attention.key(hidden).view(-1, self.heads, self.head_size)
        values[rows, :, positions] = attention.value(hidden).view(-1, self.heads, self.head_size)
        queries = attention.query(hidden).view(-1, self.heads, 1, self.head_size)
        mixed = scaled_dot_product_attention(
            queries, keys, values, bias, scale=self.attention_scale
        )
        return attention.output(mixed.flatten(1))

    def _look_across(
        self, attention: Attention, cache: Tensor, layout: Layout, hidden: Tensor
    ) -> Tensor:
        keys, values = cache.unbind()
        queries = self._split_heads(attention.query(hidden)[layout.job_rows])
        mixed = scaled_dot_product_attention(
            queries, keys, values, layout.input_mask, scale=self.attention_scale
        )
        by_place = mixed.transpose(1, 2).reshape(-1, self.heads * self.head_size)
        return attention.output(by_place.index_select(0, layout.row_places))

    def _split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.view(len(hidden), -1, self.heads, self.head_size).transpose(1, 2)

    def _position_bias(self, distances: Tensor) -> Tensor:
        """Added to self-attention's scores, given how far back each row's keys lie."""
        return torch.zeros_like(distances, dtype=self.dtype)[:, None, None]

    @abstractmethod
    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def _logits(self, hidden: Tensor) -> Tensor: ...


class T5(Network):
    attention_scale = 1.0
    norms_first = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config, self._decoder = model.config, model.decoder
        self.heads, self.head_size = config.num_heads, config.d_kv
        self.layers = [self._layer(*block.layer) for block in self._decoder.block]
        scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        self._output_scale = config.d_model**-0.5 if scaled else 1.0
        # The bias depends on distance alone, and query n is at distance n from the first key.
        first_attention = self._decoder.block[0].layer[0].SelfAttention
        self._bias_by_distance: Tensor = first_attention.compute_bias(MAX_NEW_TOKENS, 1)[0, :, :, 0]

    @staticmethod
    def _layer(own: Any, cross: Any, dense: Any) -> Layer:
        def attention(norm: Transform, module: Any) -> Attention:
            return Attention(norm, module.q, module.k, module.v, module.o)

        return Layer(
            attention(own.layer_norm, own.SelfAttention),
            attention(cross.layer_norm, cross.EncDecAttention),
            dense.layer_norm,
            dense.DenseReluDense,
        )

    def _position_bias(self, distances: Tensor) -> Tensor:
        by_head = self._bias_by_distance[:, distances.clamp(min=0)]
        return by_head.transpose(0, 1).contiguous()[:, :, None]

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded: Tensor = self._decoder.embed_tokens(tokens)
        return embedded

    def _logits(self, hidden: Tensor) -> Tensor:
        hidden = self._decoder.final_layer_norm(hidden) * self._output_scale
        logits: Tensor = self._model.lm_head(hidden)
        return logits


class Bart(Network):
    norms_first = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._decoder = model.get_decoder()
        self.heads = model.config.decoder_attention_heads
        self.head_size = model.config.d_model // self.heads
        self.attention_scale = self.head_size**-0.5
        self.layers = [self._layer(layer) for layer in self._decoder.layers]

    @staticmethod
    def _layer(layer: Any) -> Layer:
        def attention(norm: Transform, module: Any) -> Attention:
            return Attention(norm, module.q_proj, module.k_proj, module.v_proj, module.out_proj)

        return Layer(
            attention(layer.self_attn_layer_norm, layer.self_attn),
            attention(layer.encoder_attn_layer_norm, layer.encoder_attn),
            layer.final_layer_norm,
            lambda hidden: layer.fc2(layer.activation_fn(layer.fc1(hidden))),
        )

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        table = self._decoder.embed_positions
        hidden = self._decoder.embed_tokens(tokens) + table.weight[positions + table.offset]
        embedded: Tensor = self._decoder.layernorm_embedding(hidden)
        return embedded

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.lm_head(hidden)
        return logits.add_(self._model.final_logits_bias)


class Pegasus(Bart):
    norms_first = True

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        words: Tensor = self._decoder.embed_tokens(tokens) * self._decoder.embed_scale
        return words.add_(self._decoder.embed_positions.weight[positions])

    def _logits(self, hidden: Tensor) -> Tensor:
        return super()._logits(self._decoder.layer_norm(hidden))


NETWORKS: dict[str, Callable[[Any], Network]] = {"t5": T5, "bart": Bart, "pegasus": Pegasus}
