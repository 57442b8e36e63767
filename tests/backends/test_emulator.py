"""The emulators reach every kernel, and catch the faults that GPU code is prone to."""

import ctypes
import json
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
import torch
from samples import OPERATORS, ROOT, assert_agrees_flipped, correlated, named, python

from accelops._core import backends
from accelops.cli._main import main
from accelops.testing._parity import Trial
from accelops_backends.builder import _build
from accelops_backends.emulated import RocmEmulated, _target


def launches(backend):
    report = backend.library(backend.device).symbols.accelops_emulator_launches
    report.restype = ctypes.c_char_p
    return Counter({name: int(count) for count, name in map(str.split, report().decode().splitlines())})


@pytest.mark.accel("*-emulated")
def test_verify_passes_reaches_every_kernel_and_outgrows_every_grid(backend, monkeypatch, tmp_path, capsys):
    library, before, passes = backend.library(backend.device), launches(backend), Counter()

    def launch(*arguments, original=library.launch, **named):
        call = original(*arguments, **named)
        passes[call.message] = max(passes[call.message], call.passes)
        return call

    monkeypatch.setattr(library, "launch", launch)
    choices = []

    def run(trial, *arguments, original=Trial.run):
        with backend.choosing() as met:
            outcome = original(trial, *arguments)
        choices.extend((trial, name) for name in met)
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(Trial, "run", run)
        code = main(["verify", "--backend", backend.name, "--json", str(tmp_path / "report.json")])
    assert code == 0, capsys.readouterr().out
    for trial, name in choices:
        assert_agrees_flipped(backend, trial, name)
    assert len(before) > 70
    assert not set(before) - set(launches(backend) - before), "no parity case reaches these kernels"
    assert not [name for name, most in passes.items() if most < 2], "no grid of these had a second row"

    (facts,) = json.loads((tmp_path / "report.json").read_text())["backends"]
    assert (facts["name"], facts["device"], facts["execution"]) == (backend.name, "cpu", "emulated")
    assert f"backend {backend.name} on cpu (emulated, no GPU" in capsys.readouterr().out
    assert main(["verify", "--backend", backend.name, "--require", "accelerator"]) == 2


# Each is a change to the real source, which runs only while PLANTED names it; then a case, and what it must report.
FAULTS = {
    "missing barrier": (
        ("correlation_tiles.h", "if (channel) __syncthreads();", "if (channel && !PLANTED) __syncthreads();"),
        ("correlation", "pwc", r"output\[.*\] is"),
    ),
    "divergent barrier": (
        ("correlation_tiles.h", "const bool overlaps", "if (PLANTED && threadIdx.x == 5) return; const bool overlaps"),
        ("correlation", "ragged", "only some threads of a block reached a barrier"),
    ),
    "divergent shuffle": (
        ("bilinear.h", "const auto sums =", "if (PLANTED && !slot.live) return; const auto sums ="),
        ("dcnv3", "edges", "only some lanes of a warp reached a shuffle"),
    ),
    "missing atomic": (
        ("bilinear_tiles.h", "add_atomically(sums,", "PLANTED ? void(*sums += values[0]) : add_atomically(sums,"),
        ("dcnv3", "plain", "two threads wrote to one address of global memory without an atomic"),
    ),
    "warp of 32": (
        ("block.h", "lesser(team, kWarp)", "lesser(team, PLANTED ? 32 : kWarp)"),
        ("depthwise_conv2d", "rectangular", r"grad_weight\[.*\] is"),
    ),
    "overrun of an output": (
        ("launch.h", "item < items", "item < items + PLANTED"),
        ("correlation", "window", "a kernel wrote outside its output"),
    ),
    "overrun of shared memory": (
        ("correlation.cu", "tasks, Kernel::kBytes)", "tasks, Kernel::kBytes >> PLANTED)"),
        ("correlation", "pwc", "past the end of the block's shared memory"),
    ),
    "unwritten shared memory": (
        ("correlation_staging.h", "item = fresh_thread()", "item = fresh_thread() + PLANTED"),
        ("correlation", "pwc", r"output\[.*\] is nan"),
    ),
    "misaligned vector load": (
        ("correlation_maps.h", "return lowest.x &", "return PLANTED ? 0 : lowest.x &"),
        ("correlation", "aligned-rows-odd-shift", "a 16-byte access is misaligned"),
    ),
    "one row of the grid": (
        ("launch.h", "(task < job.tasks)", "(task < (PLANTED ? gridDim.x : job.tasks))"),
        ("correlation", "many-tiles", r"output\[.*\] is nan"),
    ),
    "block too large": (
        ("launch.h", "dim3(threads)", "dim3(PLANTED ? 1025 : threads)"),
        ("correlation", "ragged", "more than 1024"),
    ),
    "grid too large": (
        ("launch.h", "grid(unsigned(width),", "grid(PLANTED ? 1u << 30 : unsigned(width),"),
        ("correlation", "ragged", "a grid has no blocks, or too many"),
    ),
    "too much shared memory": (
        ("launch.h", "arguments, tile_bytes,", "arguments, PLANTED ? 65537 : tile_bytes,"),
        ("correlation", "ragged", "too much shared memory"),
    ),
}

