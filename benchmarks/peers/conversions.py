"""The workloads' models in the peers' own formats, converted once and kept."""

import os
import shutil
import subprocess
import sys

from benchmarks.peers import environments, llama_cpp
from benchmarks.workloads import OUTPUT
from celeriac_workers.sources import fetch
from tests.harness import QUIET, ROOT

FORMATS = {
    "ctranslate2": "ctranslate2",
    "onnxruntime": "onnx",
    "openvino": "gguf",
    "llama-server": "gguf",
}
_GGUF_PRECISIONS = ("F16", "Q8_0")


def folder(peer, workload):
    kind = FORMATS[peer]
    converter = llama_cpp.VERSION if kind == "gguf" else environments.version(peer)
    finished = OUTPUT / "converted" / f"{workload.name}-{kind}-{converter}"
    if not finished.exists():
        print(f"Converting {workload.source} into {finished}", flush=True)
        unfinished = finished.with_name("unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        if kind == "gguf":
            _to_gguf(workload.source, unfinished)
        else:
            module = "benchmarks.peers.engines.convert"
            _run(environments.python(peer), "-m", module, kind, workload.name, unfinished)
        unfinished.rename(finished)
    return finished


def _to_gguf(source, destination):
    checkpoint = fetch(source, OUTPUT, "text-generation").path
    script = llama_cpp.sources() / "convert_hf_to_gguf.py"
    for precision in _GGUF_PRECISIONS:
        file = destination / f"{precision}.gguf"
        _run(sys.executable, script, checkpoint, "--outtype", precision.lower(), "--outfile", file)


def _run(*command):
    variables = os.environ | QUIET | environments.VARIABLES
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The conversion failed:\n{done.stderr[-4000:]}")
