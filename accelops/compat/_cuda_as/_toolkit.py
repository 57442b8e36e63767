"""A folder that passes for CUDA_HOME. Its `nvcc` tells a `setup.py` the version, and compiles nothing."""

import os
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile

from ._device import CUDA_VERSION

_NVCC = f"""#!/bin/sh
case "$*" in
  -V | --version)
    echo "nvcc: a stand-in of accelops run --cuda-as"
    echo "Cuda compilation tools, release {CUDA_VERSION}, V{CUDA_VERSION}.0"
    ;;
  *)
    echo "accelops run --cuda-as cannot imitate nvcc; build with torch.utils.cpp_extension, or on a GPU node" >&2
    exit 1
    ;;
esac
"""


def home() -> Path:
    cache: Path = import_module("accelops_backends.runtime._store").cache_root()  # The backends import accelops.
    folder = cache / f"cuda-as-{CUDA_VERSION}"
    try:
        write(folder / "bin" / "nvcc", _NVCC, mode=0o755)
    except OSError as error:
        raise RuntimeError(f"cannot write in {cache} ({error}); set ACCELOPS_CACHE_DIR to another folder") from error
    return folder


def write(path: Path, text: str, mode: int = 0o644) -> None:
    """Several ranks may write the same file at once, and none may read half of it."""
    if path.exists() and path.read_text(encoding="utf-8") == text:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
    os.chmod(file.name, mode)
    os.replace(file.name, path)
