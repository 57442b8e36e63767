"""The counts that `ci/resources.py` and `ci/instructions.py` take from machine code, where the answer is known."""

import math
import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from samples import OPERATORS, ROOT, as_users_call, drawn, named, needs

from accelops._core import backends

sys.path.append(str(ROOT))
from ci import instructions, resources
from ci.machine import execution, reports, sass, waits

SOURCES = ROOT / "tests/cuda/machine"
with_nvcc = needs("BUILT_CUDA", "cuda-compile")
with_rocm = needs("BUILT_ROCM", "rocm-compile")


def launch_of(*arrays, grid=(1, 1, 1), threads=32):
    arguments = b"".join(struct.pack("P", array.ctypes.data) for array in arrays)
    return SimpleNamespace(grid=grid, block=(threads, 1, 1), arguments=arguments)


def written(code):
    """A program from instructions and labels between semicolons."""
    lines = [each.strip() for each in code.split(";")]
    return sass.parse("\n".join(line if line.endswith(":") else f" /*0*/ {line} ;" for line in lines))


def run_all(program, launch):
    blocks = execution.Blocks(program, launch, range(math.prod(launch.grid)))
    blocks.run()
    return blocks


def stored(blocks, address, count, size):
    """The bytes that the blocks have left in so many elements."""
    memory = blocks.threads.memory
    pages = len(memory.starts)
    cells, rows = memory.cells(address + size * np.arange(count), size)
    assert len(memory.starts) == pages, "the blocks have not touched all of the output"
    return cells[rows].tobytes()


FIRST_LANES = "S2R R0, SR_TID.X; ISETP.LT.AND P0, PT, R0, 0x4, PT"
PATHS = {
    "a guard does not save an instruction": (f"{FIRST_LANES}; @P0 MOV R1, R0; EXIT", 4 + 4),
    "a warp that has left runs no more": (f"{FIRST_LANES}; @!P0 EXIT; NOP; NOP; EXIT", 6 + 3),
    "lanes that part pay for both ways": (
        f"{FIRST_LANES}; BSSY B0, `(c); @P0 BRA `(a); NOP; BRA `(b); a:; NOP; NOP; NOP; b:; BSYNC B0; c:; EXIT",
        (4 + 2 + 3 + 2) + (4 + 2 + 2),
    ),
    "lanes wait for those in code further on": (
        f"{FIRST_LANES}; BSSY B0, `(b); @P0 BRA `(c); a:; BSYNC B0; b:; NOP; EXIT; c:; NOP; BRA `(a)",
        (4 + 2 + 3) + (4 + 3),
    ),
    "a loop lasts as long as its slowest lane": (
        "S2R R0, SR_TID.X; a:; IADD3 R0, R0, -0x1, RZ; ISETP.GT.AND P0, PT, R0, RZ, PT; @P0 BRA `(a); BSYNC B0; EXIT",
        (1 + 31 * 3 + 2) + (1 + 63 * 3 + 2),
    ),
    "a barrier waits for a store further on": (
        f"{FIRST_LANES}; @P0 BRA `(b); a:; BAR.SYNC 0x0; LDS R1, [RZ]; ISETP.NE.AND P1, PT, R1, RZ, PT; @P1 EXIT; "
        "NOP; EXIT; b:; MOV R1, 0x1; STS [RZ], R1; BRA `(a)",
        (3 + 3 + 4) + (3 + 4),
    ),
}


@pytest.mark.parametrize("name", PATHS)
def test_the_count_of_two_warps_is_the_one_by_hand(name):
    code, count = PATHS[name]
    executed = execution.executed(written(code), launch_of(grid=(100, 3, 1), threads=64))
    assert (executed.warp_instructions, executed.per_thread) == (300 * count, count / 2)


def test_a_switch_goes_where_its_table_says():
    code = "S2R R0, SR_TID.X; LOP3.LUT R0, R0, 0x20, RZ, 0xc0, !PT; LDC R0, c[0x2][R0]; BRX R0 -0x40; a:; NOP; b:; EXIT"
    program = written(code)._replace(tables=struct.pack("I28xI", 0x40, 0x50))
    assert execution.executed(program, launch_of(threads=64)).counts.tolist() == [2, 2, 2, 2, 1, 2]


