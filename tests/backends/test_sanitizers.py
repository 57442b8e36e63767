"""The native code under ASan and UBSan: the CPU's, also with AVX-512's vectors, and the GPU's, emulated."""

import subprocess

import pytest
from samples import ROOT, python

from accelops_backends.builder import _build
from accelops_backends.cpu import Cpu
from accelops_backends.emulated import _target

SANITIZE = "-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
SANITIZE += ("--param=asan-instrumentation-with-call-threshold=0",)  # the same checks, as calls: it compiles sooner
START = """
import sys, pathlib, torch
from samples import SMALL_CASES, assert_agrees, plan_of, sample
from accelops._core.definition import DTYPES
from accelops_backends.cpu import Cpu
from accelops_backends.emulated import CudaEmulated

path = pathlib.Path(sys.argv[1])
backend = CudaEmulated(path) if "emulated" in path.name else Cpu(path.parent, "baseline")
"""
EVERY_CASE = """
torch.set_num_threads(3)
cases = [(operator, case) for operator, case in SMALL_CASES if case.exact or case.name.endswith(("g2-d30", "g2-d71"))]
for index, (operator, case) in enumerate(cases):
    for dtype in DTYPES if backend.name == "cpu" else (DTYPES[index % 2], DTYPES[2 + index % 2]):  # an emulator is slow
        assert_agrees(backend, operator, case, dtype)
print(len(cases), "cases agree")
"""
SHORT_INPUT = """
operator = next(operator for operator, _ in SMALL_CASES if operator.name == "correlation")
_, _, inputs = sample(operator)
plan = plan_of(operator, inputs, operator.suite.tiny.case.options)
backend.run(plan, [inputs[0], inputs[1].flatten()[:-2].clone()])
"""


def sanitized(script, target, folder):
    (library,) = _build.build([target], ROOT / "build" / folder)
    runtimes = [
        subprocess.check_output([target.linker[0], f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
    environment["ACCELOPS_CACHE_DIR"] = str(library.parent)  # or the user's own build would be preferred
    return python("-c", START + script, library, PYTHONPATH=str(ROOT / "tests"), **environment)


def assert_clean(target, folder):
    process = sanitized(EVERY_CASE, target, folder)
    assert process.returncode == 0, process.stderr[-4000:]
    assert int(process.stdout.split()[0]) > 40


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_no_cpu_kernel_strays_or_overflows(vector_bytes):
    instructions = _build.AVX2 if "avx2" in Cpu().runnable else ()
    flags = f"-DACCELOPS_VECTOR_BYTES={vector_bytes}", *instructions, *SANITIZE
    assert_clean(_build.cpu_target("baseline", flags), f"sanitized{vector_bytes}")


@pytest.mark.accel("cuda-emulated")
def test_no_gpu_kernel_strays_or_overflows_and_a_read_past_an_input_would_show(backend):
    # A thread's own arrays stand for registers, whose indices the bounds check covers.
    target = _target.target(backend.name, backend.warp, backend.headers, [*SANITIZE, "--param=asan-stack=0"])
    assert_clean(target, "sanitized-emulator")
    assert "AddressSanitizer: heap-buffer-overflow" in sanitized(SHORT_INPUT, target, "sanitized-emulator").stderr
