"""How a sentence-transformers checkpoint turns its tokens' vectors into one."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from celeriac.errors import ConfigError


def _weighted_mean(vectors: Tensor) -> Tensor:
    weights = torch.arange(1, len(vectors) + 1).to(vectors)
    return weights @ vectors / weights.sum()


# Each takes one sequence's vectors, by token.
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda vectors: vectors[0],
    "max": lambda vectors: vectors.amax(0),
    "mean": lambda vectors: vectors.mean(0),
    "mean_sqrt_len_tokens": lambda vectors: vectors.sum(0) / math.sqrt(len(vectors)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda vectors: vectors[-1],
}
# Older files have a flag for each mode. Several modes are concatenated in this order.
FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
SUPPORTED_MODULES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])


@dataclass(frozen=True)
class Recipe:
    """The defaults are those for a plain transformers checkpoint."""

    model_folder: Path
    modes: Sequence[str] = ("mean",)
    normalize: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""
    pools_prompt: bool = True

    def pool(self, sequences: Sequence[Tensor]) -> Tensor:
        """A row for each sequence."""
        parts = [POOLINGS[mode](vectors.float()) for vectors in sequences for mode in self.modes]
        pooled = torch.stack(parts).view(len(sequences), -1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalize else pooled


def read_recipe(folder: Path) -> Recipe:
    modules = _read_json(folder / "modules.json")
    if not modules:
        return Recipe(folder)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    foreign = any(not module["type"].startswith("sentence_transformers.") for module in modules)
    if foreign or kinds not in SUPPORTED_MODULES:
        raise ConfigError(
            f"modules.json lists {', '.join(module['type'] for module in modules)}. The embedding "
            "runtime supports Transformer, Pooling and an optional Normalize, in that order. "
            "Serve this model with the python runtime."
        )
    model_folder, pooling_folder = (folder / module["path"] for module in modules[:2])
    transformer = _read_json(model_folder / "sentence_bert_config.json")
    pooling = _read_json(pooling_folder / "config.json")
    general = _read_json(folder / "config_sentence_transformers.json")
    return Recipe(
        model_folder,
        modes=_modes(pooling, pooling_folder / "config.json"),
        normalize="Normalize" in kinds,
        max_tokens=transformer.get("max_seq_length"),
        lower_case=transformer.get("do_lower_case", False),
        prompt=(general.get("prompts") or {}).get(general.get("default_prompt_name"), ""),
        pools_prompt=pooling.get("include_prompt", True),
    )


def _modes(pooling: dict[str, Any], path: Path) -> list[str]:
    named = pooling.get("pooling_mode") or [FLAGS[flag] for flag in FLAGS if pooling.get(flag)]
    modes = [named] if isinstance(named, str) else named
    if not modes or not POOLINGS.keys() >= set(modes):
        raise ConfigError(f"{path} must name a pooling mode among {', '.join(POOLINGS)}.")
    return modes


def _read_json(path: Path) -> Any:
    """An absent file reads as an empty object."""
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