def test_the_sampled_blocks_stand_for_the_grid():
    """Every fourth block, as at the edge of a row of tiles, runs 10 instructions and not 4."""
    code = "S2R R0, SR_CTAID.X; LOP3.LUT P0, RZ, R0, 0x3, RZ, 0xc0, !PT; NOP; @P0 EXIT; " + "NOP; " * 5 + "EXIT"
    assert execution.executed(written(code), launch_of(grid=(1024, 1, 1))).per_thread == pytest.approx(5.5, abs=0.4)


@pytest.mark.parametrize("line", ["TEX R0, R1", "MUFU.TANH R0, R1", "LDG.E R0, [RZ]", "LDS.64 R0, [0x4]"])
def test_what_cannot_be_executed_is_an_error_that_names_it(line):
    with pytest.raises(RuntimeError, match=f"cannot execute `{line.split()[0]} "):
        execution.executed(written(f"{line}; EXIT"), launch_of())


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return resources.device_code("sm_90", SOURCES / "paths.cu", tmp_path_factory.mktemp("machine"))


def compiled(paths, name):
    return sass.parse(sass.listings(paths / "paths.sm_90.cubin")[name])


def results(paths, name, inputs, output, threads):
    blocks = run_all(compiled(paths, name), launch_of(inputs, output, threads=threads))
    assert not output.any(), "a store has reached the process's own memory"
    return np.frombuffer(stored(blocks, output.ctypes.data, output.size, output.itemsize), output.dtype)


@with_nvcc
def test_a_loop_that_depends_on_data_is_counted_from_the_data(paths):
    steps = np.random.default_rng(0).geometric(0.2, (12, 32)).astype(np.int32)
    output = np.zeros(steps.size, np.float32)
    executed = execution.executed(compiled(paths, "repeats"), launch_of(steps, output, grid=(3, 2, 1), threads=64))
    fused = [line.opcode == "FFMA" for line in executed.program.instructions]
    assert executed.counts[fused].sum() == steps.max(1).sum()


@with_nvcc
def test_integer_arithmetic_gives_what_c_says(paths):
    random = np.random.default_rng(0)
    pairs = random.integers(-(2**62), 2**62, (128, 2)) >> random.integers(0, 50, (128, 2)) | 1
    a, b = pairs.T
    low_a, low_b = pairs.astype(np.int32).T
    ones = [each.bit_count() for each in a.astype(np.uint64).tolist()]
    expected = [(a - np.fmod(a, b)) // b, np.fmod(low_a, low_b), a * b, b - 8 * a, a >> (b & 63), pairs.max(1), ones]
    found = results(paths, "integers", pairs, np.zeros(128 * 7, np.int64), threads=128)
    np.testing.assert_array_equal(found.reshape(-1, 7).T, expected)


@with_nvcc
def test_shuffles_and_shared_atomics_lose_nothing(paths):
    values = np.random.default_rng(0).integers(0, 100, 96, np.int32)
    found = results(paths, "sums", values, np.zeros(5, np.float32), threads=96)
    assert found.tolist() == [values.sum(), *np.bincount(values % 4)]


@with_nvcc
def test_lanes_find_their_equals_and_their_greatest(paths):
    found = results(paths, "equals", np.array([-5, -3] * 16, np.int32), np.zeros(64, np.int32), threads=32)
    assert found.tolist() == [0x55555555, ~0x55555555] * 16 + [-3] * 32


@with_nvcc
@pytest.mark.parametrize(("fives", "votes"), [(0, [0, 0]), (1, [1, 0]), (64, [1, 1])])
def test_a_block_votes_at_a_barrier(paths, fives, votes):
    values = np.array([4] * (64 - fives) + [5] * fives, np.int32)
    assert results(paths, "fives", values, np.zeros(2, np.int32), threads=64).tolist() == votes


@with_nvcc
def test_the_matrix_units_multiply(paths):
    matrices = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float16)
    found = results(paths, "product", matrices, np.zeros(256, np.float32), threads=32)
    np.testing.assert_array_equal(found.reshape(16, 16), matrices[0] @ matrices[1] + 1)


