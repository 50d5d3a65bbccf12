"""Picks the runtime for a Hugging Face checkpoint or adapter that is served without a manifest."""

from pathlib import Path

from celeriac._adapters import ADAPTER_CONFIG, base_model, is_adapter, read_config
from celeriac._manifest import Runtime
from celeriac.errors import ConfigError

_CONFIG = "config.json"
_TIMEOUT_S = 15
_RUNTIME_OF_TASK: dict[str, Runtime] = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "seq2seq",
    "SEQ_CLS": "text-classification",
    "FEATURE_EXTRACTION": "embedding",
}


def is_checkpoint(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() or is_adapter(folder)


def pick_runtime(source: Path | str) -> Runtime:
    """`source` is a folder or a Hub id."""
    adapter_file = _adapter_file(source)
    if adapter_file is None:
        return _by_architecture(source)
    adapter = read_config(adapter_file)
    if task := adapter.get("task_type"):
        if str(task) not in _RUNTIME_OF_TASK:
            raise _unserved(source, task)
        return _RUNTIME_OF_TASK[task]
    has_config = isinstance(source, Path) and (source / _CONFIG).is_file()
    # For an adapter without a task, peft notes the class that it was trained in.
    trained_in = (adapter.get("auto_mapping") or {}).get("base_model_class")
    return _by_architecture(source if has_config else base_model(adapter_file), trained_in)


def _by_architecture(source: Path | str, architecture: str | None = None) -> Runtime:
    config = read_config(_config_file(source))
    architecture = architecture or (config.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "text-classification"
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "text-generation"
    if architecture.endswith(("Model", "ForMaskedLM")):
        return "embedding"
    raise _unserved(source, architecture)


def _unserved(source: Path | str, kind: str) -> ConfigError:
    return ConfigError(f"No runtime serves {source} ({kind}). Wrap it in a celeriac.Model.")


def _config_file(source: Path | str) -> Path:
    if isinstance(source, Path):
        return source / _CONFIG
    try:
        return _download(source, _CONFIG)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(
            f"{source} is no folder here, and its config.json can't be read from Hugging Face "
            f"(a private or gated model needs HF_TOKEN): {cause}"
        ) from None


def _adapter_file(source: Path | str) -> Path | None:
    if isinstance(source, Path):
        return source / ADAPTER_CONFIG if is_adapter(source) else None
    from huggingface_hub import model_info

    repo_id, _, revision = source.partition("@")
    try:
        # Asking for the file itself would be retried at length while the Hub is away.
        info = model_info(repo_id, revision=revision or None, timeout=_TIMEOUT_S)
        is_listed = any(file.rfilename == ADAPTER_CONFIG for file in info.siblings or ())
        return _download(source, ADAPTER_CONFIG) if is_listed else None
    except Exception:
        try:
            return _download(source, ADAPTER_CONFIG, cached_only=True)
        except (OSError, ValueError):
            return None  # Reading config.json comes next, and reports the cause.


def _download(hub_id: str, name: str, cached_only: bool = False) -> Path:
    from huggingface_hub import hf_hub_download

    repo_id, _, revision = hub_id.partition("@")
    return Path(
        hf_hub_download(repo_id, name, revision=revision or None, local_files_only=cached_only)
    )
