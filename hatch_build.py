"""Compiles the CPU kernels for a wheel or an editable install. Without them, both still work."""

import os
import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "celeriac_workers/kernels"
# The libraries use none of Python's C API, so one wheel serves every version.
WHEEL_TAG = "py3-none-linux_x86_64"


class KernelsHook(BuildHookInterface[Any]):
    _staging: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if os.environ.get("CELERIAC_BUILD_KERNELS") == "0":
            return
        package = Path(self.root, "workers", PACKAGE)
        if version == "editable":
            self._compile(package, package)
            return
        self._staging = Path(tempfile.mkdtemp(prefix="celeriac-kernels-"))
        if libraries := self._compile(package, self._staging):
            build_data["force_include"] |= {
                str(file): f"{PACKAGE}/{file.name}" for file in libraries
            }
            build_data.update(pure_python=False, tag=WHEEL_TAG)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._staging:
            shutil.rmtree(self._staging)

    def _compile(self, package: Path, folder: Path) -> list[Path]:
        compiling = runpy.run_path(str(package / "build.py"))
        try:
            return list(compiling["build"](folder))
        except compiling["BuildError"] as error:
            self.app.display_warning(f"The CPU kernels were not built, so torch serves: {error}")
            # Libraries from older sources may have another interface than the code that calls them.
            for library in folder.glob("*.so"):
                library.unlink()
            return []
