"""What an adapter that peft saved says of itself."""

import json
from pathlib import Path
from typing import Any

from celeriac.errors import ConfigError

ADAPTER_CONFIG = "adapter_config.json"


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def read_config(file: Path) -> dict[str, Any]:
    """Read an adapter's or a checkpoint's settings."""
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file} can't be read: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{file} should hold a JSON object.")
    return config


def base_model(config_file: Path) -> Path | str:
    """The folder, or else the Hub id, of the model that an adapter was trained on."""
    config = read_config(config_file)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    # A downloaded file must not be able to send a worker to a URL of its choice.
    if not isinstance(name, str) or not name or "://" in name:
        raise ConfigError(
            f"{config_file} names no folder or Hub id in base_model_name_or_path. "
            "Make the base model the source, and name the adapter in options.adapter."
        )
    for start in (config_file.parent, Path.cwd()):
        if (start / name).is_dir():
            return (start / name).resolve()
    return f"{name}@{revision}" if revision else name
