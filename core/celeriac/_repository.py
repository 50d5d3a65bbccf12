"""Finds the models in a source: a repository, a model's or a checkpoint's folder, or a Hub id."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from celeriac import _mlserver as mlserver
from celeriac._canary import canary_problem
from celeriac._cluster import Canary, ModelSpec
from celeriac._hub import is_checkpoint, pick_runtime
from celeriac._jobs import step_limit
from celeriac._manifest import (
    CHECKPOINT_RUNTIMES,
    NAME_PATTERN,
    Dtype,
    Manifest,
    UpstreamOptions,
    parse_manifest,
)
from celeriac.errors import ConfigError

MANIFEST_FILE = "model.yaml"
_HUB_ID = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)(@[\w./-]+)?")


class Listing(ModelSpec, frozen=True):
    """A model's entry in the registry: its spec, and what only the other protocols ask about."""

    preload: bool = True
    method: str | None = None
    """The manifest's choice among a scikit-learn estimator's methods."""
    versions: dict[str, str] = {}  # noqa: RUF012
    content_types: dict[str, str] = {}  # noqa: RUF012


@dataclass(frozen=True)
class ModelEntry:
    name: str
    folder: Path | None
    """None for a model that is served by its Hugging Face id."""
    manifest: Manifest
    versions: dict[str, str] = field(default_factory=dict)
    """The name of the model that serves each version of this one, lowest version first."""
    content_types: dict[str, str] = field(default_factory=dict)

    def spec(self) -> ModelSpec:
        manifest = self.manifest
        method, is_upstream = manifest.params.get("method"), manifest.runtime == "openai"
        return Listing(
            name=self.name,
            runtime=manifest.runtime,
            max_jobs=manifest.queue.max_jobs,
            max_bytes=int(manifest.queue.max_bytes),
            deadline_s=manifest.deadline_s,
            step_limit=step_limit(manifest.params),
            hub_id=self._hub_id(),
            task=UpstreamOptions(**manifest.options).task if is_upstream else None,
            canary=Canary(**manifest.canary.model_dump()) if manifest.canary else None,
            preload=manifest.preload,
            method=method if isinstance(method, str) else None,
            versions=self.versions,
            content_types=self.content_types,
        )

    def _hub_id(self) -> str | None:
        manifest, source = self.manifest, self.manifest.source
        is_local = self.folder is not None and (self.folder / source).exists()
        # With an adapter it is another model than the one that the id names.
        if (
            manifest.runtime not in CHECKPOINT_RUNTIMES
            or is_local
            or manifest.options.get("adapter")
        ):
            return None
        return source.partition("@")[0] if _HUB_ID.fullmatch(source) else None

    def with_dtype(self, dtype: Dtype | None) -> "ModelEntry":
        """This model under the `--dtype` flag, if that was given."""
        if dtype is None:
            return self
        if self.manifest.runtime not in CHECKPOINT_RUNTIMES:
            raise ConfigError(
                f"--dtype is for transformers checkpoints, and {self.name} has the "
                f"{self.manifest.runtime} runtime."
            )
        keys = self.manifest.model_dump(exclude_unset=True) | {"dtype": dtype}
        return replace(self, manifest=parse_manifest(keys, self.name))


@dataclass
class Repository:
    models: dict[str, ModelEntry] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    """What is wrong with each model that could not be read."""
    warnings: list[str] = field(default_factory=list)
    """Mistakes that keep no model from being served."""


def read_repository(source: str, dtype: Dtype | None = None) -> Repository:
    """One broken model doesn't stop the rest. A source that isn't there raises ConfigError.

    `dtype` overrules the manifest's, for a source that is one model.
    """
    root = Path(source).expanduser().resolve()
    if root.name == MANIFEST_FILE:
        root = root.parent
    if not root.is_dir():
        repository = _from_hub(source)
    elif is_checkpoint(root) and not any(_model_files(root)):
        repository = _from_checkpoint(root)
    elif dtype and not (root / MANIFEST_FILE).exists():
        raise ConfigError(
            f"--dtype is for one model, and {source} is a repository. Name one model's folder, "
            f"or set dtype in each {MANIFEST_FILE}."
        )
    else:
        repository = _from_manifests(root)
    repository.models = {name: entry.with_dtype(dtype) for name, entry in repository.models.items()}
    return repository


