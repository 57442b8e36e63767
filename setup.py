"""Builds the native libraries. They know nothing of torch or Python, so one wheel serves every version of both."""

import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildNative(build_ext):
    def run(self) -> None:
        from backends.builder._install import install

        in_place = self.inplace or self.editable_mode
        install(ROOT / "backends" if in_place else Path(self.build_lib, "accelops_backends"), ROOT / "build/native")


class BuildAfresh(build_py):
    """A source that an earlier build left behind would make the libraries look as if built from other sources."""

    def run(self) -> None:
        for copied in Path(self.build_lib, "accelops_backends").glob("csrc_*"):
            shutil.rmtree(copied)
        super().run()


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def packages() -> list[str]:
    """`backends` is installed as `accelops_backends`, with the native sources inside it."""
    python = find_packages(ROOT, include=["accelops", "accelops.*", "backends", "backends.*"])
    installed = [name if name.startswith("accelops") else f"accelops_{name}" for name in python]
    sources = [f"accelops_backends.{path.name}" for path in ROOT.glob("csrc_*")]
    return [*installed, "accelops.compat._site", "pytest_accelops", *sources]


setup(
    packages=packages(),
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildAfresh, "build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
