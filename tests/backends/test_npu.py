"""The `npu` backend: how it is found, on the mock NPU, and beside the real torch_npu with no device.

`ci/leg npu-mock` runs the last two kinds.
"""

import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from faults import plant
from samples import OPERATORS, ROOT, drawn, is_composite, named, python, results, sample

import accelops
from accelops._benchmark.measure import peak_bytes
from accelops._core import backends
from accelops._core.audit import audit as audited
from accelops._core.signature import Call
from accelops.testing._parity import Trial

PRINT_THE_REASON = "import accelops; print(accelops.backend().name, accelops._core.backends.UNAVAILABLE['npu'])"


def test_a_broken_torch_npu_is_a_reason_in_doctor(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    process = python("-m", "accelops", "doctor", PYTHONPATH=str(tmp_path))
    assert process.returncode == 0, process.stderr
    assert re.search(r"npu: unavailable: torch-npu fails to import \(libhccl\.so.*set_env\.sh", process.stdout)


def test_another_vendors_device_is_not_taken_for_an_npu(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise SystemExit('it must not even be imported')")
    script = f"import torch; torch.utils.rename_privateuse1_backend('mlu'); {PRINT_THE_REASON}"
    process = python("-c", script, PYTHONPATH=str(tmp_path))
    assert "torch's slot for an outside device belongs to 'mlu'" in process.stdout, process.stderr


on_an_npu = pytest.mark.accel("npu")


@on_an_npu
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_is_compared_by_layer(device, autocast):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 8))
    arguments = {"device": device, "dtype": None if autocast else torch.float16, "by_layer": True}
    with torch.autocast("npu", torch.float16, enabled=autocast):
        accelops.testing.assert_matches_cpu(model, torch.randn(9, 8), **arguments)
        plant(model[2], backward=0.01)
        with pytest.raises(AssertionError, match=r"first in 2 \(Linear\)"):
            accelops.testing.assert_matches_cpu(model, torch.randn(9, 8), **arguments)


@on_an_npu
def test_it_is_selected_and_cpu_tensors_work_beside_it(backend):
    token = backends.override.set(None)
    try:
        assert (accelops.backend().name, accelops.backend().device.type) == ("npu", "npu")
        with audited() as audit:
            for device in "npu", "cpu":
                accelops.correlation(*torch.ones(2, 1, 3, 4, 4).to(device))
        assert [kernel.partition(":")[0] for kernel in audit.kernels] == ["npu", "cpu"]
    finally:
        backends.override.reset(token)


@on_an_npu
def test_autocast_lowers_features_and_never_coordinates(device, operator):
    call, grad_output, inputs = sample(operator, device, torch.float32)
    with torch.autocast("npu", torch.float16):
        actual = results(call, grad_output.half(), inputs)
    cast = [tensor if op.precise else tensor.half() for tensor, op in zip(inputs, operator.operands, strict=False)]
    assert [tensor.dtype for tensor in actual] == [torch.float16, *[torch.float32] * len(inputs)]
    assert torch.equal(actual[0].cpu(), call(*cast).cpu())


@on_an_npu
def test_second_gradients_equal_the_cpus_and_stay_on_the_device(mock_npu, device, operator):
    def penalty(device):
        call, grad_output, inputs = sample(operator, device, torch.float32)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        grads = torch.autograd.grad(call(*inputs).square(), inputs, grad_output, create_graph=True)
        return [each.cpu() for each in torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)]

    torch.testing.assert_close(penalty(device), penalty("cpu"), rtol=1e-4, atol=1e-4)


@on_an_npu
def test_the_layers_train(mock_npu, device):
    layers = {
        accelops.nn.DCNv3(8, group=2): (2, 5, 6, 8),
        accelops.nn.DCNv4(8, group=2): (2, 9, 8),
        accelops.nn.DepthwiseConv2d(4, 3): (2, 4, 5, 6),
        accelops.nn.DynamicconvLayer(8, 3, weight_softmax=True, num_heads=2): (7, 2, 8),
        accelops.nn.LightconvLayer(8, 3, weight_softmax=True, num_heads=2): (7, 2, 8),
    }
    for layer, shape in layers.items():
        x, parameters = torch.randn(shape), dict(layer.named_parameters())

        def run(device, layer=layer, x=x, parameters=parameters):
            def call(x, *values):
                return torch.func.functional_call(layer, dict(zip(parameters, values, strict=True)), x).sum()

            tensors = [tensor.detach().to(device) for tensor in (torch.ones(()), x, *parameters.values())]
            return [each.cpu() for each in results(call, tensors[0], tensors[1:])]

        torch.testing.assert_close(run(device), run("cpu"), rtol=1e-4, atol=1e-4)


