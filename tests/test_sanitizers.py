"""The native code under ASan and UBSan. The 64-byte vectors of the AVX-512 build run here too, lowered to AVX2."""

import subprocess

import pytest
from samples import ROOT, python

from accelops_backends.cpu import Cpu
from accelops_backends.native import _build

SANITIZE = "-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
SANITIZE += ("--param=asan-instrumentation-with-call-threshold=0",)  # the same checks, as calls: it compiles sooner
SCRIPT = """
import sys, pathlib, torch
from samples import SMALL_CASES, assert_agrees
from accelops._plan import DTYPES
from accelops_backends.cpu import Cpu

backend = Cpu(pathlib.Path(sys.argv[1]), "baseline")
torch.set_num_threads(3)
cases = [(operator, case) for operator, case in SMALL_CASES if case.exact or case.name.endswith(("g2-d30", "g2-d71"))]
for operator, case in cases:
    for dtype in DTYPES:
        assert_agrees(backend, operator, case, dtype)
print(len(cases), "cases agree")
"""


@pytest.mark.parametrize("vector_bytes", [32, pytest.param(64, marks=pytest.mark.slow)])
def test_no_kernel_strays_or_overflows(vector_bytes):
    instructions = _build.AVX2 if "avx2" in Cpu().runnable else ()
    flags = f"-DACCELOPS_VECTOR_BYTES={vector_bytes}", *instructions, *SANITIZE
    target = _build.cpu_target("baseline", flags)
    (library,) = _build.build([target], ROOT / f"build/sanitized{vector_bytes}")
    runtimes = [
        subprocess.check_output([target.linker[0], f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
    process = python("-c", SCRIPT, library.parent, PYTHONPATH=str(ROOT / "tests"), **environment)
    assert process.returncode == 0, process.stderr[-4000:]
    assert int(process.stdout.split()[0]) > 40
