"""Compile the CPU kernels into one shared library for each instruction set.

It needs only the standard library, since it also runs while Celeriac is being installed.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
_SOURCES = HERE / "csrc"

_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq"]
INSTRUCTION_SETS = {
    "amx": [*_AVX512, "-mamx-tile", "-mamx-int8"],
    "avx512_vnni": [*_AVX512, "-mavx512vnni"],
    "avx512": _AVX512,
    "avx2": _AVX2,
}
"""Each one's compiler flags, fastest first."""

_FLAGS = ["-std=c++17", "-O3", "-fopenmp", "-shared", "-fPIC", "-fvisibility=hidden"]
_STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]


class BuildError(Exception):
    pass


def is_for_this_platform() -> bool:
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


def build(folder: Path, extra_flags: Sequence[str] = ()) -> list[Path]:
    if not is_for_this_platform():
        raise BuildError(f"they are for x86-64 Linux, not {platform.machine()} {sys.platform}")
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        builds = {it: pool.submit(compile_for, it, folder, extra_flags) for it in INSTRUCTION_SETS}
    # GCC knows AMX from version 11 on. An older one still builds the others.
    if "-mamx" in str(builds["amx"].exception()):
        del builds["amx"]
    return [it.result() for it in builds.values()]


def compile_for(name: str, folder: Path, extra_flags: Sequence[str] = ()) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = [*_FLAGS, *INSTRUCTION_SETS[name], *extra_flags, "-I", str(_SOURCES)]
    # As one unit, since most of the time goes in reading the compiler's header of intrinsics.
    source = "".join(f'#include "{file.name}"\n' for file in sorted(_SOURCES.glob("*.cpp")))
    # Moved into place, since overwriting a library would crash the replicas that have it loaded.
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        built = Path(staging) / f"{name}.so"
        command = [*compiler, *flags, "-x", "c++", "-", "-o", str(built)]
        try:
            subprocess.run(command, input=source, check=True, capture_output=True, text=True)
        except OSError as error:
            raise BuildError(f"the C++ compiler can't be run: {error}") from None
        except subprocess.CalledProcessError as error:
            raise BuildError(f"{compiler[0]} failed:\n{error.stderr}") from None
        return built.replace(folder / built.name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile the CPU kernels.")
    parser.add_argument("folder", nargs="?", type=Path, default=HERE)
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    arguments = parser.parse_args()
    try:
        build(arguments.folder, _STRICT if arguments.strict else ())
    except BuildError as error:
        sys.exit(f"The CPU kernels were not built: {error}")


if __name__ == "__main__":
    main()
