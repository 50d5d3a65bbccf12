"""Any other decoder: its own `forward`, with our attention registered in transformers."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from celeriac_workers.kernels.interface import Backend, Heads
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.decoder import Network
from celeriac_workers.runtimes.networks.step import Step

NAME = "celeriac"
# Arguments by which a layer asks for more than plain attention.
_VARIANTS = {"softcap": "capped scores", "s_aux": "attention sinks"}

_Attend = Callable[[Tensor, Tensor, Tensor, Heads], Tensor]
# Not every model hands further arguments down to its layers.
_attend_in_this_pass: ContextVar[_Attend] = ContextVar("attend")


class OwnForward(Network):
    """Switches the model's attention to ours. To `generate` with it, switch that back."""

    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        config = model.config.get_text_config()
        if not model.is_backend_compatible():
            raise Unsupported("it doesn't use transformers' attention interface")
        kinds = set(getattr(config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise Unsupported(f"it has layers of the type {min(others)}")
        self._model = model
        model.set_attn_implementation(NAME)

        shapes, windows = [], set()

        def probe(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
            shapes.append((keys.shape[1], keys.shape[2]))
            windows.add(heads.window)
            return queries

        first = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._run(probe, first, first, None)
        self.cache_shapes = shapes
        # The check at load reads too few tokens to notice a window that only a mask applies.
        window = getattr(config, "sliding_window", None)
        if window and kinds != {"full_attention"} and not any(windows):
            raise Unsupported("it doesn't tell the attention interface of its sliding window")

    def forward(self, step: Step, cache: Sequence[Tensor]) -> Tensor:
        layers = iter(cache)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
            cached = next(layers)
            projected = torch.cat([queries, keys, values], dim=1).flatten(1).to(cached.dtype)
            self.backend.store(projected, cached, step.slots)
            return self.backend.attend(projected, cached, step.own, heads).view(queries.shape)

        return self._run(attend, step.tokens, step.positions, step.outputs)

    def _run(
        self, attend: _Attend, tokens: Tensor, positions: Tensor, outputs: Tensor | None
    ) -> Tensor:
        token = _attend_in_this_pass.set(attend)
        try:
            logits: Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=0 if outputs is None else outputs,
            ).logits
        finally:
            _attend_in_this_pass.reset(token)
        return logits[0].float()


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The arguments are by batch, head, token and feature, and the batch is one sequence."""
    for name, variant in _VARIANTS.items():
        if options.get(name) is not None:
            raise Unsupported(f"there is no kernel for its {variant}")
    if attention_mask is not None:
        raise Unsupported("it makes its own attention mask")
    if keys.shape != values.shape:
        raise Unsupported("its keys and values differ in size")
    scale = options.get("scaling") or queries.shape[3] ** -0.5
    window = options.get("sliding_window") or 0
    heads = Heads(queries.shape[1], scale, is_causal=True, window=window)
    queries, keys, values = (it[0].transpose(0, 1) for it in (queries, keys, values))
    return _attend_in_this_pass.get()(queries, keys, values, heads)[None], None


AttentionInterface.register(NAME, _attention)