@on_an_npu
def test_float64_and_bfloat16_on_an_older_chip_get_a_clear_error(mock_npu, backend, monkeypatch):
    monkeypatch.setattr(mock_npu.state, "bfloat16", False)
    older = type(backend)()
    assert older.probe() is None
    for dtype in torch.float64, torch.bfloat16:
        ones = mock_npu.Npu(torch.ones(1, 2, 3, 3, dtype=dtype))
        with backends.using(older), pytest.raises(TypeError, match=f"not serve {dtype}; convert the inputs to"):
            accelops.correlation(ones, ones)
    mock_npu.refusals.clear()  # of those tensors' existence


@on_an_npu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_depthwise_cases_run_in_both_formats_and_leave_the_setting_alone(mock_npu, backend, dtype):
    operator = OPERATORS["depthwise_conv2d"]
    mock_npu.state.formats_convolved.clear()
    assert Trial(operator, named(operator, "plain"), dtype, 0).run(backend, backend.device)[0].status == "pass"
    assert mock_npu.state.formats_convolved == {(2, dtype), (0, dtype), (3, dtype)}  # 2 is that of a new tensor
    assert not mock_npu.state.internal_formats


@on_an_npu
def test_an_input_in_a_private_format_is_converted_once(mock_npu, device, monkeypatch):
    call, _, inputs = sample(OPERATORS["correlation"], device, torch.float32)
    casts, cast = [], mock_npu.torch_npu.npu_format_cast
    monkeypatch.setattr(mock_npu.torch_npu, "npu_format_cast", lambda *args: casts.append(args[1]) or cast(*args))
    assert torch.equal(call(mock_npu.Npu(inputs[0].inner, 3), inputs[1]).cpu(), call(*inputs).cpu())
    assert casts == [0]


@on_an_npu
def test_hf32_is_declared_to_the_tolerances(mock_npu, backend, monkeypatch):
    npu, operator, ones = mock_npu.torch_npu.npu, OPERATORS["correlation"], torch.ones(3)
    trial = Trial(operator, named(operator, "ragged"), torch.float32, 0)
    for matmul, conv, rule, bound in (False, False, "bounded", 2e-4), (True, False, "vendor", 4e-3):
        monkeypatch.setattr(npu.matmul, "allow_hf32", matmul)
        monkeypatch.setattr(npu.conv, "allow_hf32", conv)
        assert trial.run(backend, backend.device)[0].rule == rule
        assert backend.vendor_bound(operator, "output", ones, torch.float32, ones)[0] == pytest.approx(bound)


@on_an_npu
@pytest.mark.parametrize(
    ("chip", "cube_math_type", "allow_hf32", "mode", "factors"),
    [
        ("910B", None, False, None, "float32"),
        ("910A", None, False, None, "float16"),
        ("910A", 1, False, None, "float16"),
        ("910B", 0, True, None, "float32"),
        ("910B", 1, False, None, "HF32"),
        ("910B", 2, False, None, "float16"),
        ("910B", 3, False, None, "HF32"),
        ("910B", None, False, b"allow_fp32_to_fp16", "float16"),
    ],
)
def test_however_float32_is_multiplied_it_is_declared_and_passes(
    mock_npu, backend, monkeypatch, operator, chip, cube_math_type, allow_hf32, mode, factors
):
    chosen = None if cube_math_type is None else SimpleNamespace(value=cube_math_type)
    monkeypatch.setattr(mock_npu.torch_npu.npu, "matmul", SimpleNamespace(cube_math_type=chosen, allow_hf32=allow_hf32))
    monkeypatch.setattr(mock_npu.torch_npu.npu.conv, "allow_hf32", False)
    monkeypatch.setattr(mock_npu.state, "soc", getattr(mock_npu, f"ASCEND_{chip}"))
    monkeypatch.setattr(mock_npu.state, "precision_mode", mode)
    assert backend.describe(backend.device)["driver"].endswith(f"{factors} in matmul")
    result, _ = Trial(operator, operator.suite.cases[0], torch.float32, 0).run(backend, backend.device)
    assert result.status == "pass", result.message
    convolves = operator.vendor or is_composite(operator) or operator.name in ("upfirdn2d", "filtered_lrelu")
    assert (result.rule == "vendor") == bool(convolves or factors != "float32")


