"""Waits for the program to import torch, and then changes it.

`accelops run --cuda-as` loads this file as each Python starts, so it imports neither torch nor accelops.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from .._amending import Interceptor

#: For each module, the files here whose `install` runs once it is imported.
_ON_THE_CPU = {
    "torch": ["_tensors", "_runtime", "_amp", "_distributed", "_kernels"],
    "torch.utils.cpp_extension": ["_extensions"],
    "triton": ["_triton"],
    "accelops": [],  # It imports torch, and must have finished before these files can be imported.
}
_ON_THE_NPU = {"torch": ["_npu"], "torch_npu": [], "accelops": []}


def install(backend: str) -> None:
    sys.meta_path.insert(0, _Watcher(backend))


class _Watcher(Interceptor):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.files = _ON_THE_NPU if backend == "npu" else _ON_THE_CPU
        self.unfinished = 0
        self.due: list[str] = []

    def intercepts(self, name: str) -> bool:
        return name in self.files or name == "cupy"

    def execute(self, loader: Any, module: ModuleType, name: str) -> None:
        if name == "cupy":
            raise ImportError(
                "accelops run --cuda-as cannot imitate cupy; use the program's path without cupy, or run it on a GPU",
                name="cupy",
            )
        self.unfinished += 1
        try:
            loader.exec_module(module)
        finally:
            self.unfinished -= 1
        self.due += self.files[name]
        if self.due and not self.unfinished:
            due, self.due = self.due, []
            for file in due:
                import_module(f"accelops.compat._cuda_as.{file}").install()
