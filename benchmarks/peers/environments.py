"""One virtual environment for each peer, from the pins in `requirements/`."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.workloads import OUTPUT
from tests.harness import ROOT

_REQUIREMENTS = Path(__file__).parent / "requirements"
# OpenVINO reports only through the openvino-telemetry package, which its pins leave out.
VARIABLES = {
    "PYTHONPATH": str(ROOT),
    "PYTHONWARNINGS": "ignore",
    "C_FORCE_ROOT": "true",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def python(peer):
    """The interpreter of the peer's environment, which is installed if its pins have changed."""
    folder, pins = OUTPUT / "envs" / peer, _REQUIREMENTS / f"{peer}.txt"
    interpreter, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != pins.read_text():
        print(f"Installing {peer} into {folder}", flush=True)
        venv.create(folder, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", interpreter]
        subprocess.run([*pip, "install", "--quiet", "--no-deps", "-r", pins], check=True)
        _add_model_libraries(folder)
        installed.write_text(pins.read_text())
    return interpreter


def version(peer):
    pins = dict(line.split("==") for line in (_REQUIREMENTS / f"{peer}.txt").read_text().split())
    return pins[peer]


def _add_model_libraries(folder):
    """Put our packages after the peer's own, so that both sides run the very same torch,
    transformers, scikit-learn and NumPy."""
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    ours = sysconfig.get_path("purelib")
    (packages / "models.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
