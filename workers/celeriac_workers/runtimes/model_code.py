"""Lets a model import the Python files in its folders, and no other model's."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import ClassVar


class ModelCode:
    """Models that share a process may each have a `helpers.py`, and each must get its own."""

    _active: ClassVar["ModelCode | None"] = None

    def __init__(self, *folders: Path | None) -> None:
        self._folders = list(dict.fromkeys(str(it.absolute()) for it in folders if it is not None))
        self._modules: dict[str, ModuleType] = {}
        self._modules_at_activation = 0
        # Cached bytecode would hide an edit made within the same second.
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()

    def activate(self) -> None:
        """Call it before the model loads, and before each of its calls, which may import too."""
        if ModelCode._active is self:
            return
        if ModelCode._active:
            ModelCode._active._put_away()
        ModelCode._active = self
        sys.path[:0] = self._folders
        sys.modules.update(self._modules)
        self._modules_at_activation = len(sys.modules)

    def _put_away(self) -> None:
        if len(sys.modules) != self._modules_at_activation:
            self._modules = {
                name: module for name, module in sys.modules.copy().items() if self._owns(name)
            }
        for name in self._modules:
            sys.modules.pop(name, None)
        sys.path[:] = [entry for entry in sys.path if entry not in self._folders]

    def _owns(self, name: str) -> bool:
        # Lazy modules answer any attribute, some of them by importing.
        attributes = getattr(sys.modules[name], "__dict__", {})
        file, top = attributes.get("__file__"), name.partition(".")[0]
        # A package without an __init__.py has only its folders.
        places = [file] if isinstance(file, str) else attributes.get("__path__") or ()
        roots = tuple(f"{folder}{os.sep}{top}" for folder in self._folders)
        return any(str(place).startswith(roots) for place in places)
