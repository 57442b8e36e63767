"""Compiling linalg for the CPU with MLIR's tools, and putting the checks of memory.c into it on the way."""

import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_BUFFERIZE = [
    "--convert-elementwise-to-linalg",
    "--convert-tensor-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops=true",
    "--canonicalize",
    "--buffer-loop-hoisting",
]
_LOWER = [
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--arith-expand=include-bf16=true",
    "--canonicalize",
    "--convert-scf-to-cf",
    "--finalize-memref-to-llvm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
    "--canonicalize",
    "--cse",
]
_SLICE = (
    r"(subview|extract_slice) %\w+\[(?P<starts>.*?)\] \[(?P<sizes>.*?)\] .* : "
    r"\w+<(?P<extents>[\dx]+)x[a-z]+(?P<bits>\d+)(?P<is_buffer>>)?"
)


def build_memory(library: Path) -> None:
    _tool("cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("memory.c"), "-o", library)


def build_kernel(linalg: str, memory: Path, library: Path) -> None:
    """Of MLIR's tools only the runner makes machine code, and it insists on running some function."""
    code = library.with_suffix(".o")
    flags = "-e", "nothing", "--entry-point-result=void", "--dump-object-file", f"--object-filename={code}"
    _tool("mlir-cpu-runner-19", "--O0", f"--shared-libs={memory}", *flags, text=_lowered(linalg))
    _tool("cc", "-shared", "-Wl,-z,notext", code, memory, "-lm", "-o", library)
    code.unlink()


def _lowered(linalg: str) -> str:
    """The kernel in MLIR's LLVM dialect, on the memory of memory.c."""
    checks = [f"func.func private @{name}(index, index, index)" for name in ("check_slice", "note_padding")]
    linalg = _rewritten(linalg, _checked_slice, *checks)
    buffered = _tool("mlir-opt-19", *_BUFFERIZE, text=linalg)
    # As loops, the copies have loads and stores that can be checked.
    copies = r"memref\.copy (\S+), (\S+) : (memref<.*>) to (memref<.*>)"
    buffered = re.sub(copies, r"linalg.copy ins(\1 : \3) outs(\2 : \4)", buffered)
    lowered = _tool("mlir-opt-19", *_LOWER, text=buffered).replace("@malloc(", "@take_buffer(")
    reach = "llvm.func @reach(!llvm.ptr, i64, i64) -> !llvm.ptr"
    return _rewritten(lowered, _checked_access, reach, "llvm.func @nothing() { llvm.return }")


def _rewritten(module: str, rewrite: Callable[[str, int], Iterator[str]], *functions: str) -> str:
    """With the lines that `rewrite` makes of each line and its number, and with further functions."""
    *lines, closing_brace = module.strip().splitlines()
    rewritten = [each for number, line in enumerate(lines) for each in rewrite(line, number)]
    return "\n".join([*rewritten, *functions, closing_brace])


def _checked_slice(line: str, number: int) -> Iterator[str]:
    """A slice of a tile first goes to memory.c, along each axis. Any other line stays as it is."""
    if found := re.search(_SLICE, line):
        starts, sizes, extents = found["starts"].split(", "), found["sizes"].split(", "), found["extents"].split("x")
        for axis, bounds in enumerate(zip(starts, sizes, extents, strict=True)):
            yield from _call("check_slice", bounds, f"{number}_{axis}")
        if found["is_buffer"] and "subview" in line:
            yield from _call("note_padding", (starts[-1], sizes[-1], str(int(found["bits"]) // 8)), str(number))
    yield line


def _call(function: str, values: Sequence[str], label: str) -> Iterator[str]:
    """Each of the three values is a name or a number."""
    names = [value if "%" in value else f"%{function}{label}_{place}" for place, value in enumerate(values)]
    for name, value in zip(names, values, strict=True):
        if name != value:
            yield f"{name} = arith.constant {value} : index"
    yield f"func.call @{function}({', '.join(names)}) : (index, index, index) -> ()"


def _checked_access(line: str, number: int) -> Iterator[str]:
    """A load or a store takes its address from `reach`. Any other line stays as it is."""
    if not re.search(r"llvm\.(load|store) ", line):
        yield line
        return
    (address,) = re.findall(r"(%\w+)(?: \{.*\})? :", line)
    (bits,) = re.findall(r"\b(?:i|f|bf)(\d+)\b", line.rpartition(" : ")[2])
    yield f"%bytes{number} = llvm.mlir.constant({-(-int(bits) // 8)} : i64) : i64"
    yield f"%writes{number} = llvm.mlir.constant({int('llvm.store' in line)} : i64) : i64"
    operands = f"{address}, %bytes{number}, %writes{number}"
    yield f"%real{number} = llvm.call @reach({operands}) : (!llvm.ptr, i64, i64) -> !llvm.ptr"
    yield re.sub(rf"{address}\b", f"%real{number}", line)


def _tool(*command: str | Path, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:1500]}")
    return done.stdout
