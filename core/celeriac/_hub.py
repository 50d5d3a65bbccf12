"""Reads the settings of a Hugging Face checkpoint or adapter that is served without a manifest."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from celeriac._adapters import ADAPTER_CONFIG, base_model, read_config
from celeriac._runtime_choice import MODULES, Description, choose_runtime
from celeriac._skeleton import skeleton
from celeriac.errors import ConfigError

_CONFIG = "config.json"
_SENTENCE_CONFIG = "config_sentence_transformers.json"
_TIMEOUT_S = 15


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (_CONFIG, ADAPTER_CONFIG, MODULES))


def pick_runtime(source: Path | str) -> dict[str, Any]:
    """The manifest's `runtime` and `options` for a folder or a Hub id. It reads no weights."""
    model = _describe(source)
    if _needs_remote_code(model.config):
        raise _unserved(source, "it needs the code in its repository")
    if isinstance(source, str) and not _has_weights(model.files):
        raise _unserved(source, "it has no weights in PyTorch's formats")
    if choice := choose_runtime(model):
        return {"runtime": choice.runtime, "options": {"task": choice.task} if choice.task else {}}
    kind = model.sentence_type or model.adapter_task or model.architecture
    is_plain_text = kind == model.architecture and model.is_text_only
    text_architecture = kind if is_plain_text and "vocab_size" in model.config else None
    raise _unserved(source, kind or "it names no architecture", text_architecture)


def _describe(source: Path | str) -> Description:
    files = _list(source)

    def read(name: str) -> dict[str, Any]:
        return read_config(_file(source, name)) if name in files else {}

    model = Description(files, read(_CONFIG))
    if MODULES in files:
        saved_by = read(_SENTENCE_CONFIG).get("model_type", "SentenceTransformer")
        return replace(model, sentence_type=str(saved_by))
    if ADAPTER_CONFIG not in files:
        return model
    adapter = read(ADAPTER_CONFIG)
    if task := adapter.get("task_type"):
        return replace(model, adapter_task=str(task))
    if not model.config:
        base = base_model(_file(source, ADAPTER_CONFIG))
        model = Description([*files, *_list(base)], read_config(_file(base, _CONFIG)))
    # For an adapter without a task, peft notes the class that it was trained in.
    if trained_in := (adapter.get("auto_mapping") or {}).get("base_model_class"):
        return replace(model, config=model.config | {"architectures": [trained_in]})
    return model


def _has_weights(files: Iterable[str]) -> bool:
    return any(name.endswith((".safetensors", ".bin")) for name in files)


def _needs_remote_code(config: dict[str, Any]) -> bool:
    """Some checkpoints still ship their code after transformers has taken their family in."""
    # Importing transformers to ask would cost seconds, and a gateway may not have it.
    package = find_spec("transformers") if config.get("auto_map") else None
    if package is None or package.origin is None:
        return False
    family = str(config.get("model_type")).replace("-", "_")
    return not (Path(package.origin).parent / "models" / family).is_dir()


def _unserved(source: Path | str, cause: str, text_architecture: str | None = None) -> ConfigError:
    name, _, revision = source.partition("@") if isinstance(source, str) else (str(source), "", "")
    return ConfigError(
        f"No runtime serves {source} ({cause}). To wrap it in a celeriac.Model, put these two "
        f"files in a new folder, and serve that:\n\n{skeleton(name, revision, text_architecture)}"
    )


def _list(source: Path | str) -> list[str]:
    if isinstance(source, Path):
        return [file.name for file in source.glob("*")]
    from huggingface_hub import model_info, snapshot_download

    repo_id, _, revision = source.partition("@")
    try:
        # Asking for each file instead would be retried at length while the Hub is away.
        info = model_info(repo_id, revision=revision or None, timeout=_TIMEOUT_S)
    except Exception as error:
        try:
            cached = snapshot_download(
                repo_id, revision=revision or None, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, ValueError):
            raise _unreadable(source, _CONFIG, error) from None
        names = [file.relative_to(cached).as_posix() for file in Path(cached).rglob("*")]
        if not _has_weights(names):
            raise _unreadable(source, "list of files", error) from None
        return names
    return [file.rfilename for file in info.siblings or ()]


def _file(source: Path | str, name: str) -> Path:
    if isinstance(source, Path):
        return source / name
    from huggingface_hub import hf_hub_download

    repo_id, _, revision = source.partition("@")
    try:
        return Path(hf_hub_download(repo_id, name, revision=revision or None))
    except (OSError, ValueError) as error:
        raise _unreadable(source, name, error) from None


def _unreadable(hub_id: str, what: str, error: Exception) -> ConfigError:
    cause = str(error).strip().partition("\n")[0]
    return ConfigError(
        f"{hub_id} is no folder here, and its {what} can't be read from Hugging Face "
        f"(a private or gated model needs HF_TOKEN): {cause}"
    )
