"""The operators' "triton" kernels, on whichever device this node's Triton compiles for."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from importlib import import_module

import torch

from accelops.extend import Backend

from ..cuda import Cuda
from ..npu import Npu
from ..rocm import Rocm
from ..runtime import _pci
from ..runtime._fused import Fused, package_folder, triton_compiles_for, triton_interprets


class Triton(Fused):
    """This is a node with no device for it. The subclasses have one."""

    name = "triton"
    looks_up = "triton", "portable"

    def probe(self) -> str | None:
        return "torch sees no GPU and no NPU; TRITON_INTERPRET=1 runs the kernels slowly on the CPU"

    def lacks(self) -> Mapping[str, str | None]:
        return {"triton": None}


class Interpreted(Triton):
    execution = "emulated"

    def probe(self) -> str | None:
        return None if package_folder("triton") else "Triton is not installed; install triton"

    def describe(self, device: torch.device) -> dict[str, str | None]:
        return {"device_name": "Triton's interpreter", "driver": _version()}


class OnGpu(Triton):
    spare = True

    def __init__(self, kind: str, target: str, distribution: str) -> None:
        super().__init__()
        self.device = torch.device(kind)
        self._module = torch.get_device_module(kind)
        self._target = target
        self._distribution = distribution

    def probe(self) -> str | None:
        if triton_compiles_for(self._target):
            return None
        return f"for fused kernels that need no build, install the {self._distribution} that goes with your torch"

    @cached_property
    def dtypes(self) -> Sequence[torch.dtype]:  # type: ignore[override]
        has_float64 = getattr(self._module.get_device_properties(self.device), "has_fp64", True)  # Intel's may not.
        return [dtype for dtype in Backend.dtypes if has_float64 or dtype != torch.float64]

    def devices(self) -> list[torch.device]:
        return [torch.device(self.device.type, index) for index in range(self._module.device_count())]

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._module.device(device.index)
        return context

    def describe(self, device: torch.device) -> dict[str, str | None]:
        return {"device_name": self._module.get_device_name(device), "driver": _version()}


class OnNpu(Npu):
    """As `npu`, without the vendor's fused kernels."""

    name = Triton.name
    looks_up = Triton.looks_up
    automatic = False
    spare = True

    def probe(self) -> str | None:
        return super().probe() or (None if triton_compiles_for("ascend") else "install triton-ascend")

    def present(self) -> bool:
        """`npu` says what is wrong with the hardware."""
        return False


def _version() -> str:
    try:
        return f"Triton {import_module('triton').__version__}"
    except Exception as error:
        raise RuntimeError(f"Triton fails to import: {type(error).__name__}: {error}") from error


def choose() -> Backend:
    """Like a probe, this starts no device and does not import Triton."""
    if triton_interprets():
        return Interpreted()
    if torch.version.cuda and not Cuda().absence():
        return OnGpu(kind="cuda", target="nvidia", distribution="triton")
    if torch.version.hip and not Rocm().absence():
        return OnGpu(kind="cuda", target="amd", distribution="Triton for ROCm")
    if torch.version.xpu and _pci.products(_pci.INTEL, _pci.DISPLAY):
        return OnGpu(kind="xpu", target="intel", distribution="Triton for XPU")
    return Triton() if Npu().probe() else OnNpu()
