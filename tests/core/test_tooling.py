"""Compilation, export, autocast, and the other modes that PyTorch runs an operator in."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import (
    EACH_DTYPE,
    all_operands,
    filters_apart,
    is_composite,
    leaves,
    reference,
    results,
    sample,
    saved_results,
)
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import accelops
from accelops._core import torch_private

pytestmark = pytest.mark.usefixtures("deterministic")


# Compilers see an operator's schema and its outputs' layout, which the frame settles for kernels in Python.
not_on_portable = pytest.mark.accel_skip("portable", reason="a graph is the same as with the device's own backend")


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@not_on_portable
def test_opcheck(device, operator):
    _, grad_output, inputs = sample(operator, device, torch.float32)
    options, ops = operator.suite.tiny.case.options, torch.ops.accelops
    operands, variables = all_operands(operator, inputs), all_operands(operator, leaves(inputs))
    torch.library.opcheck(getattr(ops, operator.name), (*variables, *options))
    rest = *options, *saved_results(operator, operands, options), [index != 1 for index in range(len(operands))]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"  # higher orders are promised in eager mode
    backward = getattr(ops, f"{operator.name}_backward")
    torch.library.opcheck(backward, (grad_output, *operands, *rest))
    torch.library.opcheck(backward, (*leaves([grad_output]), *variables, *rest), test_utils=checks)


@not_on_portable
def test_one_compiled_graph_serves_every_size(device, operator):
    public, _, _ = sample(operator, device, torch.float32)
    compiled = torch.compile(lambda *inputs: public(*inputs) * 2, fullgraph=True, dynamic=True)
    for index, extent in enumerate([(10, 5, 6, 7), (3, 4, 11, 8)]):
        call, grad_output, inputs = sample(operator, device, torch.float32, extent)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(results(compiled, grad_output, inputs), [t * 2 for t in results(call, grad_output, inputs)])


def test_options_may_be_arguments_of_a_compiled_function():
    compiled = torch.compile(accelops.dcnv3, fullgraph=True, dynamic=True, backend="aot_eager")
    for groups, scale in (2, 1.5), (3, 0.5):
        inputs = [torch.randn(2, 4, 5, groups * size) for size in (4, 18, 9)]
        options = {"groups": groups, "offset_scale": scale, "kernel_size": (3, 3), "padding": 1}
        assert_same(compiled(*inputs, **options), accelops.dcnv3(*inputs, **options))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_jvp_is_not_zero(operator, compiler):
    call, _, inputs = sample(operator)

    def tangent(function, *inputs):
        return torch.func.jvp(function, inputs, inputs)[1]

    compiled = torch.compile(tangent, fullgraph=True, backend=compiler)
    assert_close(compiled(call, *inputs), tangent(reference(operator), *inputs))


@not_on_portable
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes_survives_save_and_load(device, operator, strict):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return call(*inputs)

    def operands(*extent):
        _, _, inputs = sample(operator, device, torch.float32, *extent)
        return [each for each in all_operands(operator, inputs) if each is not None]

    call, inputs = operator.suite.tiny.call, operands()
    width = 4 if "T" in operator.operands[0].axes else 9  # A sequence's is its heads, which must divide its channels.
    others = operands((3, 2, 5, width))
    shapes = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(ours.dim()) if ours.shape[axis] != other.shape[axis]}
        for ours, other in zip(inputs, others, strict=True)
    ]
    program = torch.export.export(Model(), (inputs,), dynamic_shapes=(shapes,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    assert_same(torch.export.load(file).module()(others), call(*others))


@pytest.mark.parametrize(**EACH_DTYPE)
def test_meta_tensors_give_the_real_shapes(operator, dtype):
    def describe(device):
        return [(t.shape, t.dtype, t.stride()) for t in results(*sample(operator, device, dtype))]

    assert describe("meta") == describe("cpu")


def test_inference_mode(device, operator):
    call, _, inputs = sample(operator, device)
    with torch.inference_mode():
        output = call(*(tensor.clone() for tensor in inputs))
        frozen = [tensor.clone() for tensor in inputs]
    assert_same(output, call(*inputs))
    assert_same(call(*frozen), output)


def test_whatever_watches_a_call_without_gradients_sees_the_operator(operator):
    """Such a call skips the dispatcher only when nothing could tell."""
    call, _, inputs = sample(operator, dtype=torch.float32)
    call(*inputs)  # A like call then meets its guard first.
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    for mode, hook in (TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__"):
        with type("Watcher", (mode,), {hook: note})():
            call(*inputs)
    subclass = type("Watched", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    call(*inputs[:-1], inputs[-1].as_subclass(subclass))
    assert seen.count(f"accelops.{operator.name}.default") == 3
    with torch.profiler.profile() as profile:
        call(*inputs)
    assert f"accelops::{operator.name}" in [event.name for event in profile.events()]
    traced = (
        "aten::_convolution" if is_composite(operator) else f"accelops::{operator.name}"
    )  # for tools that know ATen
    assert traced in str(torch.jit.trace(lambda *x: call(*x), tuple(inputs)).graph)
    with torch.autocast("cpu", torch.bfloat16):
        assert call(*inputs).dtype == torch.bfloat16
    assert_same(call(torch._neg_view(-inputs[0]), *inputs[1:]), call(*inputs))


def test_a_call_that_nothing_watches_skips_the_dispatcher(operator):
    _, _, inputs = sample(operator)
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            assert torch_private.unobserved([tensor.clone() for tensor in inputs])


def test_the_output_is_fresh_and_can_be_edited_in_place(device, operator):
    call, grad_output, inputs = sample(operator, device)
    output = call(*leaves(inputs))
    assert output.is_contiguous()
    assert output._base is None
    edited = results(lambda *x: call(*x).relu_(), grad_output, inputs)
    assert_same(edited, results(lambda *x: call(*x).relu(), grad_output, inputs))


@pytest.mark.accel("cpu", "*-emulated")
def test_lazy_negation_and_odd_addresses_are_read_right(backend, operator):
    def unaligned(tensor):
        return torch.frombuffer(bytearray(1) + tensor.numpy().tobytes(), dtype=tensor.dtype, offset=1).view(
            tensor.shape
        )

    call, grad_output, inputs = sample(operator, dtype=torch.float32, extent=(2, 16, 3, 9))
    expected = results(call, grad_output, inputs)
    for disguise in unaligned, lambda tensor: torch.complex(tensor, -tensor).conj().imag:
        assert_same(results(call, disguise(grad_output), map(disguise, inputs)), expected)


@pytest.mark.parametrize("axis", range(4))
def test_an_empty_axis_gives_zeros(device, axis):
    shape = [0 if index == axis else 3 for index in range(4)]
    inputs = [torch.ones(shape, device=device)] * 2
    n, _, h, w = shape
    actual = results(lambda *x: accelops.correlation(*x, padding=1), inputs[0].new_ones(n, 3, 3, h + 2, w + 2), inputs)
    n, h, w, c = shape
    inputs = [inputs[0], *(inputs[0].new_ones(n, h + 2, w + 2, size) for size in (18, 9))]
    actual += results(lambda *x: accelops.dcnv3(*x, padding=2), inputs[0].new_ones(n, h + 2, w + 2, c), inputs)
    assert not any(tensor.any() for tensor in actual)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_lowers_features_and_never_coordinates(device, operator, low, compiled):
    call, grad_output, inputs = sample(operator, device, torch.float32)

    slots, _ = filters_apart(operator, operator.operands)

    def cast(*inputs):
        return call(*(t if slot.precise else t.to(low) for t, slot in zip(inputs, slots, strict=False)))

    def autocast(*inputs):
        with torch.autocast(device.type, low):
            return call(*inputs)

    function = torch.compile(autocast, fullgraph=True, backend="aot_eager") if compiled else autocast
    actual = results(function, grad_output.to(low), inputs)
    assert [tensor.dtype for tensor in actual] == [low, *[torch.float32] * len(inputs)]
    assert_same(actual, results(cast, grad_output.to(low), inputs))


def test_autocast_leaves_float64_alone_and_widens_the_other_half_type(device):
    inputs = [torch.randn(1, 3, 3, size, device=device) for size in (2, 18, 9)]
    with torch.autocast(device.type, torch.bfloat16):
        assert accelops.dcnv3(*(tensor.double() for tensor in inputs)).dtype == torch.float64
        actual = accelops.dcnv3(*(tensor.half() for tensor in inputs))
    assert_same(actual, accelops.dcnv3(inputs[0].half().bfloat16(), *(t.half().float() for t in inputs[1:])))


def test_calls_from_several_threads_give_the_same_bits(backend, operator):
    def work(each):
        with accelops.use_backend(backend.name):
            return results(*each)

    samples = [sample(operator, backend.device, torch.float32, (1, 32, 20 + seed, 24), seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, samples * 4)), list(map(work, samples)) * 4)
