"""Users' own `celeriac.Model` classes."""

import importlib.util
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from celeriac.errors import ConfigError
from celeriac.model import Model
from celeriac_workers.runtimes.base import Params, Predictor, Setup

_model_folders: set[Path] = set()


class PythonPredictor(Predictor):
    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, inputs: list[Any], params: Params) -> Sequence[Any]:
        # A failed batch is run again in halves, so the model must not change the originals.
        return self._model.predict(*pickle.loads(pickle.dumps((inputs, params))))


def load(setup: Setup, class_name: str, folder: Path) -> Predictor:
    model_class = import_name(setup.source, class_name)
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise ConfigError(
            f"{class_name} in {setup.source.name} must be a subclass of celeriac.Model."
        )
    model = model_class()
    model.folder, model.device, model.options = folder, setup.device, setup.options
    model.load()
    return PythonPredictor(model)


def import_name(file: Path, name: str) -> Any:
    """Run a model's file, which may import the files beside it, and return one of its names."""
    _forget_model_modules()
    _model_folders.add(file.parent)
    sys.path.insert(0, str(file.parent))
    # Cached bytecode would hide an edit made within the same second.
    sys.dont_write_bytecode = True

    module_name = f"{file.stem}_model" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(module_name, file)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{file} is not a Python file.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise ConfigError(f"{file.name} defines no {name}.")
    return getattr(module, name)


def _forget_model_modules() -> None:
    """Models that share a process may each have a `helpers.py`, and each must get its own."""
    folders = {str(folder) for folder in _model_folders}
    sys.path[:] = [entry for entry in sys.path if entry not in folders]
    importlib.invalidate_caches()
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        top = name.partition(".")[0]
        if isinstance(file, str) and file.startswith(
            tuple(f"{folder}/{top}" for folder in folders)
        ):
            del sys.modules[name]
