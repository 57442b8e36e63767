"""Ascend's NPUs, through torch-npu: the vendor's fused kernels, then Triton's, and then the portable ones."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accelops.extend import Declaration, Plan, Tensors

from ..runtime import _pci
from ..runtime._fused import Fused, package_folder, triton_compiles_for, triton_interprets
from . import _cube, _mx_driving

_DEVICES = Path("/dev")
_A2, _A3 = range(220, 240), range(250, 260)  # These are torch-npu's numbers for the chips.
_OWN = "torch_npu"  # This path has torch-npu's own fused operators.
_NCHW, _NHWC, _ND, _NC1HWC0, _NCDHW = 0, 1, 2, 3, 30
_PLAIN_FORMATS = _NCHW, _NHWC, _ND, _NCDHW  # These store elements as their strides say.


class Npu(Fused):
    name = "npu"
    automatic = True
    looks_up: Sequence[str] = _mx_driving.PATH, _OWN, "triton", "portable"
    has_channels_last = False

    def probe(self) -> str | None:
        owner = torch._C._get_privateuse1_backend_name()
        if owner not in ("privateuseone", "npu"):
            return f"torch's slot for an outside device belongs to {owner!r}"
        if not find_spec("torch_npu"):
            return "torch-npu is not installed; on an Ascend node, install accelops[npu]"
        try:
            self._torch_npu: Any = import_module("torch_npu")
        except Exception as error:  # It raises ImportError, RuntimeError and OSError.
            cause = str(error).strip().partition("\n")[0]
            return f"torch-npu fails to import ({cause}); it needs CANN's set_env.sh, and its own version of CPU torch"
        # Unlike is_available(), this asks the driver rather than the runtime, so a later fork is safe.
        if not self._torch_npu.npu.device_count():
            return "torch-npu sees no NPU"
        if triton_interprets() and triton_compiles_for("ascend"):  # The CPU then does the Triton kernels' work.
            self.execution = "emulated"
        if self.automatic and os.environ.get("ACCELOPS_BACKEND", "").strip() in ("", self.name):
            _mx_driving.register()
        return None

    def lacks(self) -> Mapping[str, str | None]:
        chip = self._torch_npu.npu._backends.get_soc_version()
        paths: dict[str, str | None] = {}
        if chip in _A2:
            paths[_mx_driving.PATH] = None if package_folder(_mx_driving.PATH) else "install mx_driving"
        if chip in _A2 or chip in _A3:  # Later chips call them by names that mx_driving's library also exports.
            paths[_OWN] = None
        if chip in _A2 or chip >= _A3.start:
            paths["triton"] = None if triton_compiles_for("ascend") else "install triton-ascend"
        return {path: remedy for path, remedy in paths.items() if path in self.looks_up}

    def label(self, path: str) -> str:
        return f"vendor_{path}" if path in (_mx_driving.PATH, _OWN) else path

    def can_capture(self, path: str) -> bool:
        """torch-npu compiles its own fused operators as they are called, which it refuses during a capture."""
        return path != _OWN

    def present(self) -> bool:
        return any(_DEVICES.glob("davinci[0-9]*")) or bool(_pci.products(_pci.HUAWEI, _pci.ACCELERATOR))

    def diagnose(self) -> list[str]:
        reason = self.present() and self.probe()
        return [f"this node has an Ascend NPU, but {reason}"] if reason else []

    def devices(self) -> list[torch.device]:
        return [torch.device("npu", index) for index in range(self._torch_npu.npu.device_count())]

    @cached_property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("npu")  # The name exists only once torch-npu is imported.

    @cached_property
    def dtypes(self) -> Sequence[torch.dtype]:  # type: ignore[override]
        if self._torch_npu.npu.is_bf16_supported():
            return torch.float32, torch.float16, torch.bfloat16
        return torch.float32, torch.float16

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._torch_npu.npu.device(device)
        return context

    def describe(self, device: torch.device) -> dict[str, str | None]:
        factors = f"{_cube.of_convolution(self._torch_npu)} in conv, {_cube.of_matmul(self._torch_npu)} in matmul"
        return {
            "device_name": self._torch_npu.npu.get_device_name(device),
            "driver": f"torch-npu {self._torch_npu.__version__}, float32 is multiplied as {factors}",
        }

    def rounds_products(self, device: torch.device) -> bool:
        return _cube.of_matmul(self._torch_npu) != "float32"

    def rounds_factors(self, device: torch.device) -> bool:
        return _cube.of_convolution(self._torch_npu) != "float32" or self.rounds_products(device)

    def saturates(self) -> bool:
        return not self._torch_npu.npu.utils.is_support_inf_nan()

    def widens(self, plan: Plan) -> bool:
        return plan.dtype == torch.bfloat16 and getattr(plan.options, "transposed", False)

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        if not plan.operator.vendor:
            inputs = [None if tensor is None else self._plain(tensor) for tensor in inputs]
        return super().run(plan, inputs)

    def _plain(self, tensor: Tensor) -> Tensor:
        """The kernels take many views, and each view of a private format would convert the whole tensor again."""
        if self._torch_npu.get_npu_format(tensor) in _PLAIN_FORMATS:
            return tensor
        plain: Tensor = self._torch_npu.npu_format_cast(tensor, _NCHW if tensor.dim() == 4 else _ND)
        return plain

    def vendor_bound(
        self, operator: Declaration, name: str, expected: Tensor, dtype: torch.dtype, usual: Tensor
    ) -> Tensor:
        if dtype == torch.float32:
            rounds = self.rounds_products if operator.declares(_mx_driving.PATH) else self.rounds_factors
            tolerance = 2e-3 if rounds(self.device) else 1e-4
            return tolerance * (expected.abs() + expected.square().mean().sqrt())
        # These are no looser than in Ascend's own test of its convolutions.
        tolerance = {"grad_input": 1e-3, "grad_weight": 1e-2}.get(name, 0)
        if tolerance and dtype == torch.float16:
            return torch.minimum(usual, tolerance * expected.abs().clamp(min=1))
        return usual

    def formats(
        self, operator: Declaration, tensors: Sequence[Tensor]
    ) -> dict[str, AbstractContextManager[Sequence[Tensor]]]:
        if not operator.vendor or tensors[0].dtype == torch.bfloat16 or not tensors[0].numel():
            return {}
        with self._allowing_private_formats():  # The Ascend 950 has none, and turns the setting off again.
            numbers = (_NCHW, _NC1HWC0) if self._allows_private_formats() else (_NCHW,)
        return {f"in format {number}: ": self._stored_as(number, tensors) for number in numbers}

    @contextmanager
    def _stored_as(self, number: int, tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        with nullcontext() if number == _NCHW else self._allowing_private_formats():
            cast = partial(self._torch_npu.npu_format_cast, acl_format=number)
            maps = [cast(tensor.contiguous()) for tensor in tensors[:2]]  # These are grad_output and the input.
            if any(self._torch_npu.get_npu_format(tensor) != number for tensor in maps):
                raise RuntimeError(f"torch-npu did not store a tensor in format {number}")
            yield [*maps, *tensors[2:]]

    def _allows_private_formats(self) -> bool:
        return bool(self._torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable")

    @contextmanager
    def _allowing_private_formats(self) -> Iterator[None]:
        """Where they are off, as they are by default from the 910B on, a cast to one does nothing."""
        before = self._allows_private_formats()
        self._torch_npu.npu.config.allow_internal_format = True
        try:
            yield
        finally:
            self._torch_npu.npu.config.allow_internal_format = before
