"""Load a model and its tokenizer from a local folder, and refuse one that is incomplete."""

import json
import logging
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from celeriac._adapters import ADAPTER_CONFIG, is_adapter
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.text.adapters import (
    MAX_CAUSE_LENGTH,
    WEIGHT_FILES,
    Adapter,
    overlaid,
)

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FILES_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Their position tables are sines and cosines, which transformers computes again.
COMPUTED_POSITIONS = ("marian", "pegasus")
# Beside its special tokens, a made-up tokenizer has at most a word boundary or two.
MADE_UP_WORDS = 2
SHOWN_NAMES = 4

_SAVE_TOKENIZER = "Save it beside the model, with tokenizer.save_pretrained."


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
    adapter = adapter_of(setup)
    with overlaid(setup.source, adapter) as folder:
        model = _load_model(replace(setup, source=folder), model_class, adapter)
        return Checkpoint(model, load_tokenizer(folder, model.config))


def load_model(setup: Setup, model_class: Any) -> Any:
    """`model_class` is a class of transformers, such as `AutoModel`. No weight is left random."""
    adapter = adapter_of(setup)
    with overlaid(setup.source, adapter) as folder:
        return _load_model(replace(setup, source=folder), model_class, adapter)


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """`config` is the model's, for a folder that has none of its own."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **FILES_ONLY)
    except Exception as error:
        # The Rust tokenizers raise a bare Exception.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", MAX_CAUSE_LENGTH)
        raise ConfigError(
            f"The tokenizer in {folder} can't be loaded. {_SAVE_TOKENIZER} {cause}"
        ) from error
    check_tokenizer(tokenizer, folder)
    return tokenizer


def check_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Without its files, transformers makes up a tokenizer to which every word is unknown."""
    if not tokenizer.vocab_files_names:  # It reads bytes or characters.
        return
    words = tokenizer.get_vocab().keys() - {*tokenizer.added_tokens_encoder}
    if len(words) <= MADE_UP_WORDS:
        raise ConfigError(f"{folder} has no tokenizer. {_SAVE_TOKENIZER}")


def check_weights(
    model: Any, missing: Collection[str], folder: Path, found: Collection[str] = ()
) -> None:
    """transformers fills the weights that a checkpoint lacks with random numbers."""
    if model.config.model_type in COMPUTED_POSITIONS:
        missing = [name for name in missing if not name.endswith("embed_positions.weight")]
    if missing:
        others = f" It has others, which that model doesn't read: {_some(found)}." if found else ""
        raise ConfigError(
            f"{folder} lacks weights that {type(model).__name__} needs: {_some(missing)}.{others}"
        )


def check_side_files(folder: Path) -> None:
    """Of the files that transformers passes over in silence."""
    for name in WEIGHT_FILES:
        if (folder / name).is_file() and not is_adapter(folder):
            raise ConfigError(f"{folder} has {name}, and lacks the {ADAPTER_CONFIG} to apply it.")
    read_settings(folder / "generation_config.json")
    if read_settings(folder / "config.json").get("auto_map"):
        logger.warning("The code that comes with %s is not run: transformers' own is.", folder)


def read_settings(file: Path) -> dict[str, Any]:
    """As strictly as the libraries read it, to whom a byte order mark is an error. Absent is {}."""
    try:
        return dict(json.loads(file.read_text("utf-8"))) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file} must be a JSON object in plain UTF-8: {error}") from None


def adapter_of(setup: Setup) -> Adapter | None:
    has_adapter = setup.adapter or is_adapter(setup.source)
    return Adapter(setup.adapter or setup.source) if has_adapter else None


def dtype_of(setup: Setup) -> torch.dtype:
    return choose_dtype(setup.dtype, _is_gpu_with_bfloat16(torch.device(setup.device)))


def _load_model(setup: Setup, model_class: Any, adapter: Adapter | None) -> Any:
    if not (setup.source / "config.json").is_file():
        raise ConfigError(f"{setup.source} is not a transformers model: it has no config.json.")
    check_side_files(setup.source)
    settings = {"dtype": dtype_of(setup), "output_loading_info": True, **FILES_ONLY}
    if adapter:
        config = settings["config"] = AutoConfig.from_pretrained(setup.source, **FILES_ONLY)
        config.update(adapter.classifier_settings(config))
    # Its own error for a wrong shape names no weight.
    model, report = model_class.from_pretrained(
        setup.source, ignore_mismatched_sizes=True, **settings
    )
    wrong_shapes = {name: (saved, wanted) for name, saved, wanted in report["mismatched_keys"]}
    missing = {*report["missing_keys"], *wrong_shapes}
    if adapter:
        model = adapter.merge_into(model)
        missing -= adapter.weight_names
    if misfits := sorted(missing.intersection(wrong_shapes)):
        saved, wanted = map(list, wrong_shapes[misfits[0]])
        raise ConfigError(
            f"Weights in {setup.source} don't fit its config.json: {_some(misfits)}. The first "
            f"has the shape {saved}, where {type(model).__name__} needs {wanted}."
        )
    check_weights(model, missing, setup.source, report["unexpected_keys"])
    return model.to(setup.device).eval().requires_grad_(False)


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:SHOWN_NAMES]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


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
