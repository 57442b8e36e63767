"""Fused kernels that have never met their device: their order, their first-use check, and the spare backend.

The kernels here are plain PyTorch under the names of paths, so the tests need no Triton.
"""

import json
import sys
import warnings
from types import SimpleNamespace
from typing import Annotated

import pytest
import torch
from samples import OPERATORS, plugin, python, results, sample
from torch import Tensor

import accelops
from accelops._core import backends
from accelops._core.audit import audit as audited
from accelops._core.checks import forget_plans
from accelops._core.execution import path
from accelops.extend import Case, Result, operator
from accelops.testing import check_operator
from accelops.testing._parity import Trial, determinism
from accelops.testing._sample import draw
from accelops_backends import triton
from accelops_backends.runtime import _fused, _pci
from accelops_backends.runtime._fused import Fused

X = torch.tensor([1.0, -2.0, 3.0])
Saved = Annotated[Tensor, Result(saved=True)]


class Paths(Fused):
    name = "paths"
    looks_up = "first", "second", "absent", "portable"

    def lacks(self):
        return {"first": None, "second": None, "absent": "install it"}


@pytest.fixture
def paths():
    with backends.using(Paths()) as backend:
        yield backend


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT")


@pytest.fixture
def double():
    """An operator with cases and portable kernels. Its `sizes` are those of the tensors that `kernel`'s kernels got."""

    @operator("tests::double")
    def double(x: Tensor, *, times: float = 2.0) -> Tensor:
        return x * times

    double.kernel("portable")(lambda x, *, times: x * times)
    double.kernel("portable", backward=True)(lambda grad, x, *, times: grad * times)
    double.cases([Case("empty", x=(0,)), Case("other", x=(4,), times=5.0), Case("usual", x=(7,))])
    double.sizes = []
    return double


def add_kernel(op, name, spoil=lambda result: result, **arguments):
    def kernel(x, *rest, times):
        op.sizes.append(len(x))
        return spoil(x * times)

    op.kernel(name, **arguments)(kernel)


def ran(work):
    with audited() as audit:
        work()
    return audit.kernels


def failing(result):
    raise NotImplementedError("no such instruction")


def test_the_first_path_that_takes_the_call_serves_it(paths, double):
    add_kernel(double, "absent", failing)
    add_kernel(double, "second", when=lambda plan: plan.inputs[0].shape[0] < 100)
    add_kernel(double, "first", when=lambda plan: plan.inputs[0].shape[0] < 10)
    taken = [ran(lambda size=size: double(torch.ones(size))) for size in (3, 30, 300)]
    assert taken == [[f"paths:{name}/tests::double"] for name in ("first", "second", "portable")]
    assert paths.advice(double) == ["install it"]
    assert paths.advice(OPERATORS["dcnv3"]) == []


def test_a_kernel_is_checked_once_for_each_kind_of_call_on_a_case_with_its_options(paths, double):
    add_kernel(double, "first")
    for x in X, X[:2], X.half(), X.half():
        assert torch.equal(double(x), 2 * x)
    assert double.sizes == [7, 3, 2, 7, 3, 3]


def test_the_check_leaves_the_callers_state_alone(paths, double):
    add_kernel(double, "first")
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert ran(lambda: double(X)) == ["paths:first/tests::double"]
    assert torch.equal(torch.get_rng_state(), state)


