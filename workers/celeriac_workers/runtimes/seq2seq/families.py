"""Where T5, BART and Pegasus keep their layers, and how they embed and score tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from celeriac_workers.runtimes.seq2seq.network import Attention, Layer, Network, Transform
from celeriac_workers.runtimes.text.decoding import MAX_NEW_TOKENS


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
        return self._bias_by_distance[:, distances.clamp(min=0)]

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
