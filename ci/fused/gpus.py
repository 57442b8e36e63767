"""What a Triton kernel needs of a GPU, read from its binary."""

import re
import subprocess
import tempfile
from collections.abc import Iterator

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
_SHARED_BYTES = {"cuda": 227 * 1024, "hip": 64 * 1024}  # One block can have this much on each of the two.


def figures(kernel: CompiledKernel) -> dict[str, int]:
    own = _nvidia(kernel.asm["cubin"]) if kernel.metadata.target.backend == "cuda" else _amd(kernel.asm["amdgcn"])
    return own | {"shared_bytes": kernel.metadata.shared}


def faults(kernel: CompiledKernel, needs: dict[str, int]) -> Iterator[str]:
    for name, count in needs.items():
        if name.startswith("spilled_") and count:
            yield f"spills {count} {name.removeprefix('spilled_')}"
    if needs["shared_bytes"] > (most := _SHARED_BYTES[kernel.metadata.target.backend]):
        yield f"needs {needs['shared_bytes']} bytes of shared memory, and a block has {most}"


def _nvidia(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return {"registers": _largest(r"REG:(\d+)", usage), "spilled_bytes": _largest(r"STACK:(\d+)", usage)}


def _amd(assembly: str) -> dict[str, int]:
    notes = {
        "registers": "vgpr_count",
        "spilled_bytes": "private_segment_fixed_size",
        "spilled_sgprs": "sgpr_spill_count",
        "spilled_vgprs": "vgpr_spill_count",
    }
    return {name: _largest(rf"\.{note}: +(\d+)", assembly) for name, note in notes.items()}


def _largest(pattern: str, text: str) -> int:
    return max(int(number) for number in re.findall(pattern, text))
