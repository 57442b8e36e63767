"""What is particular to the CPU's kernels: instruction sets, threads and memory."""

import re
from functools import cache, partial

import pytest
import torch
from samples import (
    EACH_DTYPE,
    OPERATORS,
    ROOT,
    SMALL_CASES,
    assert_agrees,
    drawn,
    is_composite,
    named,
    operand_elements,
    placed,
    plan_of,
    results,
    results_on,
    sample,
)

import accelops
from accelops._benchmark.measure import peak_bytes
from accelops._core import backends
from accelops._core.definition import DTYPES
from accelops.extend import Extent
from accelops.testing._parity import Trial
from accelops_backends.cpu import Cpu

CPU = Cpu()
SLOPES = {"bias_act": "alpha", "filtered_lrelu": "slope"}
INSTRUCTION_SETS = [
    pytest.param(isa, marks=pytest.mark.skipif(isa not in CPU.runnable, reason=f"this processor lacks {isa}"))
    for isa in CPU._built
]


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with backends.using(CPU):
        yield


class Split(Cpu):
    """Splits its work for a number of threads, and notes into how many tasks and with what workspace."""

    def __init__(self, threads, **arguments):
        super().__init__(**arguments)
        self.threads, self.tasks, self.workspaces = threads, [], []

    def run(self, plan, inputs):
        outputs = plan.allocate()
        call = self.library.launch(plan, [*inputs, *outputs], self.threads)
        self.tasks.append(call.tasks)
        self.workspaces.append((plan, call.workspace_bytes))
        return outputs, call.message.decode()


@pytest.fixture(params=[name for name, operator in OPERATORS.items() if not is_composite(operator)])
def operator(request):
    """Those with kernels of their own."""
    return OPERATORS[request.param]


