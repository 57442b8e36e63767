"""Torch's headers as an emulated extension reads them: a few of them amended, and all of them precompiled."""

import re
import sys
import sysconfig
from functools import cache
from pathlib import Path

import torch

TORCH = Path(torch.__file__).parent

# What is precompiled. A file of kernels seldom needs the C++ frontend and pybind11, which double its time.
TENSORS = "ATen/ATen.h", "ATen/AccumulateType.h", "ATen/OpMathType.h", "torch/library.h", "torch/types.h"
EVERYTHING = (*TENSORS, "torch/extension.h")

# `csrc_emulator/torch/emulated/storages.h` defines these.
_HOOKS = """
namespace emulator {
inline void announce(const c10::TensorImpl& tensor);
inline void expect_dtype(c10::ScalarType found, c10::ScalarType expected);
}
"""
_TYPED_POINTER = r"""\g<0> {
  emulator::expect_dtype(scalar_type(), c10::CppTypeToScalarType<std::remove_cv_t<T>>::value);
  return static_cast<\1>(\2());
}"""
_AMENDMENTS = {
    # Every pointer into a tensor, an accessor's too, comes from these members. The emulator must hear of each.
    "ATen/core/TensorBase.h": {
        r"(?<=\n)(?=namespace at \{)": _HOOKS,
        r"return this->unsafeGetTensorImpl\(\)->(mutable_)?data\(\);": r"emulator::announce(*impl_); \g<0>",
        r"(?<=\n) *(\S.*\*) *(\w*data_ptr)\(\) const(?=;)": _TYPED_POINTER,
    },
    # `x.type().is_cuda()` becomes `x.type().is_cpu()`, which torch lacks.
    "ATen/core/DeprecatedTypeProperties.h": {
        r"bool is_cuda\(\) const": r"bool is_cpu() const { return device_type() == kCPU; } \g<0>",
    },
}


def _conversions() -> dict[str, dict[str, str]]:
    """Torch declares these only to nvcc. `csrc_emulator/torch/emulated/kernel_prelude.h` defines them."""
    folder = "torch/headeronly/util" if (TORCH / "include/torch/headeronly/util/BFloat16.h").exists() else "c10/util"
    types = ("Half", "__half", ""), ("BFloat16", "__nv_bfloat16", "explicit")
    return {
        f"{folder}/{torchs}.h": {
            r"(?<=\n)(?=namespace c10 \{)": f"struct {cudas}; ",
            rf"struct alignas\(2\) {torchs} \{{": (
                rf"\g<0> {torchs}(const {cudas}&); {explicit} operator {cudas}() const;"
            ),
        }
        for torchs, cudas, explicit in types
    }


def amended(*, kernels: bool) -> dict[str, str]:
    """The text of each header that takes the place of torch's own. Its lines keep their numbers."""
    texts = {}
    for name, amendments in (_AMENDMENTS | _conversions() if kernels else _AMENDMENTS).items():
        text = (TORCH / "include" / name).read_text(encoding="utf-8")
        for pattern, replacement in amendments.items():
            text, count = re.subn(pattern, replacement.replace("\n", " "), text)
            if not count:
                raise RuntimeError(f"the emulator does not know {name} of torch {torch.__version__}; update accelops")
        texts[name] = text
    return texts


@cache
def standard() -> int:
    """The C++ standard that this torch builds extensions with. Importing the module that knows takes a second."""
    text = (TORCH / "utils/cpp_extension.py").read_text(encoding="utf-8")
    return min(map(int, re.findall(r"-std=c\+\+(\d\d)", text)), default=20)


def flags() -> list[str]:
    """They find torch and Python, and choose torch's own ABI."""
    folders = [TORCH / "include", TORCH / "include/torch/csrc/api/include", Path(sysconfig.get_path("include"))]
    if not (TORCH / "include/pybind11").is_dir():  # In conda it is a package of its own.
        folders += [TORCH.parent / "pybind11/include", Path(sys.prefix, "include")]
    found = [f"-isystem{folder}" for folder in folders]
    found += ["-DTORCH_API_INCLUDE_EXTENSION_H", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    for name in "PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI":
        if value := getattr(torch._C, f"_{name}", None):
            found.append(f'-D{name}="{value}"')
    return found
