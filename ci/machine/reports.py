"""What a kernel needs from a GPU, read from the logs and files that its compiler leaves behind."""

import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import sass, waits

_KINDS = {"ld.global": "load", "st.global": "store", "st.shared": "tile"}
_KINDS |= {"global_load": "load", "global_store": "store", "ds_write": "tile", "ds_store": "tile"}
# The warps that a multiprocessor can hold, by the CUDA programming guide. Those that are not listed hold 48.
_RESIDENT_WARPS = {"sm_70": 64, "sm_75": 32, "sm_80": 64, "sm_90": 64, "sm_100": 64, "sm_103": 64}


class Kernel(NamedTuple):
    architecture: str
    name: str
    registers: int
    occupancy: int  # NVIDIA's warps on a multiprocessor, or AMD's on a SIMD, were there no dynamic shared memory
    instructions: int  # in its code, whether they run or not
    spilled: int  # bytes of each thread's own memory, which also counts arrays that left the registers
    accesses: set[str]
    spilled_sgprs: int = 0  # AMD's compiler moves these to the lanes of a vector register
    spilled_vgprs: int = 0  # and these to accumulation registers, before it turns to memory
    batches: Sequence[waits.Batch] = ()


def demangled(symbols: Sequence[str]) -> list[str]:
    return subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True).splitlines()


def short_name(symbol: str) -> str:
    return re.sub(r"\w+::|^void |run_task<|\s*>\(.*|\s(?=>)", "", demangled([symbol])[0]).strip()


def code_sizes(cubin: Path) -> dict[str, int]:
    """The instructions under each symbol, with the few that pad its end."""
    sections = subprocess.run(["readelf", "-SW", cubin], capture_output=True, text=True, check=True).stdout
    found = re.findall(r" \.text\.(\w+) +PROGBITS +\w+ \w+ (\w+)", sections)
    return {symbol: int(size, 16) // sass.BYTES for symbol, size in found}


def resident_warps(architecture: str, registers: int, threads: int) -> int:
    """Each quarter of a multiprocessor has 512 registers a lane and deals them in eights. Blocks come whole."""
    by_registers = 4 * (512 // (-(-registers // 8) * 8))
    warps = min(by_registers, _RESIDENT_WARPS.get(architecture, 48))
    return warps - warps % -(-threads // 32)


def nvidia(log: str, directory: Path) -> Iterator[Kernel]:
    entries = {}
    for path in directory.glob("*.ptx"):
        architecture = re.findall(r"\.target (\w+)", text := path.read_text())[0]
        for cubin in directory.glob(f"{path.stem}.*cubin"):
            sizes = code_sizes(cubin)
            for symbol, body in re.findall(r"\.entry (\w+)(.*?)^}", text, re.DOTALL | re.MULTILINE):
                entries[architecture, symbol] = body, sizes[symbol]
    report = r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    for symbol, architecture, stack, registers in re.findall(report, log, re.DOTALL):
        body, size = entries[architecture, symbol]
        shapes = re.findall(r"(ld\.global|st\.global|st\.shared)[\w.:]*\.v(\d)\.[a-z](\d+)", body)
        accesses = {f"{_KINDS[kind]}{int(n) * int(bits) // 8}" for kind, n, bits in shapes}
        bound = re.search(r"\.maxntid (\d+)", body)
        occupancy = resident_warps(architecture, int(registers), int(bound[1]) if bound else 32)
        yield Kernel(architecture, short_name(symbol), int(registers), occupancy, size, int(stack), accesses)


def amd(directory: Path) -> Iterator[Kernel]:
    for path in directory.glob("*-amdgcn-*.s"):
        architecture = re.findall(r"gfx\w+", path.name)[0]
        text = path.read_text()
        notes = re.findall(r"\.sgpr_spill_count: +(\d+)\s+\.symbol: +(\w+).*?\.vgpr_spill_count: +(\d+)", text, re.S)
        spills = {symbol: (int(sgprs), int(vgprs)) for sgprs, symbol, vgprs in notes}
        report = r"^(_Z\w+):(.*?); NumVgprs: (\d+).*?; ScratchSize: (\d+).*?; Occupancy: (\d+)"
        for symbol, body, registers, scratch, occupancy in re.findall(report, text, re.DOTALL | re.MULTILINE):
            shapes = re.findall(r"(global_load|global_store|ds_write|ds_store)_(?:dwordx(\d)|b(\d+))", body)
            accesses = {f"{_KINDS[kind]}{4 * int(words) if words else int(bits) // 8}" for kind, words, bits in shapes}
            size = len(re.findall(r"^\t[a-z]", body, re.MULTILINE))
            needs = int(registers), int(occupancy), size, int(scratch), accesses
            batches = waits.batches(body) if architecture.startswith("gfx9") else []
            yield Kernel(architecture, short_name(symbol), *needs, *spills[symbol], batches)
