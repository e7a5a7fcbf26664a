"""Compiles the C++ core. `CXX`, `CXXFLAGS` and `LDFLAGS` are honoured."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import pybind11
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def compile_core(source: Path, target: Path) -> None:
    if sys.platform != "linux":
        raise RuntimeError("hf-numa calls the Linux kernel, so it builds only on Linux.")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"hf-numa needs a C++17 compiler, and {compiler[0]} is absent. Install g++ or set CXX."
        )
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden", "-s"]
    flags += ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    flags += shlex.split(os.environ.get("CXXFLAGS", ""))
    linker_flags = shlex.split(os.environ.get("LDFLAGS", ""))
    subprocess.run([*compiler, *flags, str(source), *linker_flags, "-o", str(target)], check=True)


class CoreBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "src", "hf_numa")
        name = "_core" + sysconfig.get_config_var("EXT_SUFFIX")
        if version == "editable":
            compile_core(package / "_core.cpp", package / name)
            return
        self._scratch = tempfile.TemporaryDirectory()
        target = Path(self._scratch.name, name)
        compile_core(package / "_core.cpp", target)
        build_data["force_include"][str(target)] = f"hf_numa/{name}"
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._scratch.cleanup()
