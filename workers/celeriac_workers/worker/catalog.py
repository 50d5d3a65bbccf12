"""The models that a worker is to serve, read from its repository."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from celeriac._manifest import CHECKPOINT_RUNTIMES
from celeriac._repository import ModelEntry, read_repository
from celeriac._settings import Settings
from celeriac.errors import ConfigError
from celeriac_workers.replica.link import AssignedModel
from celeriac_workers.sources import fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Catalog:
    entries: dict[str, ModelEntry] = field(default_factory=dict)
    assigned: dict[str, AssignedModel] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_catalog(settings: Settings, previous: Catalog | None = None) -> Catalog:
    """A model whose manifest has become unreadable stays as it was in `previous`."""
    repository = read_repository(settings.repository, settings.dtype)
    entries, broken = repository.models, repository.broken
    if settings.models:
        unknown = set(settings.models) - entries.keys() - broken.keys()
        if unknown and previous is None:
            raise ConfigError(
                f"{settings.repository} has no model {', '.join(sorted(unknown))}. "
                f"It has: {', '.join(entries) or 'none'}."
            )
        entries = {name: entry for name, entry in entries.items() if name in settings.models}
        broken = {name: problem for name, problem in broken.items() if name in settings.models}

    previous = previous or Catalog()
    assigned = {name: _assign(entry) for name, entry in entries.items()}
    for name, problem in broken.items():
        if problem != previous.broken.get(name):
            log.error("%s", problem)
    for warning in repository.warnings:
        if warning not in previous.warnings:
            log.warning("%s", warning)
    for name, entry in previous.entries.items():
        if name not in entries and any(_is_about(entry, *problem) for problem in broken.items()):
            entries[name], assigned[name] = entry, previous.assigned[name]
    return Catalog(entries, assigned, broken, repository.warnings)


def _is_about(entry: ModelEntry, name: str, problem: str) -> bool:
    # An unreadable model-settings.json doesn't tell its model's name, but the problem has its path.
    return name == entry.name or problem.startswith(f"{entry.folder}/")


def _assign(entry: ModelEntry) -> AssignedModel:
    folder, manifest, revision = entry.folder, entry.manifest, ""
    if folder:
        adapter = (
            manifest.options.get("adapter") if manifest.runtime in CHECKPOINT_RUNTIMES else None
        )
        sources = [manifest.source, adapter] if isinstance(adapter, str) else [manifest.source]
        paths = [(folder / source).resolve() for source in sources]
        outside = [path for path in paths if not path.is_relative_to(folder)]
        revision = "".join(map(fingerprint, [folder, *outside]))
    return AssignedModel(entry.name, str(folder or Path.cwd()), manifest.replica_json(), revision)
