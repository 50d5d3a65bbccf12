"""Finds the one file to load when a source is a folder."""

from collections.abc import Sequence
from pathlib import Path

from celeriac.errors import ConfigError


def find_model_file(source: Path, patterns: Sequence[str]) -> Path:
    """`source` itself if it is a file, else the match of the first pattern that has one."""
    if source.is_file():
        return source
    for pattern in patterns:
        matches = sorted(source.glob(pattern))
        if len(matches) == 1:
            return matches[0]
        if matches:
            names = ", ".join(match.name for match in matches)
            raise ConfigError(f"{source} holds several models ({names}). Name one as the source.")
    raise ConfigError(f"{source} holds no model file. Looked for {', '.join(patterns)}.")
