"""Running the linalg that triton-ascend makes of a launch on the CPU, with every load and store checked."""

import ctypes
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import Tensor
from triton.compiler import CompiledKernel

from .launches import Launch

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
# The compiler leaves the start of a row to the padding of a copy, of which an NPU has this much.
_MOST_PADDING_BYTES = 32
_SCALARS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class Stray(ctypes.Structure):
    _fields_ = (("tensor", ctypes.c_int64), ("offset", ctypes.c_int64), ("writes", ctypes.c_int64))


class Processor:
    """It runs a launch's programs one after another."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.functions: dict[str, Callable[..., None]] = {}
        self.library = folder.absolute() / "memory.so"
        _tool("cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("memory.c"), "-o", self.library)
        self.memory = ctypes.CDLL(str(self.library))
        self.memory.lend.argtypes = ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
        self.memory.lend.restype = ctypes.c_int64
        self.stray = Stray.in_dll(self.memory, "stray")
        self.bad_slices = ctypes.c_int64.in_dll(self.memory, "bad_slices")
        self.most_padding = ctypes.c_int64.in_dll(self.memory, "most_padding")

    def run(self, launch: Launch, kernel: CompiledKernel) -> None:
        function = self._function(launch.kernel.__name__, kernel)
        constants = {key if isinstance(key, str) else launch.kernel.arg_names[key] for key in kernel.src.constants}
        types = {name: kind for name, kind in kernel.src.signature.items() if name not in constants}
        given = launch.kernel.signature.bind_partial(**launch.arguments)
        given.apply_defaults()
        tensors = [name for name, kind in types.items() if kind.startswith("*")]
        arguments = [*_memref(0), *_memref(0)]  # Every kernel starts with a lock and a workspace, which these lack.
        for name, kind in types.items():
            value = given.arguments[name]
            if name in tensors:
                arguments += _memref(self.memory.lend(1 + tensors.index(name), value.data_ptr(), _span_bytes(value)))
            else:
                arguments.append(_SCALARS[kind](value))
        self.stray.tensor = self.bad_slices.value = self.most_padding.value = 0
        for program in range(launch.programs):
            self.memory.free_buffers()
            function(*arguments, launch.programs, 1, 1, program, 0, 0)
            if fault := self._fault(tensors, launch):
                raise IndexError(f"program {program} of {launch.kernel.__name__} {fault}")

    def _fault(self, tensors: list[str], launch: Launch) -> str | None:
        if self.bad_slices.value:
            return "takes a slice that is not in its tile"
        if self.most_padding.value > _MOST_PADDING_BYTES:
            return f"masks the first {self.most_padding.value} bytes of a row, which an NPU's copy cannot skip"
        if not self.stray.tensor:
            return None
        action = "writes" if self.stray.writes else "reads"
        if not 1 <= self.stray.tensor <= len(tensors):
            return f"{action} far from every tensor"
        name = tensors[self.stray.tensor - 1]
        tensor = launch.arguments[name]
        place, span = self.stray.offset // tensor.itemsize, _span_bytes(tensor) // tensor.itemsize
        return f"{action} element {place} of `{name}`, which has {span}"

    def _function(self, name: str, kernel: CompiledKernel) -> Callable[..., None]:
        linalg = re.sub(r" \{tt\.[^}]*\}", "", kernel.asm["ttadapter"])  # Many kernels differ only in these hints.
        if linalg not in self.functions:
            stem = self.folder.absolute() / f"{name}-{kernel.hash[:8]}"
            stem.with_suffix(".ttadapter").write_text(kernel.asm["ttadapter"])
            library, code = stem.with_suffix(".so"), stem.with_suffix(".o")
            # This is the one tool of the package that makes machine code, and it insists on running something.
            flags = "-e", "nothing", "--entry-point-result=void", "--dump-object-file", f"--object-filename={code}"
            _tool("mlir-cpu-runner-19", "--O0", f"--shared-libs={self.library}", *flags, text=_lowered(linalg))
            _tool("cc", "-shared", "-Wl,-z,notext", code, self.library, "-lm", "-o", library)
            self.functions[linalg] = ctypes.CDLL(str(library))[name]
            code.unlink()
            library.unlink()
        return self.functions[linalg]


def _memref(address: int) -> list[ctypes.c_int64]:
    """Its two pointers, its offset, its size and its stride. The kernel casts it to another shape before any use."""
    return [ctypes.c_int64(field) for field in (address, address, 0, 0, 1)]


def _span_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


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
