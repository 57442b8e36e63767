"""Waits for the program to import torch, and then changes it.

`accelops run --cuda-as` loads this file on its own as each Python starts, so it imports neither torch nor accelops.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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


class _Watcher:
    def __init__(self, backend: str) -> None:
        self.files = _ON_THE_NPU if backend == "npu" else _ON_THE_CPU
        self.unfinished = 0
        self.due: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.files and name != "cupy":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        if module.__name__ == "cupy":
            raise ImportError(
                "accelops run --cuda-as cannot imitate cupy; use the program's path without cupy, or run it on a GPU",
                name="cupy",
            )
        self.unfinished += 1
        try:
            loader.exec_module(module)
        finally:
            self.unfinished -= 1
        self.due += self.files.get(module.__name__, [])
        if self.due and not self.unfinished:
            due, self.due = self.due, []
            for file in due:
                import_module(f"accelops.compat._cuda_as.{file}").install()


class _Loader:
    """The module's own loader, which lets the watcher run the module."""

    def __init__(self, own: Any, watcher: _Watcher) -> None:
        self.own = own
        self.watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.own
        self.watcher.execute(self.own, module)
