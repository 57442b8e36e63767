"""The registers and memory of a few blocks of one launch. Each value is an array with an element for each thread."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import numpy as np
from numpy import ndarray as Array

WARP = 32
WORD = 0xFFFFFFFF
SHARED_WINDOW = 0xFFFF0000  # the high word of a generic address in shared memory, which no address of the host's has
SHARED_BYTES = 228 * 1024
LOCAL_BYTES = 4096
_PARAMETERS = 0x210  # where sm_90 has them in the bank of constants
_PAGE = 4096


class Launch(Protocol):
    """As the emulator records it. The pointers among its arguments are this process's own."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: bytes


class Memory:
    def __init__(self, size: int = 0) -> None:
        self.bytes = np.zeros(size, np.uint8)

    def places(self, addresses: Array) -> Array:
        return addresses

    def cells(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """The memory as rows of `size` bytes, and the row of each address."""
        if (addresses & size - 1).any():
            raise ValueError(f"an address is not a multiple of {size}")
        rows = self.places(addresses) // size
        return self.bytes.view(f"u{min(size, 4)}").reshape(-1, max(size // 4, 1)), rows


class ProcessMemory(Memory):
    """Copies of this process's pages, each made at its first use, so that a store changes no tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.starts: dict[int, int] = {}

    def _start(self, page: int) -> int:
        if page not in self.starts:
            start = self.starts[page] = len(self.starts) * _PAGE
            if start == len(self.bytes):
                self.bytes = np.pad(self.bytes, (0, start + _PAGE))
            with open("/proc/self/mem", "rb", buffering=0) as file:  # A wild address is then an error, and no crash.
                file.seek(page * _PAGE)
                file.readinto(self.bytes[start : start + _PAGE])
        return self.starts[page]

    def places(self, addresses: Array) -> Array:
        pages, which = np.unique(addresses // _PAGE, return_inverse=True)
        return np.array([self._start(page) for page in pages.tolist()])[which] + addresses % _PAGE


@cache
def _parts(operand: str) -> tuple[str, str]:
    """The signs that change an operand's value, and the rest without its suffix. A number keeps its own sign."""
    named = re.match(r"([-~!|]*)(U?[RP][\dZT]+|SRZ|c\[.*\])", operand)
    return (named[1], named[2]) if named else ("", operand)


@cache
def after(operand: str, steps: int = 1) -> str:
    """The register or constant that holds a later word of this one's value."""
    name = _parts(operand)[1]
    if name.startswith("c["):
        return f"{name[:-1]}+{4 * steps}]"
    return re.sub(r"\d+", lambda number: str(int(number[0]) + steps), name)


def is_number(operand: str) -> bool:
    return not re.search("[RPc]", operand.partition("0x")[0])


def is_predicate(operand: str) -> bool:
    return operand.lstrip("!U").startswith("P")


def number(operand: str) -> float:
    return float(operand.replace("QNAN", "NAN"))


class Threads:
    def __init__(self, launch: Launch, blocks: Sequence[int], tables: bytes) -> None:
        size = math.prod(launch.block)
        self.per_block = -(-size // WARP) * WARP
        self.index = np.arange(len(blocks) * self.per_block)
        self.block, thread = np.divmod(self.index, self.per_block)
        self.lane = thread % WARP
        self.alive = thread < size
        self.active = self.alive.copy()  # those that the present instruction affects
        self.all_active = True  # of those alive

        self.shared = Memory(len(blocks) * SHARED_BYTES)
        self.local = Memory(len(self.index) * LOCAL_BYTES)
        self.memory = ProcessMemory()
        sizes = struct.pack("6I16xI", *launch.block, *launch.grid, LOCAL_BYTES)  # The last is the top of the stack.
        banks = {"c[0x0]": sizes.ljust(_PARAMETERS, b"\0") + launch.arguments, "c[0x2]": tables}
        self.banks = {name: np.frombuffer(bank + bytes(8), np.uint8) for name, bank in banks.items()}

        self.registers: dict[str, Array] = defaultdict(lambda: np.zeros(1, np.uint32))
        self.predicates: dict[str, Array] = defaultdict(lambda: np.zeros(1, bool))
        self.predicates["PT"] = self.predicates["UPT"] = np.ones(1, bool)
        special = {"LANEID": self.lane, "LTMASK": (1 << self.lane) - 1, "CgaCtaId": 0, "SWINHI": SHARED_WINDOW}
        for name, flat, shape in (
            ("TID", thread % size, launch.block),
            ("CTAID", np.take(blocks, self.block), launch.grid),
        ):
            special |= zip((f"{name}.{axis}" for axis in "XYZ"), np.unravel_index(flat, shape, "F"), strict=True)
        self.special = {f"SR_{name}": np.array(value, np.uint32, ndmin=1) for name, value in special.items()}

    def each(self, value: Array) -> Array:
        """What all threads share is kept once, as that is quicker. This gives it to each."""
        return np.broadcast_to(value, self.index.shape)

    def by_warp(self, value: Array) -> Array:
        return self.each(value).reshape(-1, WARP)

    def predicate(self, operand: str) -> Array:
        signs, name = _parts(operand)
        value = self.signed(name) < 0 if operand.endswith(".SIGN") else self.predicates[name]
        return ~value if signs else value

    def constant(self, operand: str, size: int = 4) -> Array:
        bank = self.banks[operand[: operand.rindex("[")]]
        offsets = np.minimum(self.address(operand), len(bank) - size)  # An idle thread may hold any index.
        return bank[offsets[:, None] + np.arange(size)].view(f"u{size}")[:, 0]

    def bits(self, operand: str) -> Array:
        """Before its signs."""
        name = _parts(operand)[1]
        if name[0] == "c":
            return self.constant(name)
        if name[0] in "-0123456789":
            return np.array([int(name, 0) & WORD], np.uint32)
        return self.special[name] if name.startswith("SR_") else self.registers[name]

    def with_signs(self, operand: str, value: Array) -> Array:
        """The adder negates by inverting and adding one, so the negative of zero carries."""
        signs = _parts(operand)[0]
        return (value ^ WORD) + (signs == "-") if signs else value

    def unsigned(self, operand: str) -> Array:
        return self.with_signs(operand, self.bits(operand).astype(np.int64))

    def signed(self, operand: str) -> Array:
        return self.unsigned(operand).astype(np.int32).astype(np.int64)

    def wide(self, operand: str) -> Array:
        value = self.bits(operand).astype(np.uint64) | self.bits(after(operand)).astype(np.uint64) << 32
        return {"": value, "~": ~value, "-": -value}[operand[0] if operand[0] in "-~" else ""]

    def real(self, operand: str, size: int = 4) -> Array:
        if is_number(operand):
            return np.array([number(operand)], f"f{size}")
        signs, name = _parts(operand)
        value = (self.wide(name) if size == 8 else self.bits(name)).view(f"f{size}")
        value = abs(value) if "|" in signs else value
        return -value if "-" in signs else value

    def address(self, operand: str) -> Array:
        """Of `desc[UR4][R2.64+0x10]`, `[R2+UR5]` and the like."""
        total = np.zeros(1, np.int64)
        for term in operand[operand.rindex("[") + 1 : -1].split("+"):
            if is_number(term):
                total = total + int(term, 0)
            else:
                total = total + (self.wide(term).view(np.int64) if term.endswith(".64") else self.unsigned(term))
        return total

    def write(self, name: str, value: Array) -> None:
        """A predicate takes truths, and a register takes the low word of an integer or the bits of a float32."""
        if name[-1] in "ZT":
            return
        file = self.predicates if is_predicate(name) else self.registers
        if file is self.registers:
            value = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32, copy=False)
        file[name] = value if self.all_active else np.where(self.active, value, file[name])

    def write_wide(self, name: str, value: Array) -> None:
        self.write(name, value.view(np.uint64))
        self.write(after(name), value.view(np.uint64) >> 32)
