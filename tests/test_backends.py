"""Finding backends, and choosing the one that serves a call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import Altered, leaves, python, reference, sample

import accelops
from accelops import _audit, _backend


def ran(work):
    with _audit.audit() as audit:
        work()
    return [kernel.split(":")[0] for kernel in audit.kernels]


@pytest.fixture(autouse=True)
def _nothing_requested(monkeypatch):
    monkeypatch.setattr(_backend, "REQUESTED", None)


def test_use_backend_nests_and_restores_after_an_exception():
    before = accelops.backend()
    with accelops.use_backend("reference"):
        with pytest.raises(KeyError), accelops.use_backend("cpu") as inner:  # noqa: PT012
            assert accelops.backend() is inner
            assert (inner.name, inner.device) == ("cpu", torch.device("cpu"))
            raise KeyError
        assert accelops.backend().name == "reference"
    assert accelops.backend() is before


def test_use_backend_holds_in_backward(operator):
    call, _, inputs = sample(operator)
    with accelops.use_backend("reference"):
        inside = call(*leaves(inputs)).sum()
    outside = call(*leaves(inputs)).sum()
    assert ThreadPoolExecutor(1).submit(ran, inside.backward).result() == ["reference"]
    with accelops.use_backend("reference"):
        assert ran(outside.backward) == ["reference"]


def test_use_backend_holds_in_a_compiled_function(operator):
    call, _, inputs = sample(operator)
    compiled = torch.compile(lambda *inputs: call(*inputs).sum(), fullgraph=True, backend="aot_eager")
    compiled(*leaves(inputs)).backward()
    for name in "reference", "cpu":
        with accelops.use_backend(name):
            assert ran(lambda: compiled(*leaves(inputs)).backward()) == [name, name]


def test_use_backend_leaves_other_threads_alone(operator):
    call, _, inputs = sample(operator)
    with accelops.use_backend("reference"):
        assert ThreadPoolExecutor(1).submit(ran, lambda: call(*inputs)).result() == ["cpu"]


def test_an_unknown_or_unavailable_name_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match=r"'tpu' is unknown; choose one of .*cpu"):
        accelops.use_backend("tpu")
    monkeypatch.setitem(_backend.UNAVAILABLE, "tpu", "no driver")
    with pytest.raises(RuntimeError, match="'tpu' is unavailable: no driver"):
        accelops.use_backend("tpu")


def test_an_unknown_name_in_the_environment_fails_every_call(monkeypatch, operator):
    call, _, inputs = sample(operator)
    monkeypatch.setattr(_backend, "REQUESTED", "tpu")
    for work in accelops.backend, lambda: call(*inputs):
        with pytest.raises(ValueError, match="ACCELOPS_BACKEND 'tpu' is unknown"):
            work()


def test_a_device_without_a_backend_is_an_error_not_a_copy_to_the_host(monkeypatch, operator):
    monkeypatch.setattr(_backend, "serving", lambda device: None)
    call, _, inputs = sample(operator)
    if operator.composite:  # it needs only the device's own library
        torch.testing.assert_close(call(*inputs), reference(operator)(*inputs))
    else:
        with pytest.raises(RuntimeError, match="no available backend serves tensors on cpu; move them"):
            call(*inputs)


def test_no_backend_serves_an_unknown_device():
    assert _backend.serving(torch.device("xla:0")) is None


def test_a_dtype_that_the_backend_lacks_is_an_error(operator):
    call, _, inputs = sample(operator)
    with (
        _backend.using(Altered("narrow", dtypes=[torch.float32])),
        pytest.raises(TypeError, match=r"to torch\.float32"),
    ):
        call(*inputs)


VENDOR = """
import torch
from accelops_backends.reference import Reference

class Working(Reference):
    name, device, automatic, any_device = "vendor", torch.device("xpu"), True, False

class Absent(Working):
    def probe(self):
        return "no device found"

class Broken(Working):
    def probe(self):
        raise OSError("libvendor.so is missing")
"""


def test_a_vendor_is_an_entry_point_and_no_edit(tmp_path):
    (tmp_path / "vendor.py").write_text(VENDOR)
    (metadata := tmp_path / "vendor-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    entries = "vendor = vendor:Working", "absent = vendor:Absent", "broken = vendor:Broken"
    (metadata / "entry_points.txt").write_text("\n".join(["[accelops.backends]", *entries]))
    script = """
import accelops, torch
from accelops.cli._main import main
assert accelops.backend().name == "vendor" and accelops.backend().device.type == "xpu"
assert accelops.correlation(*torch.ones(2, 1, 3, 1, 1), max_displacement=0).item() == 3
raise SystemExit(main(["doctor"]))
"""
    process = python("-c", script, PYTHONPATH=str(tmp_path))
    assert process.returncode == 0, process.stderr
    assert "selected: vendor" in process.stdout
    assert "cpu: not selected: an accelerator comes first" in process.stdout
    assert "absent: unavailable: no device found" in process.stdout
    assert "broken: unavailable: vendor:Broken raised OSError: libvendor.so is missing" in process.stdout


def test_import_reads_the_environment_and_loads_nothing_heavy():
    script = """
import sys, torch
before = set(sys.modules)
import accelops
assert accelops.backend().name == "reference"
assert not {"torch._dynamo", "sympy", "ninja"} & (set(sys.modules) - before)
assert "libaccelops" not in open("/proc/self/maps").read()
assert not torch.cuda.is_initialized()
"""
    process = python("-c", script, ACCELOPS_BACKEND="reference")
    assert process.returncode == 0, process.stderr
