"""A machine with GPUs, simulated: an nvidia-smi and a torch that answer as the real ones do."""

import os

BANNER = "| NVIDIA-SMI {0}             Driver Version: {0}     CUDA Version: {1}     |"
TORCH = """
import os, types
def get_device_properties(index):
    mask = os.environ["CUDA_VISIBLE_DEVICES"]
    if mask == "GPU-crash":
        os._exit(1)
    major, minor = (7, 0) if mask == "GPU-old" else (8, 9)
    name = f"Card {mask}"
    return types.SimpleNamespace(name=name, total_memory=24 << 30, major=major, minor=minor)
def ones(*shape, device):
    if os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-full":
        raise RuntimeError("CUDA error: out of memory\\nCUDA kernel errors might be reported later")
    return Ones()
class Ones:
    __matmul__ = sum = item = lambda self, *_: self
cuda = types.SimpleNamespace(
    get_device_properties=get_device_properties, get_arch_list=lambda: ["sm_75", "sm_86"]
)
"""


def fake_nvidia_smi(folder, rows=(), driver=("580.65.06", "13.0"), tree="", fails_with=None):
    """Gives a PATH that has it."""
    listing = "\n".join(rows)
    script = f"""case "$1" in
      --query-gpu=*) echo '{listing}' ;;
      -L) echo '{tree}' ;;
      *) echo '{BANNER.format(*driver)}' ;;
    esac"""
    if fails_with:
        script = f'echo "{fails_with}"; exit 9'
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def fake_torch(folder, cuda="13.0", code=TORCH):
    """Gives a PYTHONPATH that has it."""
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text(code)
    version = f"__version__ = '2.13.0'\ncuda = {cuda!r}\nhip = None\n"
    (folder / "torch" / "version.py").write_text(version)
    return str(folder)
