"""Refuse a sentence-transformers folder that would run code, or that the library would misread."""

from pathlib import Path
from typing import Any

import msgspec
from sentence_transformers.base.modules import Module, Router
from sentence_transformers.util import import_from_string
from torch import nn

from celeriac._runtime_choice import MODULES
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.text.checkpoint import check_side_files, read_settings

RUNTIME_OF = {"SentenceTransformer": "embedding", "CrossEncoder": "rerank"}
# Other arguments of `from_pretrained` can unpickle a file, or fetch kernels or weights.
SAFE_MODEL_ARGUMENTS = {"add_pooling_layer", "dtype", "torch_dtype", "trust_remote_code"}
OWN_ATTENTION = (None, "eager", "sdpa")

_USE_PYTHON = "Serve this model with the python runtime."


class _Entry(msgspec.Struct):
    name: str
    path: str
    type: str


def check_folder(folder: Path, model_type: str) -> None:
    """`model_type` is the name of the library's class that is to load it."""
    if not (folder / MODULES).is_file():
        if stray := next(folder.glob("[0-9]_Pooling"), None):
            raise ConfigError(f"{folder} has {stray.name}, and lacks the {MODULES} that lists it.")
        if not (folder / "config.json").is_file():
            raise ConfigError(f"{folder} is not a transformers model: it has no config.json.")
        _check_settings(folder)
        return

    general = read_settings(folder / "config_sentence_transformers.json")
    # The library would drop the folder's modules, and make up others.
    if (saved := general.get("model_type", "SentenceTransformer")) != model_type:
        runtime = RUNTIME_OF.get(saved, "python")
        raise ConfigError(f"{folder} holds a {saved}. Serve it with the {runtime} runtime.")
    _check_activation(general.get("activation_fn"), folder)
    try:
        entries = msgspec.json.decode((folder / MODULES).read_bytes(), type=list[_Entry])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{folder / MODULES} can't be read: {error}") from None
    for entry in entries:
        _check_module(entry.type, folder / entry.path)


def _check_module(name: str, folder: Path) -> None:
    module_class = _class_named(name, "sentence_transformers.", Module)
    if module_class is None:
        raise ConfigError(
            f"The module {name} is not one of sentence-transformers' own, and code that comes "
            f"with a checkpoint is not run. {_USE_PYTHON}"
        )
    if issubclass(module_class, Router):
        router = read_settings(folder / "router_config.json") or read_settings(
            folder / "config.json"
        )
        for path, inner in router.get("types", {}).items():
            _check_module(inner, folder / path)
    else:
        _check_settings(folder)


def _check_settings(folder: Path) -> None:
    check_side_files(folder)
    config = read_settings(folder / "config.json")
    _check_activation(config.get("sbert_ce_default_activation_function"), folder)
    _check_activation((config.get("sentence_transformers") or {}).get("activation_fn"), folder)
    if "in_features" in config:  # A transformer's config has a member of the same name.
        _check_activation(config.get("activation_function"), folder)
    for file in folder.glob("sentence_*_config.json"):
        settings = read_settings(file)
        arguments = {**settings.get("model_args", {}), **settings.get("model_kwargs", {})}
        if arguments.get("attn_implementation") in OWN_ATTENTION:
            arguments.pop("attn_implementation", None)
        unsafe = arguments.keys() - SAFE_MODEL_ARGUMENTS
        if settings.get("tokenizer_name_or_path"):
            unsafe.add("tokenizer_name_or_path")
        if unsafe:
            raise ConfigError(
                f"{file} sets {', '.join(sorted(unsafe))}, which could load code or files from "
                f"elsewhere. {_USE_PYTHON}"
            )


def _check_activation(name: str | None, folder: Path) -> None:
    """The library would call any function of torch's, and swap anything else for its default."""
    if name is not None and _class_named(name, "torch.nn.", nn.Module) is None:
        raise ConfigError(
            f"{folder} names the activation {name}, which is not a class of torch.nn. {_USE_PYTHON}"
        )


def _class_named(name: Any, package: str, base: type) -> type | None:
    if not (isinstance(name, str) and name.startswith(package)):
        return None
    try:
        found = import_from_string(name)
    except ImportError:
        return None
    return found if isinstance(found, type) and issubclass(found, base) else None
