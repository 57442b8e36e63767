"""A real GPU: choosing the library that fits it, before anything is launched."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import torch

from . import _store
from ._gpu import Gpu
from ._library import Call, Library, first_that_opens
from ._user_library import UserLibrary
from ._user_sources import UserSources

if TYPE_CHECKING:
    from ..builder._build import Target

L = TypeVar("L", bound=Library)


class Hardware(Gpu):
    """An install may hold a library for each major version of the vendor's toolkit, with a manifest beside each."""

    name: str
    vendor: str
    toolkit: str
    runtime: str  # The versions in torch and in the manifests are this part's, which need not be the toolkit's.
    device = torch.device("cuda")  # ROCm's builds of torch call theirs so too.
    automatic = True
    execution = "hardware"

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._libraries: dict[int, Library] = {}

    def toolchain(self) -> ModuleType:
        """Imported late, since ninja is slow to import."""
        raise NotImplementedError

    def torch_runtime(self) -> str | None:
        """The version of the runtime that torch was built with."""
        raise NotImplementedError

    def absence(self) -> str | None:
        """Why a torch that is built for them sees no such GPU here."""
        raise NotImplementedError

    def architecture(self, device: torch.device) -> str:
        raise NotImplementedError

    def misfit(self, runtime: str, architectures: Sequence[str], device: torch.device) -> str | None:
        """Why a library must not even be opened for this device."""
        raise NotImplementedError

    def remedy(self, device: torch.device | None) -> str:
        raise NotImplementedError

    def share_runtime(self) -> None:
        """Make ready what a library binds to when it is opened."""

    @property
    def variants(self) -> str:
        return f"{self.name}[0-9]*"

    def _built(self) -> list[Path]:
        return _store.libraries(self._directory, self.variants)

    def probe(self) -> str | None:
        if not self.torch_runtime():
            return f"torch {torch.__version__} is not a {self.toolkit} build"
        return self.absence() or (None if self._built() else f"this install has no library for it; {self.remedy(None)}")

    def present(self) -> bool:
        """Whether the node has such a GPU, even one that cannot be used."""
        return bool(self.toolchain().present())

    def diagnose(self) -> list[str]:
        if not self.present():
            return []
        if not self.torch_runtime():
            built_for = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "the CPU alone"
            return [
                f"this node has an {self.vendor} GPU, but torch {torch.__version__} is built for {built_for}; "
                f"use an environment with torch's {self.toolkit} build here"
            ]
        if reason := self.probe():
            return [f"this node has an {self.vendor} GPU, but {reason}"]
        if reason := self.driver_trouble():
            return [reason]
        misfits = [reason for device in self.devices() if (reason := self.unfit(device))]
        return misfits or [f"{fault}; {self.remedy(None)}" for fault in _store.faults(self._built())]

    def driver_trouble(self) -> str | None:
        return None if torch.cuda.is_available() else f"torch cannot start the {self.vendor} GPU; check its driver"

    def devices(self) -> list[torch.device]:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]

    def build(self, architectures: Sequence[str]) -> dict[Path, dict[str, object]]:
        from ..builder._cache import described

        return described([self.toolchain().target(architectures)])

    def user_target(self, sources: UserSources, architectures: Sequence[str]) -> "Target":
        """It has the toolkit and the architectures of our own library, but none of our kernels' headers."""
        from ..builder._operator_files import written

        toolchain = self.toolchain()
        own: Target = toolchain.target(architectures)
        generated = written(sources.signature)
        command = [word for word in next(iter(own.compilers.values())) if word not in toolchain.OWN_FLAGS]
        command += [*toolchain.USER_FLAGS, *generated.flags]
        return own._replace(
            library=sources.library_name(Path(own.library).stem.removeprefix("libaccelops_")),
            compilers=dict.fromkeys([*sources.operator.sources, generated.entry], command),
            manifest={**own.manifest, **sources.facts, "any_release": True},  # It needs only the ABI's version.
            digest=generated.entry.parent.name,
        )

    def open_user_library(self, path: Path, device: torch.device) -> UserLibrary:
        return self._open(UserLibrary, torch.device("cuda", _index(device)), path)

    def library(self, device: torch.device) -> Library:
        index = _index(device)
        if index not in self._libraries:
            self._libraries[index] = self._choose(torch.device("cuda", index))
        return self._libraries[index]

    def unfit(self, device: torch.device) -> str | None:
        try:
            self.library(device)
        except RuntimeError as error:
            return str(error)
        return None

    def _choose(self, device: torch.device) -> Library:
        def has_machine_code(path: Path) -> bool:
            with suppress(RuntimeError):  # `_open` reports it.
                return self.architecture(device) in _store.manifest(path)["architectures"]
            return False

        gpu = f"{device}, {torch.cuda.get_device_name(device)} ({self.architecture(device)})"
        paths = sorted(self._built(), key=has_machine_code, reverse=True)
        failure = f"no library of accelops fits {gpu}; {self.remedy(device)}"
        return first_that_opens(paths, partial(self._open, Library, device), failure)

    def _open(self, kind: type[L], device: torch.device, path: Path) -> L:
        """It raises RuntimeError if the library does not fit the device."""
        facts = _store.manifest(path)
        if reason := self.misfit(facts["runtime"], facts["architectures"], device):
            raise RuntimeError(f"{path}: {reason}")
        self.share_runtime()
        library = kind(path)
        call = Call(device=device.index)
        with self.current(device):
            if library.symbols.accelops_fits(ctypes.byref(call)):
                built = f"{self.runtime} {facts['runtime']}"
                raise RuntimeError(f"{path}: it was built with {built}, and the driver says: {call.message.decode()}")
        return library

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device.index)

    def stream(self, device: torch.device) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def describe(self, device: torch.device) -> dict[str, str | None]:
        library = self.library(device)
        return {
            "device_name": torch.cuda.get_device_name(device),
            "driver": self.driver(library.symbols.accelops_driver_version()),
            "isa": self.architecture(device),
            **library.describe(),
        }

    def driver(self, version: int) -> str:
        raise NotImplementedError


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index
