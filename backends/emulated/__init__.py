"""The GPU kernels and their launch code, unchanged, on CPU tensors. They show what is right, never how fast."""

import os
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accelops.extend import Declaration, Plan, Tensors

from ..runtime import _store
from ..runtime._gpu import Gpu
from ..runtime._library import Call, Library
from ..runtime._user_library import UserLibrary
from ..runtime._user_sources import UserSources
from ._control import Control

if TYPE_CHECKING:
    from ..builder._build import Target

_DEVICE = threading.RLock()  # An emulator runs one launch at a time.


class _Poisoning(Library):
    """Outputs and workspace start as NaN, so that what a kernel leaves unwritten shows."""

    def workspace(self, size: int, device: torch.device) -> Tensor:
        return super().workspace(size, device).fill_(255)

    def launch(self, plan: Plan, tensors: Tensors, *arguments: Any, **named: Any) -> Call:
        for output in tensors[len(plan.inputs) :]:
            if output is not None and output.is_floating_point():
                output.fill_(torch.nan)
        return super().launch(plan, tensors, *arguments, **named)

    @cached_property
    def control(self) -> Control:
        return Control(self.path)


class _Watched(_Poisoning, UserLibrary):
    """A user's kernels may touch the call's tensors and its workspaces, and not a byte beside them."""

    def workspace(self, size: int, device: torch.device) -> Tensor:
        workspace = super().workspace(size, device)
        self.control.allow(workspace.data_ptr(), size)
        return workspace

    def launch(self, plan: Plan, tensors: Tensors, *arguments: Any, **named: Any) -> Call:
        try:
            for tensor in tensors:
                if tensor is not None:
                    self.control.allow(tensor.data_ptr(), tensor.nbytes)
            return super().launch(plan, tensors, *arguments, **named)
        finally:
            self.control.forget()


class _Emulated(Gpu):
    name: str
    warp: int
    headers: str  # This is the folder of the vendor's own headers, among the sources.
    device = torch.device("cpu")
    automatic = False
    execution = "emulated"

    def __init__(self, library: Path | None = None) -> None:
        super().__init__()
        self._path = library
        self._library: Library | None = None

    def probe(self) -> str | None:
        """It needs no compiler for an operator whose package has its library, so a build says if that is missing."""
        if platform.machine() not in ("x86_64", "aarch64"):
            return f"the emulator runs on x86-64 and aarch64, not on {platform.machine()}"
        return None

    def library(self, device: torch.device) -> Library:
        with _DEVICE:
            if self._library is None:
                self._library = _Poisoning(self._path or next(iter(self.build([]))))
            return self._library

    def build(self, architectures: Sequence[str]) -> dict[Path, dict[str, object]]:
        from ..builder._cache import described  # ninja is slow to import.
        from ._target import target

        self._refuse(architectures)
        return described([target(self.name, self.warp, self.headers)])

    def _refuse(self, architectures: Sequence[str]) -> None:
        if architectures:
            raise ValueError(f"{self.name} is built for this node; leave out --arch")

    @property
    def variants(self) -> str:
        return self.name

    def user_target(self, sources: UserSources, architectures: Sequence[str]) -> "Target":
        from ..builder._operator_files import written
        from ._target import user_target

        self._refuse(architectures)
        generated = written(sources.signature)
        files = [*sources.operator.sources, generated.entry]
        target = user_target(sources.library_name(self.name), files, self.warp, flags=generated.flags)
        facts = {"emulator": _builder(), "avx2": any("-mavx2" in command for command in target.compilers.values())}
        return target._replace(
            manifest={**target.manifest, **sources.facts, **facts}, digest=generated.entry.parent.name
        )

    def open_user_library(self, path: Path, device: torch.device) -> UserLibrary:
        facts = _store.manifest(path)
        if facts["emulator"] != _builder():
            raise RuntimeError(f"{path} was built for the emulator of another accelops")
        if facts["avx2"] and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            raise RuntimeError(f"{path} was built for a processor with AVX2")
        return _Watched(path)

    @contextmanager
    def checking(self, operator: Declaration, device: torch.device) -> Iterator[None]:
        """A user's kernels get the strict checks, unless the environment names a level."""
        if not operator.sources:
            if "::" not in operator.name:
                self.library(device)
            with super().checking(operator, device):
                yield
            return
        control = self._control(operator)
        control.checks(None if os.environ.get("ACCELOPS_EMULATOR_CHECKS") else "strict")
        try:
            yield
        finally:
            control.checks(None)

    @contextmanager
    def counting(self, operator: Declaration) -> Iterator[Control]:
        """Inside it, the operator runs on a library whose launches this control can count."""
        if operator.sources:
            yield self._control(operator)
            return
        usual, self._library = self._library, self._counting_library
        try:
            yield self._counting_library.control
        finally:
            self._library = usual

    @cached_property
    def _counting_library(self) -> _Poisoning:
        from ..builder._cache import cached  # ninja is slow to import.
        from ._target import counting_target

        return _Poisoning(*cached([counting_target(self.name, self.warp, self.headers)]))

    def _control(self, operator: Declaration) -> Control:
        library = self.user_library(operator, self.device)
        assert isinstance(library, _Watched)
        return library.control

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        return _DEVICE

    def stream(self, device: torch.device) -> int:
        return 0

    def describe(self, device: torch.device) -> dict[str, str | None]:
        """It names our own library only once that is loaded, since a user's operator runs without it."""
        library = self._library.describe() if self._library else {}
        return {"device_name": f"no GPU: warps of {self.warp} fibers", **library}


@cache
def _builder() -> str:
    """It names the Python that has rewritten and compiled a library's sources."""
    files = [Path(__file__).with_name(name) for name in ("_source.py", "_translation.py", "_target.py")]
    return _store.digest(files)[:16]


class CudaEmulated(_Emulated):
    name, warp, headers = "cuda-emulated", 32, "csrc_cuda/nvidia"


class RocmEmulated(_Emulated):
    name, warp, headers = "rocm-emulated", 64, "csrc_hip"
