"""Ships the templates and tables in the package, and prebuilds kernels for FP8GEMM_ARCHS."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ARCHS = os.environ.get("FP8GEMM_ARCHS", "").replace(",", " ").replace(";", " ").split()
PROJECT = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]


class BuildWithData(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "fp8gemm")
        for folder in ("csrc", "dispatch_tables", "prebuilt"):  # An earlier build may have left it.
            shutil.rmtree(package / folder, ignore_errors=True)
        for folder in ("csrc", "dispatch_tables"):
            shutil.copytree(folder, package / folder)
        if ARCHS:
            prebuild(package / "prebuilt")


def prebuild(target: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for arch in ARCHS:
            command = [sys.executable, "-m", "fp8gemm", "build", "--arch", arch]
            variables = {**os.environ, "FP8GEMM_CACHE_DIR": cache}
            subprocess.run(
                [*command, "--grouping", "none,m", "--layers"], env=variables, check=True
            )
        shutil.copytree(cache, target, ignore=shutil.ignore_patterns("*.lock"))
    target.chmod(0o755)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(ARCHS)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """Kernel libraries depend on the platform, but on neither Python nor torch."""
        return "py3", "none", super().get_tag()[2]


setup(
    packages=find_packages(include=["fp8gemm*"]),
    py_modules=["_fp8gemm_plugins"],
    package_data={"fp8gemm": ["py.typed"]},
    setup_requires=PROJECT["dependencies"] if ARCHS else [],
    distclass=MaybeBinary,
    cmdclass={"build_py": BuildWithData, "bdist_wheel": WheelForAnyPython},
)