@on_an_npu
@pytest.mark.parametrize("rounded", ["convolutions", "matmuls too"])
def test_no_rounded_factor_decides_a_sign(mock_npu, device, monkeypatch, rounded):
    """If one did, about one bit in 3000 would differ, and the gradients around it would be far off."""
    if rounded == "convolutions":
        monkeypatch.setattr(mock_npu, "_multiplies_in_half", lambda op: "convolution" in op.name())
    else:
        monkeypatch.setattr(mock_npu.state, "soc", mock_npu.ASCEND_910A)
    operator = OPERATORS["filtered_lrelu"]
    case = named(operator, "t-up2-tiles")
    operands = operator.filled(drawn(operator, case, torch.float32, 0)[1:])
    y, signs = operator.run([None if each is None else each.to(device) for each in operands], case.options)
    expected_y, expected_signs = operator.results(Call(operands, case.options), torch.float32)
    assert torch.equal(signs.cpu(), expected_signs)
    assert not torch.allclose(y.cpu(), expected_y, rtol=1e-5, atol=1e-4)  # The downsampling has rounded.


@on_an_npu
def test_a_chip_without_private_formats_is_checked_without_them(mock_npu, backend, monkeypatch):
    operator = OPERATORS["depthwise_conv2d"]
    monkeypatch.setattr(mock_npu.state, "soc", mock_npu.ASCEND_950)
    mock_npu.state.formats_convolved.clear()
    assert Trial(operator, named(operator, "plain"), torch.float16, 0).run(backend, backend.device)[0].status == "pass"
    assert (3, torch.float16) not in mock_npu.state.formats_convolved


def test_few_cases_need_a_kernel_compiled_for_a_private_format():
    assert 0 < sum(case.private_formats for operator in OPERATORS.values() for case in operator.suite.cases) <= 12


@on_an_npu
def test_a_chip_that_saturates_skips_the_cases_with_nan(mock_npu, backend, monkeypatch):
    operator = OPERATORS["correlation"]
    trial = Trial(operator, next(case for case in operator.suite.cases if case.spoiled), torch.float32, 0)
    assert trial.run(backend, backend.device)[0].status == "pass"
    monkeypatch.setattr(mock_npu.state, "saturates", True)
    assert trial.run(backend, backend.device)[0].status == "skip"


@on_an_npu
def test_bench_takes_memory_from_the_allocator(mock_npu, device, monkeypatch):
    held = SimpleNamespace(now=1000, peak=9000)
    counters = {
        "memory_allocated": lambda device: held.now,
        "max_memory_allocated": lambda device: held.peak,
        "reset_peak_memory_stats": lambda device: setattr(held, "peak", held.now),
    }
    for name, counter in counters.items():
        monkeypatch.setattr(mock_npu.torch_npu.npu, name, counter, raising=False)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    assert peak_bytes(lambda: setattr(held, "peak", held.peak + 512), device) == 512


@on_an_npu
def test_the_fixtures_device_is_that_of_its_tensors(device):
    assert torch.ones(1).to(device).device == device


PLANTED = {
    "torch-npu has no kernel for it": lambda x: x.lgamma(),
    "it runs on the host": lambda x: torch.ops.aten.unfold_backward(x.view(4, 2, 2), [4, 4], 1, 2, 2),
    "it does not take torch.bfloat16": lambda x: torch.bmm(*[x[None].bfloat16()] * 2),
    "it does not take torch.float16": lambda x: x.half().as_strided((2,), (2,)),
    "it does not take torch.float64": lambda x: x.double(),
    "the rank is too high": lambda x: x.view(4, 4, *[1] * 7) * 2,
    "it does not take a memory format": lambda x: x.view(1, 4, 2, 2).clone(memory_format=torch.channels_last),
    "on the AI CPU": lambda x: x.new_empty(3, 5, 7)[:, 1:, 1:].add_(1),
    "this dtype runs on the AI CPU": lambda x: x.to(torch.uint8) & 1,
    "a kernel waits for the host": lambda x: x.sum().item(),
    "_embedding_bag": lambda x: F.embedding_bag(torch.arange(4, device=x.device).view(2, 2), x, mode="sum"),
}