WRONG_FRAGMENT = "matrix_units.h", "sums = {d.x, d.y,", "sums = {PLANTED ? d.y : d.x, PLANTED ? d.x : d.y,"
CHANGES = [*(change for change, _ in FAULTS.values()), WRONG_FRAGMENT]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    for folder in "csrc_common", "csrc_cuda", "csrc_hip", "csrc_emulator":
        shutil.copytree(ROOT / folder, root / folder)
    for number, (name, old, new) in enumerate(CHANGES, 1):
        (path,) = list((root / "csrc_hip").glob(name)) or (root / "csrc_cuda").rglob(name)
        text = path.read_text()
        assert text.count(old) == 1, f"{name} no longer has one {old!r}"
        path.write_text(text.replace(old, new.replace("PLANTED", f"(planted == {number})")))
    with (root / "csrc_emulator/emulator.h").open("a") as header:
        header.write('inline __attribute__((visibility("default"), used)) int planted;')
    target = _target.target("planted", RocmEmulated.warp, RocmEmulated.headers, root=root)
    compilers = {source: [*command, "-O0"] for source, command in target.compilers.items()}  # the quickest build
    return RocmEmulated(*_build.build([target._replace(compilers=compilers)], root / "build"))


@pytest.mark.accel("rocm-emulated")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(backend, planted, fault):
    name, case, symptom = FAULTS[fault][1]
    trial = Trial(OPERATORS[name], named(OPERATORS[name], case), torch.float32, 0)
    switch = ctypes.c_int.in_dll(planted.library(planted.device).symbols, "planted")
    switch.value = 0
    assert trial.run(planted, planted.device)[0].status == "pass"
    switch.value = 1 + list(FAULTS).index(fault)
    result, _ = trial.run(planted, planted.device)
    assert result.status != "pass"
    assert re.search(symptom, result.message), result.message


@pytest.fixture
def wrong_units(planted):
    """A backend that has not yet met its matrix units, in which two of a fragment's sums have changed places."""
    library = planted.library(planted.device)
    ctypes.c_int.in_dll(library.symbols, "planted").value = 1 + CHANGES.index(WRONG_FRAGMENT)
    return RocmEmulated(library.path)


@pytest.mark.accel("rocm-emulated")
def test_wrong_matrix_units_get_one_warning_and_no_call(backend, wrong_units, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT")
    expected = correlated(backends.find("reference")).results
    with pytest.warns(RuntimeWarning, match="matrix units' correlation in torch.float16 differs") as warned:
        runs = [correlated(wrong_units), correlated(wrong_units), correlated(wrong_units, dtype=torch.bfloat16)]
    assert len(warned) == 1
    for run in runs:
        assert run.kernels == ["correlation_tiles", "correlation_backward_tiles"]
        torch.testing.assert_close(run.results, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.accel("rocm-emulated")
def test_wrong_matrix_units_fail_strict_mode_and_verify(backend, wrong_units, monkeypatch, command):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"ACCELOPS_STRICT forbids .* differs from the plain kernel"):
            correlated(wrong_units)
    monkeypatch.delenv("ACCELOPS_STRICT")
    with pytest.warns(RuntimeWarning, match="runs a slower kernel"):
        correlated(wrong_units)
    monkeypatch.setitem(backends.AVAILABLE, backend.name, wrong_units)
    selection = "--op", "correlation", "--case", "ragged", "--dtype", "float16"
    assert command("verify", "--backend", backend.name, *selection)[0] == 1


def test_no_emulator_is_built_unless_it_is_named(tmp_path):
    script = "from accelops.cli._main import main; assert main(['doctor']) == main(['verify', '--case', 'ragged']) == 0"
    process = python("-c", script, ACCELOPS_CACHE_DIR=str(tmp_path))
    assert process.returncode == 0, process.stderr
    assert not os.listdir(tmp_path)


@pytest.mark.accel("cuda-emulated")
def test_division_by_multiplying_is_exact_over_the_whole_range(backend, tmp_path):
    """No parity case is large enough for the high bits."""
    (source := tmp_path / "divide.cpp").write_text(
        """
#include <random>
#include "divisor.h"
template <class I> bool exact() {
  std::mt19937_64 random;
  const auto draw = [&] { return I(random() >> (65 - 8 * sizeof(I)) >> random() % (8 * sizeof(I) - 1)); };
  for (int i = 0; i < 1000000; ++i) {
    const I divisor = std::max<I>(draw(), 1);
    const I multiple = (i % 2 ? draw() : std::numeric_limits<I>::max()) / divisor * divisor;
    for (const I whole : {draw(), multiple, std::max<I>(multiple - 1, 0)}) {
      I rest = whole;
      if (accelops::Divisor<I>(divisor).peel(rest) != whole % divisor || rest != whole / divisor) return false;
    }
  }
  return true;
}
int main() { return !(exact<int>() && exact<int64_t>()); }
"""
    )
    folders = _build.includes("csrc_emulator", "csrc_cuda/include")
    subprocess.run(
        ["c++", "-std=c++17", "-O1", "-DEMULATED_WARP=32", *folders, source, "-o", tmp_path / "divide"], check=True
    )
    assert subprocess.run([tmp_path / "divide"], check=False).returncode == 0
