"""Each way of installing gets the CPU kernels where it can, and works without them elsewhere.

A one-line source stands in for the kernels', which take long to compile. `test_readme.py` builds a
wheel with the real ones.
"""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from celeriac_workers.kernels.build import INSTRUCTION_SETS
from tests.harness import ROOT

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)

KERNELS = Path("workers/celeriac_workers/kernels")
LIBRARIES = {f"{name}.so" for name in INSTRUCTION_SETS}
ELF = b"\x7fELF"
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
BUILD = [sys.executable, "-m", "build", "--no-isolation"]


@pytest.fixture
def tree(tmp_path):
    """A checkout with stale libraries in it, and no .gitignore to hide them."""
    tree = tmp_path / "tree"
    left_out = shutil.ignore_patterns("__pycache__", "*.so", "csrc")
    for name in ("api", "cli", "core", "migrations", "scripts", "workers"):
        shutil.copytree(ROOT / name, tree / name, ignore=left_out)
    for name in ("Makefile", "README.md", "hatch_build.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tree)
    for name in ("avx2.so", "retired.so"):
        (tree / KERNELS / name).write_bytes(b"stale")
        os.utime(tree / KERNELS / name, (1, 1))
    (tree / KERNELS / "csrc").mkdir()
    (tree / KERNELS / "csrc" / "one.cpp").write_text("int one() { return 1; }\n")
    return tree


def run(*command, cwd, **variables):
    environment = os.environ | {"MAKEFLAGS": ""} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def wheel_in(folder):
    """Its tag, and how each of its libraries begins."""
    (file,) = folder.glob("*.whl")
    with zipfile.ZipFile(file) as wheel:
        assert "celeriac_workers/kernels/library.py" in wheel.namelist()
        libraries = {
            name.removeprefix("celeriac_workers/kernels/"): wheel.read(name)[: len(ELF)]
            for name in wheel.namelist()
            if name.endswith(".so")
        }
    return file.stem.split("-", 2)[2], libraries


def built_in(tree):
    return {file.name for file in (tree / KERNELS).glob("*.so") if file.read_bytes()[:4] == ELF}


WITH_KERNELS = ("py3-none-linux_x86_64", dict.fromkeys(LIBRARIES, ELF))


def test_an_sdist_holds_no_library_and_gives_a_wheel_with_fresh_ones(tree):
    run(*BUILD, cwd=tree)

    assert ".so\n" not in run("tar", "tf", *(tree / "dist").glob("*.tar.gz"), cwd=tree)
    assert wheel_in(tree / "dist") == WITH_KERNELS
    assert not built_in(tree)


def test_a_git_url_gets_the_kernels(tree, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        run(*git, *command, cwd=tree)

    run(*PIP, "wheel", *OFFLINE, f"git+{tree.as_uri()}", cwd=tmp_path)

    assert wheel_in(tmp_path) == WITH_KERNELS


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"CXX": "no-such-compiler"}, "compiler can't be run"),
        ({"CXX": "c++ --no-such-flag"}, "no-such-flag"),
        ({"CELERIAC_BUILD_KERNELS": "0"}, "Successfully built"),
    ],
)
def test_a_wheel_without_kernels_is_pure_python(tree, variables, said):
    log = run(*BUILD, "--wheel", cwd=tree, **variables)

    assert wheel_in(tree / "dist") == ("py3-none-any", {})
    assert said in log


def test_an_editable_install_compiles_in_place_or_leaves_no_stale_library(tree):
    build = [sys.executable, "-c", "from hatchling.build import build_editable as b; b('dist')"]

    run(*build, cwd=tree)
    assert built_in(tree) == LIBRARIES

    run(*build, cwd=tree, CXX="false")
    assert not list((tree / KERNELS).glob("*.so"))


def test_make_follows_the_sources_and_goes_on_without_a_compiler(tree):
    make = ["make", "kernels", f"PYTHON={sys.executable}"]

    run(*make, cwd=tree)
    run(*make, cwd=tree, CXX="false")
    assert built_in(tree) == LIBRARIES

    edited_at = (tree / KERNELS / "avx2.so").stat().st_mtime + 1
    os.utime(tree / KERNELS / "csrc" / "one.cpp", (edited_at, edited_at))
    assert "kernels were not built" in run(*make, cwd=tree, CXX="false")
    assert not list((tree / KERNELS).glob("*.so"))
