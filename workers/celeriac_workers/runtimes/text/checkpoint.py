"""Load a model and its tokenizer from a local folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from celeriac._adapters import is_adapter
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.text.adapters import Adapter, without_adapter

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
    def output_vocabulary_size(self) -> int:
        """A translator's may differ from that of its input."""
        head = self.model.get_output_embeddings()
        return self.vocabulary_size if head is None else int(head.weight.shape[0])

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
    if setup.adapter or is_adapter(setup.source):
        adapter = Adapter(setup.adapter or setup.source)
        model, tokenizer = _load_merged(setup.source, adapter, model_class, dtype)
    else:
        model = model_class.from_pretrained(setup.source, dtype=dtype, **FILES_ONLY)
        tokenizer = AutoTokenizer.from_pretrained(setup.source, **FILES_ONLY)
    return Checkpoint(model.to(device).eval().requires_grad_(False), tokenizer)


def _load_merged(
    source: Path, adapter: Adapter, model_class: Any, dtype: torch.dtype
) -> tuple[Any, Any]:
    with without_adapter(source) as folder:
        config = AutoConfig.from_pretrained(folder, **FILES_ONLY)
        config.update(adapter.classifier_settings(config))
        base = model_class.from_pretrained(folder, config=config, dtype=dtype, **FILES_ONLY)
    model = adapter.merge_into(base)
    tokenizer_folder = adapter.folder if adapter.has_tokenizer else source
    return model, AutoTokenizer.from_pretrained(tokenizer_folder, config=config, **FILES_ONLY)


def choose_dtype(name: str, gpu_has_bfloat16: bool) -> torch.dtype:
    """The type to load in. The runtimes quantize an int16 model after it has loaded."""
    if name in ("auto", "int16"):
        # Never float16 unasked: Pegasus and T5 overflow in it.
        return torch.bfloat16 if gpu_has_bfloat16 else torch.float32
    if name not in DTYPES:
        raise ConfigError(f"dtype must be auto, int16, {', '.join(DTYPES)}; got {name!r}.")
    return DTYPES[name]


def _is_gpu_with_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
