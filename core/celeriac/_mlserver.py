"""Reads the folders of an MLServer repository as Celeriac's manifests."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, ValidationError

from celeriac.errors import ConfigError

MODEL_SETTINGS = "model-settings.json"
SERVER_SETTINGS = "settings.json"

RUNTIMES = {
    "mlserver_sklearn.SKLearnModel": "sklearn",
    "mlserver_sklearn.sklearn.SKLearnModel": "sklearn",
    "mlserver_mlflow.MLflowRuntime": "mlflow",
    "mlserver_mlflow.runtime.MLflowRuntime": "mlflow",
}


class _Settings(BaseModel):
    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True, allow_inf_nan=False)


class _Parameters(_Settings):
    uri: str | None = None
    version: str | None = None
    content_type: str | None = None
    extra: dict[str, Any] | None = None


class _Tensor(_Settings):
    name: str
    parameters: _Parameters | None = None


class _ModelSettings(_Settings):
    name: str | None = None
    implementation: str | None = None
    inputs: list[_Tensor] | None = None
    max_batch_size: NonNegativeInt = 0
    max_batch_time: NonNegativeFloat = 0
    parameters: _Parameters | None = None


class _ServerSettings(_Settings):
    parallel_workers: NonNegativeInt | None = None


Settings = TypeVar("Settings", bound=_Settings)


def find(root: Path) -> list[Path]:
    """The model settings files at any depth, outside hidden folders and virtual environments."""
    found = []
    seen = set()
    # Links are followed because Kubernetes mounts a ConfigMap's folders as links.
    for folder, subfolders, files in os.walk(root, followlinks=True):
        place = Path(folder).resolve()
        if place in seen or "pyvenv.cfg" in files or "conda-meta" in subfolders:
            subfolders.clear()
            continue
        seen.add(place)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if MODEL_SETTINGS in files:
            found.append(Path(folder, MODEL_SETTINGS))
    return found


def translate(settings_file: Path, root: Path) -> tuple[str, dict[str, Any]]:
    """The model's name, and the keys of the model.yaml that says the same."""
    settings = _read(settings_file, _ModelSettings)
    parameters = settings.parameters or _Parameters()
    runtime = RUNTIMES.get(settings.implementation or "")
    if runtime is None:
        raise ConfigError(_how_to_port(settings_file, settings.implementation))

    manifest: dict[str, Any] = {"runtime": runtime, "source": _source(parameters.uri or ".")}
    if settings.max_batch_size:
        manifest["batch"] = {"max_size": settings.max_batch_size}
    if settings.max_batch_size > 1 and settings.max_batch_time:
        manifest["batch"]["max_wait_s"] = settings.max_batch_time
    if runtime == "sklearn" and (method := (parameters.extra or {}).get("predict_fn")):
        manifest["params"] = {"method": method}
    if (workers := _parallel_workers(root)) is not None:
        # With no workers, MLServer runs the model in its own process.
        manifest["replicas"] = max(workers, 1)
    return settings.name or Path(os.path.normpath(settings_file.absolute())).parent.name, manifest


def version_of(settings_file: Path) -> str | None:
    parameters = _read(settings_file, _ModelSettings).parameters
    return parameters.version if parameters else None


def content_types_of(settings_file: Path) -> dict[str, str]:
    """The defaults by input name. That of the whole request is under the empty name."""
    settings = _read(settings_file, _ModelSettings)
    parameters = {tensor.name: tensor.parameters for tensor in settings.inputs or ()}
    parameters[""] = settings.parameters
    return {
        name: each.content_type for name, each in parameters.items() if each and each.content_type
    }


def _source(uri: str) -> str:
    # A bare `a/b` that is missing would be looked up on the Hub, which MLServer never means.
    return uri if uri.startswith((".", "/")) or "://" in uri else f"./{uri}"


def _parallel_workers(root: Path) -> int | None:
    file = root / SERVER_SETTINGS
    return _read(file, _ServerSettings).parallel_workers if file.is_file() else None


def _read(file: Path, shape: type[Settings]) -> Settings:
    try:
        document = json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: {error.msg}.") from error
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Can't read {file}: {error}") from error
    if not isinstance(document, dict):
        raise ConfigError(f"{file} must hold a JSON object.")
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        mistakes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ConfigError(f"{file}: {'; '.join(mistakes)}.") from error


def _how_to_port(file: Path, implementation: str | None) -> str:
    problem = f"{implementation} can't be served" if implementation else "no implementation is set"
    return (
        f"{file}: {problem}; mlserver_sklearn.SKLearnModel and mlserver_mlflow.MLflowRuntime work "
        "as they are. To port another, subclass celeriac.Model in model.py: move the loading to "
        "load(self), and have predict(self, inputs, params) return one output per input. Then "
        "replace this file with a model.yaml that has `runtime: python` and "
        "`source: model.py:YourClass`."
    )