FAULTS = {
    "one element": (
        lambda result: result.index_fill(0, torch.tensor(len(result) - 1), 0),
        r"differs from `portable`: in case usual, (output|grad_x)\[6\] is 0.0, expected",
    ),
    "a thousandth": (lambda result: result * 1.001, "differs from `portable`"),
    "NaN": (lambda result: result * torch.nan, "differs from `portable`.* is nan"),
    "no build": (failing, "does not run: NotImplementedError: no such instruction"),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_warns_once_with_the_cause_and_gives_way(paths, double, lenient, fault, backward):
    spoil, cause = FAULTS[fault]
    add_kernel(double, "first", spoil, backward=backward)
    add_kernel(double, "second", backward=backward)
    with pytest.warns(RuntimeWarning, match=f"on cpu, the first kernel of tests::double.* {cause}") as caught:
        outcomes = [results(double, torch.ones(3), [X]) for _ in range(3)]
    assert len(caught) == 1
    assert all(torch.equal(output, 2 * X) and grad.tolist() == [2, 2, 2] for output, grad in outcomes)
    assert double.sizes == [7, 7, 3, 3, 3]
    drawn = draw(double, double.suite.declared[1], torch.float32, 0)
    assert path(drawn.backward_plan() if backward else drawn.plan(), paths) == "second"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_an_error_under_strict_and_in_the_checks_even_after_its_warning(paths, double, monkeypatch, fault):
    spoil, cause = FAULTS[fault]
    add_kernel(double, "first", spoil)
    with pytest.raises(RuntimeError, match=f"ACCELOPS_STRICT forbids .* {cause}"):
        double(X)
    monkeypatch.delenv("ACCELOPS_STRICT")
    with pytest.warns(RuntimeWarning):
        double(X)
    with pytest.raises(AssertionError, match=cause):
        check_operator(double, paths, dtypes=[torch.float32])


def test_a_kernel_that_writes_past_its_output_is_caught(paths, double):
    @double.kernel("first")
    def _(x, *, times, out):
        out.copy_(x * times)
        out.as_strided([len(x) + 1], [1])[-1] = 0

    with pytest.raises(RuntimeError, match="writes outside its output"):
        double(X)


def test_a_kernel_that_fails_at_a_later_shape_gives_way_too(paths, double, lenient):
    add_kernel(double, "first", lambda result: failing(result) if len(result) > 10 else result)
    assert ran(lambda: double(X)) == ["paths:first/tests::double"]
    with pytest.warns(RuntimeWarning, match="no such instruction"):
        assert double(torch.ones(11)).tolist() == [2] * 11


def test_a_lack_of_memory_is_not_the_kernels_fault(paths, double):
    errors = [torch.OutOfMemoryError("full")] * 2

    def at_first(result):
        if errors:
            raise errors.pop()
        return result

    add_kernel(double, "first", at_first)
    with pytest.raises(torch.OutOfMemoryError):
        double(X)
    assert ran(lambda: double(X)) == ["paths:first/tests::double"]


def test_a_capture_takes_only_kernels_that_are_checked_already(paths, double, monkeypatch):
    add_kernel(double, "first")
    taken = []
    for capturing in True, False, True:
        monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda now=capturing: now, raising=False)
        taken += ran(lambda: double(X))
    assert [name.partition("/")[0] for name in taken] == ["paths:portable", "paths:first", "paths:first"]


def test_a_kernel_may_decline_the_deterministic_mode(paths, double):
    add_kernel(double, "first", when=lambda plan: not torch.are_deterministic_algorithms_enabled())
    taken = []
    for deterministic in False, True, False:
        with determinism(deterministic):
            taken += ran(lambda: double(X))
    assert [name.partition("/")[0] for name in taken] == ["paths:first", "paths:portable", "paths:first"]


def test_a_kernel_that_takes_no_case_is_checked_on_its_first_call(paths, double, lenient):
    add_kernel(double, "first", lambda result: result + 1, when=lambda plan: plan.inputs[0].shape == (3,))
    add_kernel(double, "second", when=lambda plan: plan.inputs[0].shape == (3,))
    spoiled = torch.tensor([1, torch.nan, torch.inf])
    with pytest.warns(RuntimeWarning, match=r"the first kernel .* in its first call, output\[\d\]") as caught:
        assert ran(lambda: double(spoiled)) == ["paths:second/tests::double"]
    assert len(caught) == 1


def test_the_check_takes_lists_saved_results_and_integers(paths):
    @operator("tests::gathered")
    def gathered(parts: list[Tensor], index: Tensor) -> Saved:
        return torch.stack(parts).sum(0)[index].exp()

    @gathered.kernel("first", backward=True)
    def _(grad, parts, index, output):
        return [torch.zeros_like(parts[0]).index_add(0, index, grad * output)] * len(parts), None

    gathered.cases([Case("three", parts=[(5,)] * 3, index=lambda random: random.indices((4,), 5))])
    kernels = ran(lambda: results(lambda *parts: gathered(list(parts), torch.tensor([2, 0])), X[:2], [X, X]))
    assert kernels == ["paths:definition_of_tests::gathered", "paths:first/tests::gathered_backward"]


