"""A cubin's kernels as lists of instructions, from NVIDIA's disassembler."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

BYTES = 16  # of one instruction
_FROM_THE_WHEEL = Path(__file__).resolve().parents[2] / "build/toolchains/nvdisasm/nvidia/cu13/bin/nvdisasm"
_LINE = re.compile(r"^([\w.$]+):$|^\s+/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*(?:\(\*.*)?;", re.MULTILINE)


class Instruction(NamedTuple):
    guard: str  # the predicate of the threads that it affects
    opcode: str
    modifiers: list[str]
    operands: list[str]

    def __str__(self) -> str:
        guard = "" if self.guard == "PT" else f"@{self.guard} "
        return f"{guard}{'.'.join([self.opcode, *self.modifiers])} {', '.join(self.operands)}"


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    tables: bytes  # the compiler's own constants, such as where each case of a `switch` starts


def disassembler() -> str | None:
    return shutil.which(_FROM_THE_WHEEL) or shutil.which("nvdisasm")


def parse(listing: str) -> Program:
    rows = re.findall(r"\.byte\t(.*)", listing)
    program = Program([], {}, bytes(int(byte, 0) for row in rows for byte in row.split(",")))
    for label, guard, name, operands in _LINE.findall(listing):
        if label:
            program.labels[label] = len(program.instructions)
        else:
            opcode, *modifiers = name.split(".")
            words = re.findall(r"[^\s,]+", operands.replace(".reuse", ""))
            program.instructions.append(Instruction(guard or "PT", opcode, modifiers, words))
    return program


@cache
def listings(cubin: Path) -> dict[str, str]:
    """By symbol. Each has the subroutines that its kernel calls, and its tables."""
    if not (tool := disassembler()):
        raise RuntimeError("nvdisasm is missing; run `ci/toolchains cuda-compile`")
    found: dict[str, str] = {}
    for section in subprocess.check_output([tool, cubin], text=True).split("\t.section\t"):
        if named := re.match(r"\.(?:text|nv\.constant2)\.(\w+)", section):
            found[named[1]] = found.get(named[1], "") + section
    return found
