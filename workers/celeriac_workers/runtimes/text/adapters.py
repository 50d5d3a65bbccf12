"""Merges a LoRA adapter into its base model, which then runs like any other."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from celeriac._adapters import ADAPTER_CONFIG, is_adapter, read_config
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import is_out_of_memory

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.spm")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "*tokens*.json", "*chat_template*")
BASE_FILES = re.compile(r"config\.json|(pytorch_)?model[.-]")
# peft saves a weight under this, followed by its name in the base model.
KEY_PREFIX = "base_model.model."
CLASSIFIER_HEADS = ("classifier", "classifier.out_proj", "classification_head.out_proj", "score")
CLASSIFIER_SETTINGS: tuple[str, ...] = ("problem_type", "pad_token_id")
MAX_CAUSE_LENGTH = 400


class Adapter:
    """A folder that peft saved."""

    def __init__(self, folder: Path) -> None:
        try:
            import peft
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"An adapter needs {error.name}. From Celeriac's folder, run: "
                "pip install '.[transformers]'"
            ) from error
        # peft would look on the Hub for whatever the folder lacks.
        if not is_adapter(folder) or not any((folder / name).is_file() for name in WEIGHT_FILES):
            raise ConfigError(
                f"The adapter {folder} needs {ADAPTER_CONFIG}, and {' or '.join(WEIGHT_FILES)}."
            )
        self.folder = folder
        self.has_tokenizer = any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)
        with self._failing_as("can't be read"):
            self._config = peft.PeftConfig.from_pretrained(str(folder))
            weights = peft.load_peft_weights(str(folder), device="cpu")
        self._shapes = {key.removeprefix(KEY_PREFIX): value.shape for key, value in weights.items()}
        if self._config.is_prompt_learning or self._config.is_adaption_prompt:
            kind = read_config(folder / ADAPTER_CONFIG)["peft_type"]
            raise ConfigError(
                f"The adapter {folder} can't be merged: {kind} adds virtual tokens, where LoRA "
                "changes weights. Serve it with the python runtime."
            )

    @property
    def weight_names(self) -> set[str]:
        """They include whole modules, such as a classifier's head, which the base may lack."""
        return {name.replace(".base_layer.", ".") for name in self._shapes}

    def classifier_settings(self, base_config: Any) -> dict[str, Any]:
        """What a classifier's head needs in the base model's config, which seldom knows of it."""
        heads = [self._shapes.get(f"{name}.weight") for name in CLASSIFIER_HEADS]
        label_count = next((shape[0] for shape in heads if shape), None)
        if label_count is None:
            return {}
        file = self.folder / "config.json"
        saved = read_config(file) if file.is_file() else {}
        settings = {key: saved[key] for key in CLASSIFIER_SETTINGS if key in saved}
        if len(labels := saved.get("id2label") or {}) == label_count:
            settings["id2label"] = {int(index): label for index, label in labels.items()}
            settings["label2id"] = {label: int(index) for index, label in labels.items()}
        elif label_count != base_config.num_labels:
            settings["num_labels"] = label_count
        return settings

    def merge_into(self, model: Any) -> Any:
        """Gives `model` with new weights, and none of peft's layers."""
        import peft

        task = f" (for {self._config.task_type})" if self._config.task_type else ""
        with self._failing_as(f"doesn't fit its base model, {type(model).__name__}", task):
            self._add_tokens(model)
            adapted = peft.PeftModel.from_pretrained(
                model, self.folder, torch_device="cpu", strict_adapter_check="error"
            )
        with self._failing_as("can't be merged"):
            _untie_adapted_weights(model)
            return adapted.merge_and_unload(safe_merge=True)

    def _add_tokens(self, model: Any) -> None:
        """An adapter that was trained with new tokens brings a tokenizer and all the embeddings."""
        if not self.has_tokenizer:
            return
        weight = model.get_input_embeddings().weight
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter is weight:
                wrapped = name.removesuffix("weight") + "base_layer.weight"
                shape = self._shapes.get(name) or self._shapes.get(wrapped)
                if shape and shape[0] != len(weight):
                    model.resize_token_embeddings(shape[0], mean_resizing=False)
                    return

    @contextmanager
    def _failing_as(self, problem: str, note: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # peft lists every name that is wrong, of which there may be thousands.
            cause = re.sub(r"('[^']+')(, '[^']+'){2,}", r"\1, ...", str(error))
            cause = textwrap.shorten(f"{type(error).__name__}: {cause}", MAX_CAUSE_LENGTH)
            raise ConfigError(f"The adapter {self.folder}{note} {problem}. {cause}") from error


@contextmanager
def overlaid(base: Path, adapter: Adapter | None) -> Iterator[Path]:
    """A view of a checkpoint, in which its adapter's side files replace its own.

    transformers finds no adapter there, which it would load itself and leave unmerged.
    """
    if adapter is None:
        yield base
        return
    replaced = (*VOCABULARY_FILES, *TOKENIZER_SETTINGS) if adapter.has_tokenizer else ()
    files = [file for file in base.iterdir() if not any(map(file.match, replaced))]
    files += [file for file in adapter.folder.iterdir() if not BASE_FILES.match(file.name)]
    with TemporaryDirectory() as view:
        for name, file in {file.name: file for file in files}.items():
            if name not in (ADAPTER_CONFIG, *WEIGHT_FILES):
                (Path(view) / name).symlink_to(file.absolute())
        try:
            yield Path(view)
        except ConfigError as error:
            raise ConfigError(str(error).replace(view, str(base))) from error


def _untie_adapted_weights(model: Any) -> None:
    """Merging into an output layer that is tied to the embeddings would change those as well."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            layer: Any = module.get_base_layer()
            if uses[id(getattr(layer, "weight", None))] > 1:
                layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
