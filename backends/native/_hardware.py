"""A real GPU: choosing the library that fits it, before anything is launched."""

import ctypes
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from ._gpu import Gpu
from ._library import Call, Library


class Hardware(Gpu):
    """An install may hold a library for each major version of the vendor's toolkit, with a manifest beside each."""

    name: str
    device = torch.device("cuda")  # ROCm's builds of torch call theirs so too
    automatic = True
    execution = "hardware"

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._libraries: dict[int, Library] = {}

    def absence(self) -> str | None:
        """Why torch has no such GPU here."""
        raise NotImplementedError

    def architecture(self, device: torch.device) -> str:
        raise NotImplementedError

    def misfit(self, runtime: str, architectures: Sequence[str], device: torch.device) -> str | None:
        """Why a library must not even be opened for this device."""
        raise NotImplementedError

    def remedy(self, device: torch.device | None) -> str:
        raise NotImplementedError

    def open(self, path: Path, remedy: str) -> Library:
        return Library(path, remedy)

    def _built(self) -> list[Path]:
        return sorted(self._directory.glob(f"libaccelops_{self.name}*.so"), reverse=True)

    def probe(self) -> str | None:
        return self.absence() or (None if self._built() else f"this install has no library for it; {self.remedy(None)}")

    def library(self, device: torch.device) -> Library:
        index = torch.cuda.current_device() if device.index is None else device.index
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
        reasons = []
        for path in self._built():
            try:
                return self._try(path, device)
            except (RuntimeError, OSError, ValueError, KeyError) as error:
                reasons.append(f"{path}: {error}")
        gpu = f"{device}, {torch.cuda.get_device_name(device)} ({self.architecture(device)})"
        raise RuntimeError("\n  ".join([f"no library of accelops fits {gpu}; {self.remedy(device)}", *reasons]))

    def _try(self, path: Path, device: torch.device) -> Library:
        manifest = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
        if reason := self.misfit(manifest["runtime"], manifest["architectures"], device):
            raise RuntimeError(reason)
        library, call = self.open(path, self.remedy(device)), Call(device=device.index)
        with self.current(device):
            if library.symbols.accelops_fits(ctypes.byref(call)):
                raise RuntimeError(
                    f"it was built with {manifest['runtime']}, and the driver says: {call.message.decode()}"
                )
        return library

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device.index)

    def stream(self, device: torch.device) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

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