@pytest.fixture(scope="module")
def trial():
    """The instruction sets share each case's expected values."""
    return cache(partial(Trial, seed=0))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_each_instruction_set_passes_the_exact_tier_and_reaches_every_variant(isa, trial, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    backend, kernels = Split(5, isa=isa), set()
    for operator, case in SMALL_CASES:
        for dtype in DTYPES if case.exact and not is_composite(operator) else []:
            result, _ = trial(operator, case, dtype).run(backend, backend.device)
            assert result.status == "pass", f"{operator.name} {case} {dtype}: {result.message}"
            kernels.update(result.kernels)
    sources = "".join(path.read_text() for path in ROOT.glob("csrc_cpu/ops/*/*.cpp"))
    folders = "|".join(folder.name for folder in ROOT.glob("csrc_cpu/ops/*"))
    variants = set(re.findall(f'"((?:{folders})_\\w+)"', sources))
    names = {f"cpu:{name}" for name in variants if "wrong" not in name}  # Other tests have the wrong shapes.
    assert len(names) >= 24
    assert kernels == names | {"cpu:empty"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_every_half_value_is_read_and_rounded_as_torch_does(isa, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, 256, 256)
    for factor in 1, 1.5, 1.0078125, 3 * 2.0**-11, 255:
        with backends.using(Cpu(isa=isa)):
            actual = accelops.correlation(values, torch.full_like(values, factor), max_displacement=0)
        torch.testing.assert_close(actual[0], (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.delenv("ACCELOPS_CPU_ISA", raising=False)
    assert Cpu().isa == CPU.runnable[0]
    monkeypatch.setenv("ACCELOPS_CPU_ISA", CPU.runnable[-1].upper())
    assert Cpu().library.path.name == f"libaccelops_cpu_{CPU.runnable[-1]}.so"
    monkeypatch.setenv("ACCELOPS_CPU_ISA", "mmx")
    assert "ACCELOPS_CPU_ISA is 'mmx'; unset it, or choose one of" in Cpu().probe()


def test_an_instruction_set_that_the_processor_lacks_is_an_error_not_a_crash():
    backend = Cpu(isa=CPU.runnable[0])
    backend.runnable = ["another"]
    with pytest.raises(RuntimeError, match="which this processor lacks"):
        backend.describe(backend.device)


@pytest.mark.parametrize("isa", CPU.runnable[:2])
def test_a_batch_of_one_is_split_for_64_threads_and_gives_the_same_values(operator, isa):
    for row in filter(lambda row: row.on_cpu, operator.suite.rows):
        case = row.replace(extent=row.extent._replace(batch=1), exact=True)
        if operator.tangent:  # These keep its sums exact.
            case = case.replace(options=row.options._replace(gain=2.0, **{SLOPES[operator.name]: 0.5}))
        if operator.name == "softsplat":
            case = case.replace(options=row.options._replace(mode="sum"))
        tensors = drawn(operator, case, torch.float32, 0)
        many = Split(64, isa=isa)
        actual, expected = (results_on(backend, operator, tensors, case.options) for backend in (many, Split(1)))
        assert all(map(torch.equal, actual, expected)), case.name
        operations = plan_of(operator, operator.filled(tensors[1:]), case.options).operations()
        if operations > 2e7:  # smaller ones take microseconds on 8 cores
            assert min(many.tasks) >= 48, (case.name, many.tasks)


@pytest.mark.parametrize("threads", [2, 7])
def test_every_run_gives_the_same_bits(operator, threads):
    each = sample(operator, dtype=torch.float32, extent=(1, 16, 40, 40))
    with backends.using(Split(threads)):
        first = results(*each)
        assert all(all(map(torch.equal, results(*each), first)) for _ in range(10))


@pytest.mark.parametrize(**EACH_DTYPE)
def test_workspace_is_at_most_the_operands_in_float32(operator, dtype, monkeypatch):
    if operator.name == "deform_conv2d":
        pytest.skip("its tile of columns has a bound of its own, which tests/ops/test_deform_conv2d.py checks")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for case in operator.suite.cases:
        if not case.exact or case.large:
            continue
        tensors, backend = placed(operator, case, drawn(operator, case, dtype, 0), CPU.device), Split(4)
        results_on(backend, operator, tensors, case.options)
        for plan, workspace in backend.workspaces:
            assert workspace <= operand_elements(plan) * plan.precision.itemsize, case.name


def test_memory_is_linear_in_the_batch_and_the_area(operator):
    def peak(*extent):
        each = sample(operator, dtype=torch.bfloat16, extent=Extent(*extent))
        return peak_bytes(lambda: results(*each), CPU.device)

    base = peak(1, 16, 24, 32)
    by_batch, by_area = peak(10, 16, 24, 32) / base, peak(1, 16, 120, 64) / base
    assert max(by_batch, by_area) < 10.2
    if operator.name != "deform_conv2d":  # Its weights and its tiles do not grow.
        assert by_batch > 9.8
        assert by_area > 9.5  # Attention's value does not grow with its queries.


@pytest.mark.parametrize("kind", [accelops.nn.DynamicconvLayer, accelops.nn.LightconvLayer])
def test_memory_is_linear_in_time_up_to_100_000_steps(kind):
    def peak(steps):
        layer, x = kind(64, 31, weight_softmax=True, num_heads=4), torch.randn(steps, 1, 64)
        return peak_bytes(lambda: results(layer, x, [x]), CPU.device) / x.nbytes

    assert peak(100_000) == pytest.approx(peak(10_000), rel=0.01)
    if kind is accelops.nn.LightconvLayer:  # the output and the input's gradient: no weights per position
        assert peak(100_000) < 2.01


@pytest.mark.parametrize(("name", "backward"), [("few-channels", "onednn"), ("tiny-maps", "staged")])
def test_onednn_runs_where_it_is_faster_unless_the_user_has_turned_it_off(monkeypatch, name, backward):
    if CPU.isa not in ("avx2", "avx512"):
        pytest.skip("measured on x86-64 only")
    operator = OPERATORS["depthwise_conv2d"]
    kernels = assert_agrees(CPU, operator, named(operator, name), torch.float32).kernels
    assert kernels == ["cpu:depthwise_conv2d_onednn", f"cpu:depthwise_conv2d_backward_{backward}"]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "onednn" not in str(assert_agrees(CPU, operator, named(operator, name), torch.float32).kernels)
