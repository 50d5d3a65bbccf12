"""Load a model and its tokenizer from a local folder."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoTokenizer

from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Setup

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FILES_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Checkpoint:
    # transformers' submodules and config fields differ by architecture and have no static types.
    model: Any
    tokenizer: Any

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.get_input_embeddings().num_embeddings)

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model can take, or None if its positions are relative."""
        count = getattr(self.model.config, "max_position_embeddings", None)
        if count is None or count < 1:
            return None
        # RoBERTa and its relatives count positions from just after their padding index.
        embeddings = getattr(self.model.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return int(count if padding is None else count - padding - 1)


def load_checkpoint(setup: Setup, model_class: Any) -> Checkpoint:
    """`model_class` is one of transformers' `AutoModel` classes."""
    if not (setup.source / "config.json").is_file():
        raise ConfigError(f"{setup.source} is not a transformers model: it has no config.json.")
    device = torch.device(setup.device)
    dtype = choose_dtype(setup.dtype, gpu_has_bfloat16=_is_gpu_with_bfloat16(device))
    model = model_class.from_pretrained(setup.source, dtype=dtype, **FILES_ONLY)
    tokenizer = AutoTokenizer.from_pretrained(setup.source, **FILES_ONLY)
    return Checkpoint(model.to(device).eval().requires_grad_(False), tokenizer)


def choose_dtype(name: str, gpu_has_bfloat16: bool) -> torch.dtype:
    if name == "auto":
        # Never float16 unasked: Pegasus and T5 overflow in it.
        return torch.bfloat16 if gpu_has_bfloat16 else torch.float32
    if name not in DTYPES:
        raise ConfigError(f"dtype must be auto, {', '.join(DTYPES)}; got {name!r}.")
    return DTYPES[name]


def _is_gpu_with_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
