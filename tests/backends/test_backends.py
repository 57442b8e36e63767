"""Finding backends, and choosing the one that serves a call."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from samples import OPERATORS, Altered, is_composite, leaves, plan_of, plugin, python, reference, sample

import accelops
from accelops._core import backends
from accelops._core.audit import audit as audited


def ran(work):
    """The backend of each pass. A pass may run a part of the operator several times."""
    with audited() as audit:
        work()
    passes = len({plan.backward for plan in audit.plans if plan.operator.name in OPERATORS})
    return list({kernel.split(":")[0] for kernel in audit.kernels}) * passes


@pytest.fixture(autouse=True)
def _nothing_requested(monkeypatch):
    monkeypatch.setattr(backends, "REQUESTED", None)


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
    torch.compiler.reset()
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
    monkeypatch.setitem(backends.UNAVAILABLE, "tpu", "no driver")
    with pytest.raises(RuntimeError, match="'tpu' is unavailable: no driver"):
        accelops.use_backend("tpu")


def test_an_unknown_name_in_the_environment_fails_every_call(monkeypatch, operator):
    call, _, inputs = sample(operator)
    monkeypatch.setattr(backends, "REQUESTED", "tpu")
    for work in accelops.backend, lambda: call(*inputs):
        with pytest.raises(ValueError, match="ACCELOPS_BACKEND 'tpu' is unknown"):
            work()


def test_a_device_without_a_library_runs_portable_with_one_warning(without_a_library, monkeypatch, operator, recwarn):
    monkeypatch.delenv("ACCELOPS_STRICT")
    call, _, inputs = sample(operator)
    expected = "cpu" if is_composite(operator) else "portable"  # A composite operator runs on the device's own library.
    for _ in range(2):
        assert ran(lambda: call(*inputs)) == [expected]
    torch.testing.assert_close(call(*inputs), reference(operator)(*inputs))
    messages = [str(each.message) for each in recwarn if each.category is RuntimeWarning]
    assert ["cpu: it holds no library; reinstall" in each for each in messages] == [True] * (not is_composite(operator))
    assert accelops.backend().name == "portable" or accelops.backend().device.type != "cpu"


def test_strict_makes_the_fallback_an_error_but_not_portable_by_name(without_a_library):
    ones = torch.ones(1, 2, 3, 3)
    with pytest.raises(RuntimeError, match=r"(?s)ACCELOPS_STRICT forbids .* on cpu.*reinstall"):
        accelops.correlation(ones, ones)
    with accelops.use_backend("portable"):
        assert ran(lambda: accelops.correlation(ones, ones)) == ["portable"]


def test_a_library_that_does_not_fit_falls_back_unless_it_was_named(without_a_library, monkeypatch):
    monkeypatch.setenv("ACCELOPS_STRICT", "0")
    unfit = Altered("unfit", lambda *args: 1 / 0, unfit=lambda device: "it has code for sm_80 only")
    monkeypatch.setitem(backends._BY_DEVICE, "cpu", unfit)
    ones = torch.ones(1, 2, 3, 3)
    with pytest.warns(RuntimeWarning, match="because it has code for sm_80 only"):
        assert ran(lambda: accelops.correlation(ones, ones)) == ["portable"]
    with backends.using(unfit), pytest.raises(ZeroDivisionError):
        accelops.correlation(ones, ones)


def test_a_named_backend_never_falls_back_on_another_device():
    with accelops.use_backend("cpu"):
        plan = plan_of(accelops.ops._correlation.op, [torch.ones(1, 1, 1, 1)] * 2, [1] * 6)
        with pytest.raises(RuntimeError, match="backend 'cpu' does not serve tensors on xla:0"):
            backends.serving(replace(plan, device=torch.device("xla:0")), needs_one=lambda plan: True)


def test_a_dtype_that_the_backend_lacks_is_an_error(operator):
    call, _, inputs = sample(operator)
    with (
        backends.using(Altered("narrow", dtypes=[torch.float32])),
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
    entries = "vendor:Working", "absent = vendor:Absent", "broken = vendor:Broken"
    plugin(tmp_path, "vendor", VENDOR, "accelops.backends", *entries)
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