@on_an_npu
@pytest.mark.parametrize("reason", PLANTED)
def test_a_planted_call_that_an_npu_cannot_run_is_refused(mock_npu, device, reason):
    @accelops.extend.operator("tests::planted", shape=lambda x: x)
    def planted(x: torch.Tensor) -> torch.Tensor:
        return x

    @planted.kernel("portable")
    def _(x, out):
        PLANTED[reason](x)

    planted(torch.ones(4, 4).to(device))
    assert any(reason in each for each in mock_npu.refusals), mock_npu.refusals
    mock_npu.refusals.clear()


REAL = """
import functools, itertools, re, sys, torch, torch_npu
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map
if sys.argv[1] == "transferred":
    torch_npu.npu.is_available = lambda: True
    from torch_npu.contrib import transfer_to_npu
    assert torch.cuda.is_available()
    import accelops
    assert accelops.backend().name == "cpu", accelops.backend().name
    sys.exit()

assert torch_npu.npu.device_count() == 0
torch_npu.npu.device_count = lambda: 1
import accelops
from samples import OPERATORS, drawn, saved_results
assert accelops.backend().name == "npu"
assert callable(torch_npu.npu._backends.get_soc_version)
torch_npu.npu._backends.get_soc_version = lambda: 220
assert not accelops.backend().rounds_products(None) and torch_npu.npu.conv.allow_hf32
from accelops_backends.npu import _cube
for name, factors in {"ALLOW_FP32_DOWN_PRECISION": "HF32", "USE_FP16": "float16", "USE_HF32": "HF32",
                      "KEEP_DTYPE": "float32"}.items():
    torch_npu.npu.matmul.cube_math_type = torch_npu.npu.CubeMathType[name]
    assert _cube.of_matmul(torch_npu) == factors, name
for operator in OPERATORS.values():
    name = f"accelops::{operator.name}"
    assert torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "PrivateUse1")
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastPrivateUse1")
    case, call = operator.suite.tiny
    grad_output, *inputs = drawn(operator, case, torch.float32, 0)
    saved = saved_results(operator, operator.filled(inputs), case.options)
    needs = [not slot.refuses_gradient for slot in operator.operands]
    backward = getattr(torch.ops.accelops, f"{operator.name}_backward")

    def step(grad, inputs, saved):
        grads = backward(grad, *operator.filled(inputs), *case.options, *saved, needs)
        return call(*inputs), *itertools.compress(grads[: len(inputs)], needs)

    with FakeTensorMode():
        fakes = tree_map(lambda t: torch.empty(t.shape, dtype=t.dtype, device="npu:0"), (grad_output, inputs, saved))
        graph = make_fx(step)(*fakes)
        due = fakes[0], *itertools.compress(fakes[1], needs)
        assert [(each.shape, each.device) for each in graph(*fakes)] == [(each.shape, each.device) for each in due]
    assert f"accelops.{operator.name}.default" in graph.code and f"{operator.name}_backward" in graph.code

for path in sys.argv[2:]:
    if path.endswith("allow_internal_format"):  # it can only be assigned
        torch_npu.npu.config.allow_internal_format = False
        assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"
    else:
        functools.reduce(getattr, path.split("."), torch_npu)
assert "acl_format" in str(torch.ops.npu.npu_format_cast.default._schema)
print("traced")
"""


@pytest.mark.parametrize("mode", ["plain", "transferred"])
def test_beside_the_real_torch_npu(mode):
    if not (stubs := os.environ.get("CANN_STUBS")):
        pytest.skip("runs in `ci/leg npu-mock`")
    source = "".join(path.read_text() for path in (ROOT / "backends/npu").glob("*.py"))
    names = {*re.findall(r"torch_npu\.([\w.]+)", source)}
    names |= {"npu.memory_allocated", "npu.max_memory_allocated", "npu.reset_peak_memory_stats"}  # for `bench`
    assert len(names) > 8
    environment = {"PYTHONPATH": f"{os.environ['TORCH_NPU_WHEEL']}:{ROOT / 'tests'}", "LD_LIBRARY_PATH": stubs}
    process = python("-c", REAL, mode, *names, TORCH_DEVICE_BACKEND_AUTOLOAD="0", **environment)
    assert process.returncode == 0, process.stderr[-3000:]
    assert mode == "transferred" or "traced" in process.stdout
