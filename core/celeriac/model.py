"""The base class of users' own models."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any


class Model(ABC):
    """A model for the `python` runtime. Each replica makes one instance."""

    folder: Path
    """The folder that holds `model.yaml`."""
    device: str
    """`cpu` or `cuda`. A replica sees only its own GPU."""
    options: dict[str, Any]
    """The manifest's `options`."""

    def load(self) -> None:  # noqa: B027 - optional hook
        """Read weights. It may take as long as it needs."""

    @abstractmethod
    def predict(self, inputs: list[Any], params: dict[str, Any]) -> list[Any]:
        """Return one output per input, in order. The jobs of one call share `params`."""
