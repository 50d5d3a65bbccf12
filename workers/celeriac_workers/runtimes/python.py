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
from celeriac_workers.runtimes.model_code import ModelCode


class PythonPredictor(Predictor):
    def __init__(self, model: Model, code: ModelCode) -> None:
        self._model = model
        self._code = code

    def predict(self, inputs: list[Any], params: Params) -> Sequence[Any]:
        self._code.activate()
        # A failed batch is run again in halves, so the model must not change the originals.
        return self._model.predict(*pickle.loads(pickle.dumps((inputs, params))))


def load(setup: Setup, class_name: str, folder: Path) -> Predictor:
    code = ModelCode(setup.source.parent)
    model_class = import_name(setup.source, class_name, code)
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise ConfigError(
            f"{class_name} in {setup.source.name} must be a subclass of celeriac.Model."
        )
    model = model_class()
    model.folder, model.device, model.options = folder, setup.device, setup.options
    model.load()
    return PythonPredictor(model, code)


def import_name(file: Path, name: str, code: ModelCode | None = None) -> Any:
    """Run a model's file, which may import the files beside it, and return one of its names."""
    (code or ModelCode(file.parent)).activate()
    module_name = f"{file.stem}_model" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(module_name, file)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{file} is not a Python file.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise ConfigError(f"{file.name} defines no {name}.")
    return getattr(module, name)
