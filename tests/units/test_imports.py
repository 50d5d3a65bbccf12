"""What each process leaves unloaded."""

import subprocess
import sys

import pytest

from celeriac._manifest import Manifest
from celeriac.errors import ConfigError
from celeriac_workers.replica.loader import load_model


@pytest.mark.parametrize(
    "module",
    [
        "celeriac_api.server",
        "celeriac_workers.bridge.pool",
        "celeriac_workers.keeper.main",
        "celeriac_workers.pipelines.replica",
    ],
)
def test_a_process_that_holds_no_model_imports_no_framework(module):
    code = f"import sys, {module}; print(*{{'torch', 'transformers', 'numpy'}} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_a_missing_extra_gets_the_install_line(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "celeriac_workers.runtimes.onnx", raising=False)

    with pytest.raises(ConfigError, match=r"needs onnxruntime.*pip install '\.\[onnx\]'"):
        load_model(Manifest(runtime="onnx", source="model.onnx"), tmp_path, "cpu")
