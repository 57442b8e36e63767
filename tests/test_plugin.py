"""The pytest plugin, in other people's runs."""

import pytest
import torch
from samples import Altered, python

from accelops import _backend

TESTS = """
import accelops, pytest, torch

def test_both(accel_device, accel_dtype, request):
    assert torch.ones(1, device=accel_device, dtype=accel_dtype).dtype == accel_dtype
    assert request.node.name == f"test_both[{accelops.backend().name}-{str(accel_dtype)[6:]}]"

def test_device(accel_device):
    assert accel_device == accelops.backend().device

def test_dtype(accel_dtype):
    assert accel_dtype.is_floating_point

@pytest.mark.accel("port*", dtypes=[torch.float16])
def test_narrow(accel_device, accel_dtype):
    assert (accelops.backend().name, accel_dtype) == ("portable", torch.float16)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setattr(_backend, "REQUESTED", None)
    monkeypatch.setattr(_backend, "AVAILABLE", {name: _backend.find(name) for name in ("cpu", "portable")})
    monkeypatch.setattr(_backend, "UNAVAILABLE", {"rocm": "torch is not a ROCm build"})
    monkeypatch.setattr(_backend, "KNOWN", {})
    pytester.makepyfile(TESTS)
    return lambda *arguments: pytester.runpytest_inprocess("-rs", "--strict-markers", *arguments)


def test_the_fixtures_cover_what_the_node_has_and_the_options_select(run, pytester):
    run().assert_outcomes(passed=4 + 1 + 4, skipped=1)
    run("--accel-device", "cpu,portable", "--accel-dtype", "float16").assert_outcomes(passed=2 + 2 + 1 + 1)
    run("--accel-device=portable", "--accel-dtype=float32", "--accel-dtype=float16").assert_outcomes(passed=6)
    pytester.makeini("[pytest]\naccel_device = present portable\naccel_dtype = float16")
    run().assert_outcomes(passed=6)


def test_the_environments_backend_is_the_default(run, monkeypatch):
    monkeypatch.setattr(_backend, "REQUESTED", "portable")
    run("-k", "portable").assert_outcomes(passed=6)
    monkeypatch.setattr(_backend, "REQUESTED", "rocm")
    assert run().ret != 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--accel-device=cpu,rocm", "'rocm' is unavailable: torch is not a ROCm build"),
        ("--accel-device=accelerator", "this node has none"),
        ("--accel-device=gpu", "'gpu' is unknown; choose one of"),
        ("--accel-device=", "'' is unknown"),
        ("--accel-dtype=fp16", "'fp16' is unknown; choose from float64"),
    ],
)
def test_what_is_asked_for_and_absent_fails_a_run_that_does_not_even_use_it(run, pytester, option, message):
    result = run(option, pytester.makepyfile(test_plain="def test_plain(): assert 1 + 1 == 2"))
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_dtype_that_a_device_lacks_is_left_out_or_skipped_or_an_error(run):
    _backend.AVAILABLE["narrow"] = Altered("narrow", dtypes=[torch.float32])
    run("--accel-device=narrow", "-k", "both").assert_outcomes(passed=1)
    run("--accel-device=narrow,cpu", "--accel-dtype=float64", "-k", "both").assert_outcomes(passed=1, skipped=1)
    assert run("--accel-device=narrow", "--accel-dtype=float64").ret == pytest.ExitCode.USAGE_ERROR


def test_a_gpu_that_the_node_has_but_cannot_use_is_a_visible_skip(run):
    _backend.KNOWN["rocm"] = Altered("rocm", present=lambda: True)
    result = run("-k", "test_device")
    result.assert_outcomes(passed=1, skipped=1)
    assert "torch is not a ROCm build" in result.stdout.str()


def test_it_works_under_xdist(pytester):
    pytest.importorskip("xdist")
    path = pytester.makepyfile(TESTS)
    assert "15 passed" in python("-m", "pytest", path, "-n2", "--accel-device=cpu,portable").stdout
    assert python("-m", "pytest", path, "-n2", "--accel-device=tpu").returncode == pytest.ExitCode.USAGE_ERROR


def test_a_run_that_does_not_use_it_imports_no_torch(pytester):
    path = pytester.makepyfile(
        "import sys\ndef test(): assert 'pytest_accelops' in sys.modules and 'torch' not in sys.modules"
    )
    assert "1 passed" in python("-m", "pytest", path).stdout