def test_a_fused_kernel_comes_before_one_that_serves_every_backend(paths):
    @operator("tests::anywhere")
    def anywhere(x: Tensor) -> Tensor:
        return -x

    anywhere.kernel()(lambda x: -x)
    anywhere.kernel("first", when=lambda plan: plan.dtype == torch.float32)(lambda x: -x)
    assert ran(lambda: (anywhere(X), anywhere(X.half()))) == [
        "paths:first/tests::anywhere",
        "paths:portable/tests::anywhere",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["correlation", "dcnv3", "dcnv4", "dynamic_conv1d", "ms_deform_attn"])
def test_the_check_passes_a_sound_kernel_of_each_operator_and_not_a_shifted_one(paths, monkeypatch, name, dtype):
    op, cpu = OPERATORS[name], backends.find("cpu")

    def shifted(plan, inputs, backend):
        outputs, name = cpu.run(plan, inputs)
        return [each if each is None else each.roll(1) for each in outputs], name

    monkeypatch.setattr(op, "declared_kernels", list(op.kernels))
    monkeypatch.setitem(vars(op), "kernels", op.declared_kernels)
    op.runner("second")(lambda plan, inputs, backend: cpu.run(plan, inputs))
    assert ran(lambda: results(*sample(op, dtype=dtype))) == [f"paths:second/{name}", f"paths:second/{name}_backward"]
    op.runner("first")(shifted)
    with pytest.raises(RuntimeError, match="differs from `portable`"):
        results(*sample(op, dtype=dtype))
    forget_plans()


class Spare(Paths):
    name = "first"
    looks_up = "first", "portable"
    spare = True


@pytest.fixture
def spare(monkeypatch):
    """The CPU stands for a GPU."""
    backend = Spare()
    monkeypatch.setattr(backends, "REQUESTED", None)
    monkeypatch.setitem(backends.AVAILABLE, backend.name, backend)
    return backend


def test_the_spare_backend_quietly_serves_what_the_devices_own_lacks(spare, double):
    add_kernel(double, "first")
    add_kernel(double, "first", backward=True)
    assert ran(lambda: double(X)) == ["first:first/tests::double"]
    assert ran(lambda: accelops.correlation(*torch.ones(2, 1, 1, 2, 2)))[0].startswith("cpu:")
    cpu = backends.find("cpu")
    result, _ = Trial(double, double.suite.declared[-1], torch.float32, 0).run(cpu, cpu.device)
    assert result.status == "pass", result.message
    assert spare not in backends.unasked()


