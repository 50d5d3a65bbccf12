"""Whisper: BART's layers with the norms first, after two convolutions over a spectrogram."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from celeriac_workers.kernels.interface import Backend, Dense
from celeriac_workers.runtimes.networks.bart import bart_layer
from celeriac_workers.runtimes.networks.blocks import Builder, norm_of
from celeriac_workers.runtimes.networks.decoder import EncoderDecoder
from celeriac_workers.runtimes.networks.encoder import Encoder


class Whisper(EncoderDecoder):
    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        config, encoder, decoder = model.config, model.get_encoder(), model.get_decoder()
        build = Builder(backend, norms_first=True)
        self._convolutions = [_Convolution(backend, it) for it in (encoder.conv1, encoder.conv2)]
        self._sound_positions = encoder.embed_positions.weight.clone()
        layers = [bart_layer(build, layer, config) for layer in encoder.layers]
        self._transform = Encoder(backend, self.device, lambda tokens, *_: tokens, layers).transform
        self.encoder = self._encode_sound
        self.cross_projections = [
            build.linear([cross.k_proj, cross.v_proj], norm_before=norm_of(encoder.layer_norm))
            for cross in (layer.encoder_attn for layer in decoder.layers)
        ]
        self.layers = [bart_layer(build, layer, config) for layer in decoder.layers]
        self.cache_shapes = [
            (it.self_attn.num_heads, it.self_attn.head_dim) for it in decoder.layers
        ]

        self.head = build.linear([model.proj_out], norm_before=norm_of(decoder.layer_norm))
        words = build.embedding(decoder.embed_tokens, model.proj_out, self.head)
        by_position = decoder.embed_positions.weight.clone()
        self.embed = lambda tokens, positions: words(tokens) + by_position[positions]

    def _encode_sound(self, windows: Sequence[Tensor]) -> Tensor:
        """Each window is by position, frame and mel band."""
        hidden = torch.stack(list(windows)).flatten(1, 2).to(self.device, self.dtype)
        for convolve in self._convolutions:
            hidden = convolve(hidden)
        hidden = hidden.add_(self._sound_positions).flatten(0, 1)
        return self._transform(hidden, [len(window) for window in windows])


class _Convolution:
    """As a linear layer over each run of frames, with its GELU."""

    def __init__(self, backend: Backend, module: Any) -> None:
        (self._width,), (self._stride,) = module.kernel_size, module.stride
        weight = module.weight.transpose(1, 2).flatten(1)
        self._linear = backend.linear(Dense(weight, module.bias, activation="gelu"))

    def __call__(self, frames: Tensor) -> Tensor:
        """From and to window, frame and channel."""
        margin = self._width // 2
        runs = pad(frames, (0, 0, margin, margin)).unfold(1, self._width, self._stride)
        rows = runs.transpose(2, 3).flatten(2).flatten(0, 1).contiguous()
        return torch.unflatten(self._linear(rows), 0, (len(frames), -1))
