"""Finds the models in a source: a repository, one model's folder, or a Hugging Face id."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from celeriac import mlserver
from celeriac.errors import ConfigError
from celeriac.fleet import ModelSpec
from celeriac.hub import hub_runtime
from celeriac.jobs import step_limit
from celeriac.manifest import NAME_PATTERN, Manifest, parse_manifest

MANIFEST_FILE = "model.yaml"
_HUB_ID = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)(@[\w./-]+)?")


@dataclass(frozen=True)
class ModelEntry:
    name: str
    folder: Path | None
    """None for a model that is served by its Hugging Face id."""
    manifest: Manifest

    def spec(self, result_ttl_s: float) -> ModelSpec:
        manifest = self.manifest
        return ModelSpec(
            name=self.name,
            runtime=manifest.runtime,
            max_jobs=manifest.queue.max_jobs,
            max_bytes=int(manifest.queue.max_bytes),
            history=manifest.history,
            result_ttl_s=result_ttl_s,
            deadline_s=manifest.deadline_s,
            step_limit=step_limit(manifest.params),
        )


@dataclass
class Repository:
    models: dict[str, ModelEntry] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    """What is wrong with each model that could not be read."""


def read_repository(source: str) -> Repository:
    """One broken model doesn't stop the rest. A source that isn't there raises ConfigError."""
    root = Path(source).expanduser().resolve()
    if root.name == MANIFEST_FILE:
        root = root.parent
    if not root.is_dir():
        return _from_hub(source)
    repository = Repository()
    for file, read in _readers(root):
        name = file.parent.name
        try:
            name, keys = read()
            if not re.fullmatch(NAME_PATTERN, name):
                raise ConfigError(
                    f"{file}: {name!r} can't name a model: use letters, digits, '.', '_' and '-'"
                )
            if name in repository.models:
                raise ConfigError(f"{file}: {repository.models[name].folder} is also named {name}")
            repository.models[name] = ModelEntry(name, file.parent, parse_manifest(keys, file))
        except ConfigError as error:
            repository.broken[name] = str(error)
    return repository


def _readers(root: Path) -> Iterator[tuple[Path, Callable[[], tuple[str, Any]]]]:
    for file in list(root.glob("model.y*ml")) or sorted(root.glob("[!.]*/model.y*ml")):
        yield file, partial(_read_yaml, file)
    for file in mlserver.find(root):
        if not (file.parent / MANIFEST_FILE).exists():
            yield file, partial(mlserver.translate, file, root)


def _read_yaml(file: Path) -> tuple[str, Any]:
    if file.name != MANIFEST_FILE:
        raise ConfigError(f"{file}: rename it to {MANIFEST_FILE}")
    try:
        return file.parent.name, yaml.load(file.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{file}: {' '.join(str(error).split())}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is given twice", problem_mark=key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def _from_hub(source: str) -> Repository:
    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id or Path(source).parent.is_dir():
        raise ConfigError(
            f"{source} is not a folder. Give a model repository, one model's folder, "
            "or a Hugging Face id such as google/flan-t5-small."
        )
    manifest = Manifest(runtime=hub_runtime(source), source=source)
    return Repository({hub_id["name"]: ModelEntry(hub_id["name"], None, manifest)})
