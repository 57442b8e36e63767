"""The pytest plugin, in other people's runs."""

import re

import pytest
import torch
from samples import ROOT, Altered, python

from accelops._core import backends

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


def run_on_two(pytester, source, *arguments, devices="cpu,portable"):
    """Run the source, and any other tests in the folder, on two backends that every node has."""
    pytester.makepyfile(test_it=source)
    return pytester.runpytest_inprocess("-v", "--strict-markers", f"--accel-device={devices}", *arguments)


def outcomes(result):
    """Each test's outcome, in the order of the run."""
    return dict(re.findall(r"^test_\w+\.py::(\S+) ([A-Z]+)\b", result.stdout.str(), re.MULTILINE))


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setattr(backends, "REQUESTED", None)
    monkeypatch.setattr(backends, "AVAILABLE", {name: backends.find(name) for name in ("cpu", "portable")})
    monkeypatch.setattr(backends, "UNAVAILABLE", {"rocm": "torch is not a ROCm build"})
    monkeypatch.setattr(backends, "KNOWN", {})
    pytester.makepyfile(TESTS)
    return lambda *arguments: pytester.runpytest_inprocess("-rs", "--strict-markers", *arguments)


def test_the_fixtures_cover_what_the_node_has_and_the_options_select(run, pytester):
    run().assert_outcomes(passed=4 + 1 + 4, skipped=1)
    run("--accel-device", "cpu,portable", "--accel-dtype", "float16").assert_outcomes(passed=2 + 2 + 1 + 1)
    run("--accel-device=portable", "--accel-dtype=float32", "--accel-dtype=float16").assert_outcomes(passed=6)
    pytester.makeini("[pytest]\naccel_device = present portable\naccel_dtype = float16")
    run().assert_outcomes(passed=6)


def test_the_environments_backend_is_the_default(run, monkeypatch):
    monkeypatch.setattr(backends, "REQUESTED", "portable")
    run("-k", "portable").assert_outcomes(passed=6)
    monkeypatch.setattr(backends, "REQUESTED", "rocm")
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
    backends.AVAILABLE["narrow"] = Altered("narrow", dtypes=[torch.float32])
    run("--accel-device=narrow", "-k", "both").assert_outcomes(passed=1)
    run("--accel-device=narrow,cpu", "--accel-dtype=float64", "-k", "both").assert_outcomes(passed=1, skipped=1)
    assert run("--accel-device=narrow", "--accel-dtype=float64").ret == pytest.ExitCode.USAGE_ERROR


def test_a_gpu_that_the_node_has_but_cannot_use_is_a_visible_skip(run):
    backends.KNOWN["rocm"] = Altered("rocm", present=lambda: True)
    result = run("-k", "test_device")
    result.assert_outcomes(passed=1, skipped=1)
    assert "torch is not a ROCm build" in result.stdout.str()


def test_a_test_may_name_its_own_parameters_by_keyword(pytester):
    source = """
        import pytest, torch
        @pytest.mark.parametrize(argnames="accel_dtype", argvalues=[torch.int8], ids=["int8"])
        def test_it(accel_device, accel_dtype): assert accel_dtype == torch.int8
    """
    assert outcomes(run_on_two(pytester, source)) == {"test_it[int8-cpu]": "PASSED", "test_it[int8-portable]": "PASSED"}


SHARED = """
import unittest

@pytest.fixture(scope="session")
def built_on(accel_device):
    return accelops.backend().name

@pytest.mark.accel_xfail("portable", reason="it is not the CPU", strict=True)
def test_shared(built_on):
    assert built_on == "cpu"

@pytest.mark.usefixtures("accel_device")
class TestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.built_on = accelops.backend()

    def test_it(self):
        assert self.built_on is self.accel_backend
"""


def test_it_works_under_xdist(pytester):
    pytest.importorskip("xdist")
    path = pytester.makepyfile(TESTS + SHARED)
    assert "18 passed, 1 xfailed" in python("-m", "pytest", path, "-n2", "--accel-device=cpu,portable").stdout
    assert python("-m", "pytest", path, "-n2", "--accel-device=tpu").returncode == pytest.ExitCode.USAGE_ERROR