def test_without_a_library_the_spare_backend_runs_after_a_warning(spare, without_a_library, double, monkeypatch):
    add_kernel(double, "first")
    with pytest.raises(RuntimeError, match=r"(?s)ACCELOPS_STRICT forbids the `first` kernels.*reinstall"):
        double(X)
    monkeypatch.delenv("ACCELOPS_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels = ran(lambda: [results(double, X, [X]) for _ in range(2)])
    assert kernels == ["first:first/tests::double", "portable:tests::double_backward"] * 2
    assert [str(each.message).split("`")[1] for each in caught] == ["first", "portable"]
    assert spare in backends.unasked()


def test_on_a_device_for_which_there_is_no_library_the_spare_backend_is_quiet(
    spare, without_a_library, double, monkeypatch
):
    monkeypatch.delitem(backends.KNOWN, "cpu")
    add_kernel(double, "first")
    assert ran(lambda: double(X)) == ["first:first/tests::double"]


THEIRS = """
import torch
from accelops.extend import Case, operator
from accelops_backends.runtime._fused import Fused

class Theirs(Fused):
    name = "theirs"
    looks_up = "best", "fused", "portable"

    def lacks(self):
        return {"best": "install the best", "fused": None}

@operator("theirs::negate")
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x

negate.cases([Case("plain", x=(5,))])
negate.kernel("best", "fused", "portable")(lambda x: -x)
negate.kernel("portable", backward=True)(lambda grad, x: -grad)
negate.kernel("fused", backward=True)(lambda grad, x: grad * SLOPE)
"""


@pytest.mark.parametrize("slope", [-1, 1])
def test_the_commands_say_which_path_runs_and_what_to_install(tmp_path, slope):
    plugin(tmp_path, "theirs", THEIRS.replace("SLOPE", str(slope)), "accelops.backends", "theirs:Theirs")
    with (tmp_path / "theirs-1.dist-info/entry_points.txt").open("a") as file:
        file.write("\n[accelops.operators]\ntheirs = theirs")
    script = f"""
from accelops.cli._main import main
report = {str(tmp_path / "verify.json")!r}
doctor = main(["doctor", "--json", {str(tmp_path / "doctor.json")!r}])
verify = main(["verify", "--op", "negate", "--dtype", "float32", "--case", "plain", "--json", report])
print("merged:")
main(["report", report])
print("codes", doctor, verify)
"""
    process = python("-c", script, PYTHONPATH=str(tmp_path), ACCELOPS_BACKEND="theirs")
    printed, _, merged = process.stdout.partition("merged:")
    assert printed.count("For a faster theirs::negate on theirs, install the best.") == 2, process.stderr
    doctor = json.loads((tmp_path / "doctor.json").read_text())
    paths = {each["name"]: (each["forward"], each["backward"]) for each in doctor["operators"]}
    assert (paths["dcnv3"], paths["depthwise_conv2d"]) == (("portable", "portable"), ("kernel", "kernel"))
    if slope == -1:
        assert paths["theirs::negate"] == ("fused", "fused")
        assert "theirs::negate fused install the best" in " ".join(merged.split())
        assert "codes 0 0" in merged
    else:
        assert paths["theirs::negate"] == ("fused", "portable")
        assert "the fused kernel of theirs::negate_backward in torch.float32 differs" in doctor["problems"][0]
        assert "codes 2 2" in merged


@pytest.fixture
def installed_triton(tmp_path, monkeypatch):
    """It gives a function that installs a Triton for one target, which must never be imported."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delitem(sys.modules, "triton", raising=False)

    def install(target):
        (tmp_path / "triton/backends" / target).mkdir(parents=True)
        (tmp_path / "triton/__init__.py").write_text("raise ImportError('it is broken')")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("installed", ["nvidia", "amd", "intel", "ascend"])
@pytest.mark.parametrize(
    ("build", "target", "kind"), [("cuda", "nvidia", "cuda"), ("hip", "amd", "cuda"), ("xpu", "intel", "xpu")]
)
def test_triton_is_a_gpus_spare_backend_if_it_has_that_target(
    installed_triton, monkeypatch, installed, build, target, kind
):
    installed_triton(installed)
    for each in "cuda", "hip", "xpu":
        monkeypatch.setattr(torch.version, each, "1.0" if each == build else None)
    for vendor in triton.Cuda, triton.Rocm:
        monkeypatch.setattr(vendor, "absence", lambda self: None)
    monkeypatch.setattr(_pci, "products", lambda *kinds: [1])
    backend = triton.choose()
    assert (backend.name, backend.device.type, backend.spare, backend.automatic) == ("triton", kind, True, False)
    assert backend.probe() is None if installed == target else "install the" in backend.probe()
    assert "triton" not in sys.modules


def test_a_triton_that_does_not_import_is_a_warning_and_a_problem(installed_triton, tmp_path):
    installed_triton("nvidia")
    script = """
import torch, accelops
from accelops.cli._main import main
locations, weights = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
print(accelops.ms_deform_attn(torch.ones(1, 4, 1, 10), [(2, 2)], locations, weights).sum().item())
print("code", main(["doctor"]))
"""
    process = python("-c", script, PYTHONPATH=str(tmp_path), TRITON_INTERPRET="1", ACCELOPS_BACKEND="triton")
    assert process.stdout.startswith("10.0\n"), process.stderr
    assert "the triton kernels of ms_deform_attn do not load: ImportError: it is broken" in process.stderr
    assert process.stdout.endswith("PROBLEM: Triton fails to import: ImportError: it is broken\ncode 2\n")


def test_a_stub_of_triton_is_not_taken_for_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__spec__=None))
    assert not _fused.triton_compiles_for("nvidia")
