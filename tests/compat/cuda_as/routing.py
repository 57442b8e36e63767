"""Builds extensions in each of torch's ways, with a recorder in place of the emulator's compiler."""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from setuptools import setup
from torch.utils import cpp_extension

from accelops_backends.emulated import _extension

folder, backend = Path(sys.argv[1]), sys.argv[2]
os.chdir(folder)
sys.path.insert(0, str(folder))
builds = []


def build(name, sources, backend, verbose=False, **options):
    builds.append({"name": name, "backend": backend, "texts": [Path(each).read_text() for each in sources], **options})
    (library := folder / f"{name}.library").write_text(f"PyInit_{name}")
    return library


def load(name, library, is_python_module=True, checks=None):
    module = ModuleType(name)
    module.__file__ = str(library)
    return module


_extension.build, _extension.load = build, load
Path("kernel.cu").write_text("the kernel")
Path("package").mkdir()

assert cpp_extension.load("loaded", "kernel.cu", extra_cuda_cflags=["-DA"]).__file__.endswith("loaded.library")
assert (builds[-1]["backend"], builds[-1]["extra_cuda_cflags"]) == (backend, ["-DA"])

cpp_extension.load_inline("inline", "int f();", "int f() { return 1; }", functions="f", build_directory=folder)
host, device = builds[-1]["texts"]
assert 'm.def("f", torch::wrap_pybind_function(f), "f");' in host
assert device.endswith("#include <cuda_runtime.h>\nint f() { return 1; }")

assert torch.cuda.is_available()
for nvcc in "nvcc", f"{cpp_extension.CUDA_HOME}/bin/nvcc":
    assert f"release {torch.version.cuda}," in subprocess.check_output([nvcc, "-V"], text=True)
assert "--cuda-as" in subprocess.run(["nvcc", "kernel.cu"], capture_output=True, text=True).stderr


def build_in_place():
    flags = {"cxx": ["-g"], "nvcc": ["-Iinclude"]}
    extension = cpp_extension.CUDAExtension(
        "package._C", ["kernel.cu"], define_macros=[("B", 1)], extra_compile_args=flags
    )
    commands = {"build_ext": cpp_extension.BuildExtension.with_options(use_ninja=False)}
    setup(
        name="package", packages=[], ext_modules=[extension], cmdclass=commands, script_args=["-q", "build_ext", "-i"]
    )


build_in_place()
assert (builds[-1]["name"], builds[-1]["extra_cflags"]) == ("_C", ["-DB=1", "-g"])
assert builds[-1]["extra_cuda_cflags"] == ["-DB=1", f"-I{folder / 'include'}"]
assert os.listdir("package") == ["_C.py"]
count = len(builds)
assert __import__("package._C")._C.__file__.endswith("_C.library")
assert len(builds) == count

Path("_C.library").unlink()  # The cache has lost it.
torch.ops.load_library("package/_C.py")
assert len(builds) == count + 1

Path("package/_C.so").touch()
with pytest.raises(RuntimeError, match=r"_C\.so would hide"):
    build_in_place()
Path("package/_C.so").unlink()
Path("package/_C.py").rename("stub")
Path("package/_C.py").write_text("the_programs = 'own'")
with pytest.raises(RuntimeError, match=r"would overwrite .*_C\.py"):
    build_in_place()
Path("stub").replace("package/_C.py")
print("routed")
