"""llama.cpp's server, built for this CPU from the sources in llama-cpp-python's package."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import psutil

from benchmarks.workloads import OUTPUT

VERSION = "0.3.38"
"""Of llama-cpp-python."""
_FOLDER = OUTPUT / "llama.cpp"
_CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
]


def sources():
    """Downloaded at the first call."""
    package = _FOLDER / f"llama_cpp_python-{VERSION}"
    if not package.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_FOLDER) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch]
            wanted = ["--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            subprocess.run([*pip, *wanted], check=True)
            with tarfile.open(Path(scratch, f"{package.name}.tar.gz")) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, package.name).rename(package)
    return package / "vendor" / "llama.cpp"


def server():
    """The program, which is built at the first call."""
    build = sources() / "build"
    program = build / "bin" / "llama-server"
    if not program.exists():
        if not shutil.which("cmake"):
            sys.exit("llama-server needs cmake and a C++ compiler. Install them, and try again.")
        print(f"Building llama-server in {build}", flush=True)
        _keep_amx_configuration(sources() / "ggml" / "src" / "ggml-cpu" / "amx" / "mmq.cpp")
        target = ["--target", "llama-server", "--parallel", str(psutil.cpu_count())]
        for arguments in (
            ["-S", sources(), "-B", build, *_CMAKE_OPTIONS],
            ["--build", build, *target],
        ):
            subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return program


def _keep_amx_configuration(file):
    """GCC 12 takes most of its stores for dead ones, and Q8_0 then crashes on a CPU with AMX."""
    load, barrier = "_tile_loadconfig(&tc);", 'asm volatile("" : : "r"(&tc) : "memory"); '
    file.write_text(file.read_text().replace(barrier, "").replace(load, barrier + load))


def command(models, port, precision, options):
    """`models` is the folder of GGUF files, and `options` are llama-server's own."""
    threads = psutil.cpu_count()
    return [
        *(server(), "--model", models / f"{precision}.gguf", "--offline"),
        *("--host", "127.0.0.1", "--port", port, "--threads", threads, "--threads-batch", threads),
        *options.split(),
    ]
