"""The emulator's runtime in one built library, as Python sees it."""

import ctypes
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ._counts import Counts, Launch


class _Counted(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("arguments", ctypes.c_void_p),
        ("argument_bytes", ctypes.c_size_t),
        ("counts", ctypes.POINTER(ctypes.c_uint64)),
    )

    def launch(self) -> Launch:
        return Launch(
            kernel=self.kernel.decode(errors="replace"),
            grid=tuple(self.grid),
            block=tuple(self.block),
            shared_bytes=self.shared_bytes,
            arguments=ctypes.string_at(self.arguments, self.argument_bytes),
            counts=Counts(*self.counts[: len(Counts._fields)]) if self.counts else Counts(),
        )


def _warn(message: bytes) -> None:
    remedy = "Hardware may tolerate this. ACCELOPS_EMULATOR_CHECKS=strict makes it an error."
    warnings.warn(f"{message.decode(errors='replace')}\n  {remedy}", RuntimeWarning, stacklevel=2)


_WARN = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_warn)
_Count = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Control:
    def __init__(self, path: Path) -> None:
        self._symbols = ctypes.CDLL(str(path))
        self._symbols.accelops_emulator_launches.restype = ctypes.c_char_p
        self._symbols.accelops_emulator_allow.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._symbols.accelops_emulator_set_count.restype = ctypes.c_bool
        self._symbols.accelops_emulator_set_warn(_WARN)
        self._counting = threading.Lock()
        #: It gets each counted launch just before that runs, while the memory that it reads is as it will find it.
        self.before_counting: Callable[[Launch], None] = lambda launch: None

    def launches(self) -> Counter[str]:
        """How often each kernel has run, under the name that its launch gives it."""
        counts: Counter[str] = Counter()
        for line in self._symbols.accelops_emulator_launches().decode(errors="replace").splitlines():
            count, _, name = line.partition(" ")
            counts[name] += int(count)
        return +counts

    @contextmanager
    def counting(self, multiprocessors: int | None = None) -> Iterator[list[Launch]]:
        """A list that gains each launch, with its counts. The device may claim to have so many multiprocessors."""
        if multiprocessors is not None and not (isinstance(multiprocessors, int) and 0 < multiprocessors <= 4096):
            raise ValueError(f"multiprocessors is {multiprocessors!r}; pass a whole number from 1 to 4096")
        launches: list[Launch] = []

        def count(address: int) -> None:
            counted = _Counted.from_address(address)
            (launches.append if counted.counts else self.before_counting)(counted.launch())

        callback = _Count(count)
        if not self._counting.acquire(blocking=False):
            raise RuntimeError("this library's launches are being counted already; end that count first")
        try:
            if not self._symbols.accelops_emulator_set_count(callback, multiprocessors or 0):
                raise RuntimeError("these kernels were built by Clang, which splits a vector's access; set CXX=g++")
            yield launches
        finally:
            self._symbols.accelops_emulator_set_count(None, 0)
            self._counting.release()

    def checks(self, level: str | None) -> None:
        """None leaves the level to ACCELOPS_EMULATOR_CHECKS."""
        self._symbols.accelops_emulator_set_checks(level and level.encode())

    def allow(self, address: int, size: int) -> None:
        """Kernels may touch this memory until the next `forget`."""
        self._symbols.accelops_emulator_allow(address, size)

    def forget(self) -> None:
        self._symbols.accelops_emulator_forget()