def _from_manifests(root: Path) -> Repository:
    repository = Repository()
    namesakes: dict[str, list[ModelEntry]] = {}
    for file in _model_files(root):
        name = file.parent.name
        try:
            is_mlserver = file.name == mlserver.MODEL_SETTINGS
            name, keys = mlserver.translate(file, root) if is_mlserver else _read_yaml(file)
            entry = _entry(name, keys, file)
            _check_distinct(entry, namesakes.get(name, []), file)
            namesakes.setdefault(name, []).append(entry)
        except ConfigError as error:
            # In an mlruns/ tree, every model's folder has the same name.
            repository.broken[str(file) if name in repository.broken else name] = str(error)
    for entry in chain.from_iterable(map(_by_version, namesakes.values())):
        repository.models[entry.name] = entry
    if not (root / MANIFEST_FILE).exists():  # One model's folder doesn't show its canary.
        specs = {name: entry.spec() for name, entry in repository.models.items()}
        repository.warnings = [it for spec in specs.values() if (it := canary_problem(spec, specs))]
    return repository


def _model_files(root: Path) -> Iterator[Path]:
    yield from list(root.glob("model.y*ml")) or sorted(root.glob("[!.]*/model.y*ml"))
    yield from (file for file in mlserver.find(root) if not (file.parent / MANIFEST_FILE).exists())


def _entry(name: str, keys: Any, file: Path) -> ModelEntry:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError(
            f"{file}: {name!r} can't name a model: use letters, digits, '.', '_' and '-'"
        )
    entry = ModelEntry(name, file.parent, parse_manifest(keys, file))
    if file.name != mlserver.MODEL_SETTINGS:
        return entry
    version = mlserver.version_of(file)
    versions = {version: name} if version else {}
    return replace(entry, versions=versions, content_types=mlserver.content_types_of(file))


def _check_distinct(entry: ModelEntry, namesakes: list[ModelEntry], file: Path) -> None:
    for other in namesakes:
        if not (entry.versions and other.versions) or entry.versions == other.versions:
            raise ConfigError(
                f"{file}: {other.folder} is also named {entry.name}. "
                "Rename one, or give each its own parameters.version."
            )


def _by_version(namesakes: list[ModelEntry]) -> list[ModelEntry]:
    """The highest keeps the name. Each other one gets its own, and loads at its first job."""
    if len(namesakes) == 1:
        return namesakes
    entries = {version: entry for entry in namesakes for version in entry.versions}
    *lower, highest = sorted(entries, key=_natural_order)
    name = entries[highest].name
    names = {version: _name_of_version(name, version) for version in lower}
    return [
        replace(entries[highest], versions=names | {highest: name}),
        *(
            replace(
                entries[version],
                name=names[version],
                versions={version: names[version]},
                manifest=entries[version].manifest.model_copy(update={"preload": False}),
            )
            for version in lower
        ),
    ]


def _natural_order(version: str) -> list[Any]:
    """So that v0.10 comes after v0.9."""
    parts = re.split(r"([0-9]{1,18})", version)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _name_of_version(name: str, version: str) -> str:
    if re.fullmatch(NAME_PATTERN, spelled := f"{name}--{version}"):
        return spelled
    return f"{name[:80]}--{hashlib.sha256(ascii((name, version)).encode()).hexdigest()[:12]}"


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


def _from_checkpoint(folder: Path) -> Repository:
    keys = pick_runtime(folder) | {"source": "."}
    return Repository({folder.name: _entry(folder.name, keys, folder / MANIFEST_FILE)})


def _from_hub(source: str) -> Repository:
    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id or Path(source).parent.is_dir():
        raise ConfigError(
            f"{source} is not a folder. Give a model repository, one model's folder, "
            "or a Hugging Face id such as google/flan-t5-small."
        )
    manifest = Manifest(**pick_runtime(source), source=source)
    return Repository({hub_id["name"]: ModelEntry(hub_id["name"], None, manifest)})
