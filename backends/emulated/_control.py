"""The emulator's runtime in one built library, as Python sees it."""

import ctypes
import warnings
from collections import Counter
from pathlib import Path

LEVELS = "basic", "strict", "all"


def _warn(message: bytes) -> None:
    remedy = "Hardware may tolerate this. ACCELOPS_EMULATOR_CHECKS=strict makes it an error."
    warnings.warn(f"{message.decode(errors='replace')}\n  {remedy}", RuntimeWarning, stacklevel=2)


_WARN = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_warn)


class Control:
    def __init__(self, path: Path) -> None:
        self._symbols = ctypes.CDLL(str(path))
        self._symbols.accelops_emulator_launches.restype = ctypes.c_char_p
        self._symbols.accelops_emulator_allow.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._symbols.accelops_emulator_set_warn(_WARN)

    def launches(self) -> Counter[str]:
        """How often each kernel has run, under the name that its launch gives it."""
        counts: Counter[str] = Counter()
        for line in self._symbols.accelops_emulator_launches().decode(errors="replace").splitlines():
            count, _, name = line.partition(" ")
            counts[name] += int(count)
        return +counts

    def checks(self, level: str | None) -> None:
        """None leaves the level to ACCELOPS_EMULATOR_CHECKS."""
        if level not in (None, *LEVELS):
            raise ValueError(f"checks is {level!r}; pass one of {', '.join(map(repr, LEVELS))}")
        self._symbols.accelops_emulator_set_checks(-1 if level is None else LEVELS.index(level))

    def allow(self, address: int, size: int) -> None:
        """Kernels may touch this memory until the next `forget`."""
        self._symbols.accelops_emulator_allow(address, size)

    def forget(self) -> None:
        self._symbols.accelops_emulator_forget()