WITHOUT_TORCH = """
import sys, unittest

class TestIt(unittest.TestCase):
    def test_it(self):
        assert "pytest_accelops" in sys.modules and "torch" not in sys.modules
"""


def test_a_run_that_does_not_use_it_imports_no_torch(pytester):
    path = pytester.makepyfile(WITHOUT_TORCH)
    assert "1 passed" in python("-m", "pytest", path).stdout


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ('"rcom"', "has 'rcom', which matches no installed backend; give it any of cpu, portable, rocm"),
        ('"cpu", "CUDA*"', "has 'CUDA*', which matches no installed backend"),
        ('["cpu"]', "has ['cpu'], which matches no installed backend"),
        ('dtype=["float16"]', "has the unknown argument 'dtype'"),
        ('dtypes=["fp16"]', "has dtypes=['fp16']; list some of float64"),
        ('dtypes="float16"', "has dtypes='float16'; list some of"),
        ("dtypes=[]", "has dtypes=[]; list some of"),
    ],
)
def test_a_marker_that_could_select_nothing_anywhere_is_an_error(run, pytester, marker, message):
    source = f"import pytest\n@pytest.mark.accel({marker})\ndef test_it(accel_device, accel_dtype): pass"
    result = run(pytester.makepyfile(test_marked=source))
    result.assert_outcomes(errors=1)
    assert f"test_marked.py::test_it: pytest.mark.accel {message}" in result.stdout.str()


WITHOUT_THE_FIXTURE = """
import pytest

@pytest.mark.accel("rocm")
def test_bare(): pass

@pytest.mark.accel("rocm")
def test_only_a_dtype(accel_dtype): pass

@pytest.mark.accel("cpu")
def test_another_backends_dtypes(accel_dtype): pass

@pytest.mark.accel(dtypes=["float16"])
def test_right(accel_dtype): pass
"""


def test_a_marked_test_without_the_fixture_never_passes_on_the_cpu(run, pytester):
    result = run(pytester.makepyfile(test_marked=WITHOUT_THE_FIXTURE))
    result.assert_outcomes(passed=1, skipped=1, errors=1 + 4)
    assert "without the accel_device fixture" in result.stdout.str()


TWO_DEVICES = """
import contextlib, pytest, torch
from accelops._core import backends

class Two(type(backends.find("portable"))):
    name, device, index = "two", torch.device("cuda"), None

    def devices(self):
        return [torch.device("cuda", 0), torch.device("cuda", 1)]

    def describe(self, device):
        with open("opened", "a") as file:
            print(device, file=file)

    @contextlib.contextmanager
    def current(self, device):
        before, self.index = self.index, device.index
        yield
        self.index = before

backends.AVAILABLE["two"] = Two()
"""
ON_ITS_OWN_DEVICE = """
import pytest, torch

@pytest.fixture(scope="module")
def index(accel_device, accel_backend):
    yield accel_backend.index
    assert accel_backend.index == accel_device.index

def test_shared(index, accel_device, accel_backend):
    assert index == accel_backend.index == accel_device.index

def test_it(accel_device, accel_backend, worker_id):
    assert accel_device == torch.device("cuda", {"master": 0, "gw0": 0, "gw1": 1, "gw2": 0}[worker_id])
    assert accel_backend.index == accel_device.index
"""


def test_the_device_has_an_index_and_xdists_workers_share_out_the_devices(pytester):
    pytest.importorskip("xdist")
    pytester.makeconftest(TWO_DEVICES)
    path = pytester.makepyfile(ON_ITS_OWN_DEVICE)
    pytester.runpytest_subprocess(path, "-n3", "--dist=each", "--accel-device=two").assert_outcomes(passed=6)
    assert sorted((pytester.path / "opened").read_text().split()) == ["cuda:0", "cuda:0", "cuda:1"]


def test_the_manuals_examples_run(pytester):
    manual = (ROOT / "docs/testing.md").read_text(encoding="utf-8").partition("## assert_matches_cpu")[0]
    examples = re.findall("```python\n(.*?)```", manual, re.DOTALL)
    result = run_on_two(pytester, "\n".join(["import pytest, unittest", *examples]))
    result.assert_outcomes(passed=8 + 3 + 2 + 8, xfailed=1)
