"""Finds or downloads a text model's base weights, and its adapter if it has one."""

from pathlib import Path

from celeriac._adapters import ADAPTER_CONFIG, base_model, is_adapter
from celeriac._manifest import Manifest
from celeriac.errors import ConfigError
from celeriac_workers.sources import ADAPTER, Fetched, fetch, has_full_weights


def fetch_with_adapter(manifest: Manifest, folder: Path) -> tuple[Fetched, Fetched | None]:
    named = manifest.options.get("adapter")
    # The adapter is small, so a mistake in its name shows before the long download.
    adapter = None if named is None else _fetch_adapter(named, folder)
    source = fetch(manifest.source, folder, manifest.runtime)
    if not is_adapter(source.path):
        return source, adapter
    if adapter and adapter.path != source.path:
        raise ConfigError(
            f"The source {manifest.source} holds an adapter, and options.adapter names another. "
            "A model takes one."
        )
    if has_full_weights(source.path):
        return source, source
    return _fetch_base(source.path, manifest.runtime), source


def _fetch_adapter(name: object, folder: Path) -> Fetched:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"options.adapter must be a folder or a Hub id; got {name!r}.")
    try:
        adapter = fetch(name, folder, ADAPTER)
    except ConfigError as error:
        raise ConfigError(f"options.adapter: {error}") from error
    if not is_adapter(adapter.path):
        raise ConfigError(f"options.adapter: {adapter.path} is no folder with an {ADAPTER_CONFIG}.")
    return adapter


def _fetch_base(adapter: Path, runtime: str) -> Fetched:
    name = base_model(adapter / ADAPTER_CONFIG)
    remedy = "Make the base model the source, and name the adapter in options.adapter."
    try:
        base = fetch(str(name), adapter, runtime)
    except ConfigError as error:
        raise ConfigError(f"The adapter's base model is missing. {error} {remedy}") from error
    if is_adapter(base.path):
        raise ConfigError(f"The adapter's base model, {name}, holds an adapter too. {remedy}")
    return base
