"""Each step of `python -m ci.fused` passes a sound kernel, and fails on the faults that triton_faults.py plants."""

import os
import re
import subprocess
import sys

import pytest
from samples import ROOT, needs

pytestmark = needs("BUILT_TRITON", "triton")


@pytest.fixture
def check(tmp_path):
    """It gives what was printed, and the faults of each planted operator that has any."""

    def run(step, *planted):
        command = [sys.executable, "-m", "ci.fused", "--load", "triton_faults", "--step", step, "--out", tmp_path]
        command += ["--op", *(f"planted::{name}" for name in planted), "--case", "ragged", "--dtype", "float32"]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/backends")}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        faults = {}
        for name, fault in re.findall(r"^FAULT \w+ planted::(\w+)/(.*)", done.stdout, re.MULTILINE):
            faults[name] = f"{faults.get(name, '')}{fault}\n"
        assert done.returncode == 1, done.stdout + done.stderr
        assert set(faults) == set(planted) - {"sound"}, done.stdout + done.stderr
        return done.stdout, faults

    return run


@pytest.mark.parametrize(("target", "planted"), [("sm_90", "large_tile"), ("gfx942", "huge_tile")])
def test_a_spill_fails(check, target, planted):
    printed, faults = check(target, "sound", planted)
    assert re.search(r"sound/ragged float32 forward: pick-\w+ registers=[1-9]\d* spilled_bytes=0 ", printed)
    assert re.search(r"forward: pick spills [1-9]\d* bytes", faults[planted])


def test_a_kernel_must_fit_the_unified_buffer_at_the_first_try(check):
    printed, faults = check("hivm", "sound", "large_tile", "no_room_for_two_buffers", "declined")
    used = int(re.search(r"forward: pick-\w+ buffer_bytes=(\d+)", printed)[1])
    tile = 16 * 32 * 4
    assert tile <= used < 4 * tile
    assert "ub overflow" in faults["large_tile"]
    assert "second try" in faults["no_room_for_two_buffers"]
    assert "forward launches no kernel" in faults["declined"]


def test_the_linalg_shows_dropped_masks_stray_accesses_and_wrong_numbers(check):
    expected = {
        "masked_gather": "program 2 of pick reads element -32 of `table`",
        "masked_scatter": "program 0 of add_back reads element -32 of `sums`",
        "long_store": f"program 2 of pick writes element {37 * 32} of `out`",
        "crossed_bounds": "program 2 of pick takes a slice that is not in its tile",
        "late_start": "program 0 of pick masks the first 48 bytes of a row",
        "declined": "launches no kernel",
        "unzeroed_tail": "grad_table[0, ",
        "half_precision": "times its tolerance",
    }
    printed, faults = check("linalg", "sound", *expected)
    assert "planted::sound/ragged float32: pass" in printed
    for name, message in expected.items():
        assert message in faults[name]