@pytest.fixture(scope="module")
def build():
    folder = Path(os.environ["BUILT_CUDA"])
    if not instructions.cubins_in(folder):
        pytest.skip("BUILT_CUDA is not the folder of a build for 9.0")
    return instructions.Build.in_folder(folder)


@with_nvcc
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        *("correlation pwc", "dcnv3 edges", "ms_deform_attn edges", "depthwise_conv2d plain", "dynamic_conv1d causal"),
        *("upfirdn2d plain", "filtered_lrelu plain"),
    ],
)
def test_nvccs_code_stores_what_the_emulator_does(build, case, dtype, monkeypatch):
    name, case = case.split()
    operator = OPERATORS[name]
    case = named(operator, f"{case}-exact")
    backend = backends.KNOWN["cuda-emulated"]
    ran = []
    with backends.using(backend), backend.choosing(), backend.counting(operator) as control:
        monkeypatch.setattr(control, "before_counting", lambda it: ran.append(run_all(build.program(it.kernel), it)))
        with control.counting() as launches:
            output = as_users_call(operator, case)(*drawn(operator, case, dtype, seed=0)[1:])
    assert len(ran) == len(launches)
    found = bytearray(stored(ran[-1], output.data_ptr(), output.numel(), output.itemsize))
    torch.testing.assert_close(torch.frombuffer(found, dtype=dtype), output.flatten(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "registers", "threads", "warps"),
    [
        ("sm_90", 32, 256, 64),
        ("sm_90", 33, 256, 48),  # They are dealt as 40.
        ("sm_90", 64, 512, 32),
        ("sm_90", 65, 512, 16),  # There is room for 28, but not for a second block.
        ("sm_90", 255, 32, 8),
        ("sm_86", 16, 1024, 32),
    ],
)
def test_nvidias_occupancy_is_the_one_by_hand(architecture, registers, threads, warps):
    assert reports.resident_warps(architecture, registers, threads) == warps


@with_nvcc
def test_nvccs_report_has_each_kernels_bounds_and_length(paths):
    kernel = next(each for each in resources.kernels_in(paths) if each.name == "integers")
    assert kernel.instructions == len(compiled(paths, "integers").instructions)
    assert kernel.occupancy == reports.resident_warps("sm_90", kernel.registers, 192) != 64


AMD_WORDS = {"L": "\tglobal_load_dwordx4 v[0:3], v[4:5], off", "l": "\tglobal_load_ushort v0, v[4:5], off"}
AMD_WORDS |= {"S": "\tglobal_store_dword v[4:5], v0, off", "end": "\ts_endpgm"}
AMD_WORDS |= {str(count): f"\ts_waitcnt vmcnt({count})" for count in range(4)}
AMD_WORDS |= {f"{name}:": f".LBB0_{name}:" for name in "ab"} | {f">{name}": f"\ts_branch .LBB0_{name}" for name in "ab"}


@pytest.mark.parametrize(
    ("code", "batches", "serial"),
    [
        ("L L L L 3 2 1 0", "4x16", 0),
        ("L 0 L 0 L 0", "1x16 1x16 1x16", 3),
        ("l 0 l L 0", "1x2 2x16", 0),
        ("S L 1 L 0", "2x16", 0),  # The first wait is for the store.
        ("L S 1 L 0", "1x16 1x16", 2),
        (">b a: 0 end b: L L >a", "2x16", 0),
    ],
)
def test_amds_round_trips_are_the_ones_by_hand(code, batches, serial):
    found = waits.batches("".join(f"{AMD_WORDS[word]}\n" for word in code.split()))
    assert (" ".join(map(str, found)), waits.serial(found)) == (batches, serial)


@with_rocm
def test_serial_loads_and_spilled_sgprs_are_faults_on_gfx942(tmp_path):
    kernels = resources.kernels_in(resources.device_code("gfx942", SOURCES / "faults.cu", tmp_path))
    together, chained, crowded = (list(resources.faults(each)) for each in kernels)
    assert together == []
    assert chained == ["waits for 4 loads one after another"]
    assert crowded == [f"spills {kernels[2].spilled_sgprs} SGPRs and 0 VGPRs"]
    assert kernels[0].occupancy == 8
