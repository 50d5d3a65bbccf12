"""From a manifest to a loaded runtime."""

import hashlib
import importlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from celeriac._manifest import CHECKPOINT_RUNTIMES, Manifest
from celeriac.errors import ConfigError
from celeriac_workers import sources
from celeriac_workers.adapter_sources import fetch_with_adapter
from celeriac_workers.doctor.host import require_usable_gpu
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.replica.list_batcher import ListBatcher
from celeriac_workers.runtimes import python
from celeriac_workers.runtimes.base import Engine, Predictor, Setup
from celeriac_workers.runtimes.lists import ListPredictor

_EXTRAS = {"sklearn": "sklearn", "mlflow": "mlflow", "onnx": "onnx"}


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    version: str
    signature: dict[str, Any] | None


def load_model(manifest: Manifest, folder: Path, device: str) -> Loaded:
    if manifest.device.startswith("cuda") and device == "cpu":
        raise ConfigError(
            f"it asks for the device {manifest.device}, and its worker sees no such GPU. "
            "Run `celeriac doctor` there."
        )
    if manifest.runtime == "python":
        file, class_name = locate_code(manifest, folder)
        fingerprint = sources.fingerprint(folder)
        runtime: Engine | Predictor = python.load(
            _setup(manifest, file, folder, device), class_name, folder
        )
    elif manifest.runtime == "openai":
        from celeriac_workers.runtimes import openai

        runtime, fingerprint = openai.load(manifest), ""
    else:
        try:
            module = importlib.import_module(
                f"celeriac_workers.runtimes.{manifest.runtime.replace('-', '_')}"
            )
        except ModuleNotFoundError as error:
            extra = _EXTRAS.get(manifest.runtime, "transformers")
            raise ConfigError(
                f"The {manifest.runtime} runtime needs {error.name}. From Celeriac's folder, run: "
                f"pip install '.[{extra}]'"
            ) from error
        if (
            device == "cuda"
            and manifest.device != "cpu"
            and manifest.runtime in CHECKPOINT_RUNTIMES
        ):
            require_usable_gpu()
        setup, fingerprint = fetch_setup(manifest, folder, device)
        runtime = module.load(setup)
    return Loaded(
        engine=_as_engine(runtime, manifest.batch.max_size),
        version=model_version(manifest, fingerprint),
        signature=getattr(runtime, "signature", None),
    )


def _as_engine(runtime: Engine | Predictor, max_rows: int) -> Engine:
    if isinstance(runtime, ListPredictor):
        return ListBatcher(runtime, max_rows)
    return runtime if isinstance(runtime, Engine) else Batcher(runtime, max_rows)


def fetch_setup(manifest: Manifest, folder: Path, device: str) -> tuple[Setup, str]:
    """Download a model's files. Gives its runtime's setup, and the files' fingerprint."""
    if manifest.runtime not in CHECKPOINT_RUNTIMES:
        fetched = sources.fetch(manifest.source, folder, manifest.runtime)
        return _setup(manifest, fetched.path, folder, device), fetched.fingerprint
    base, adapter = fetch_with_adapter(manifest, folder)
    options = {name: value for name, value in manifest.options.items() if name != "adapter"}
    setup = replace(_setup(manifest, base.path, folder, device), options=options)
    if adapter is None:
        return setup, base.fingerprint
    return replace(setup, adapter=adapter.path), base.fingerprint + adapter.fingerprint


def locate_code(manifest: Manifest, folder: Path) -> tuple[Path, str]:
    file, _, name = manifest.source.rpartition(":")
    return sources.fetch(file, folder, manifest.runtime).path, name


def model_version(manifest: Manifest, weights: str) -> str:
    return hashlib.sha256((manifest.replica_json() + weights).encode()).hexdigest()[:12]


def _setup(manifest: Manifest, source: Path, folder: Path, device: str) -> Setup:
    return Setup(
        source=source,
        device="cpu" if manifest.device == "cpu" else device,
        dtype=manifest.dtype,
        max_batch_size=manifest.batch.max_size,
        options=manifest.options,
        folder=folder,
    )
