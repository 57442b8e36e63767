"""`depthwise_conv2d` and `conv2d_gradfix` take what `F.conv2d` takes, and give what it gives."""

import itertools
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from samples import EACH_DTYPE, drawn, leaves, placed, results
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import accelops
from accelops import conv2d_gradfix
from accelops._core.audit import audit as audited
from accelops.conv2d_gradfix import conv2d, no_weight_gradients
from accelops.ops import _conv2d_gradfix
from accelops.testing._parity import determinism

FORMATS = torch.contiguous_format, torch.channels_last
UP = {"stride": 2, "padding": 1, "output_padding": 1}
KINDS = {  # the function, the weight's shape for 4 input channels, the outputs, and the options
    "plain": ("conv2d", (3, 4, 3, 3), 3, {"padding": 1}),
    "pointwise": ("conv2d", (3, 4, 1, 1), 3, {}),
    "strided": ("conv2d", (3, 4, 3, 2), 3, {"stride": (2, 3), "padding": 1}),
    "dilated": ("conv2d", (3, 4, 3, 3), 3, {"dilation": 2, "padding": 2}),
    "grouped": ("conv2d", (6, 2, 3, 3), 6, {"groups": 2}),
    "depthwise": ("conv2d", (8, 1, 3, 3), 8, {"groups": 4, "stride": 2, "padding": 1}),
    "transposed": ("conv_transpose2d", (4, 3, 3, 3), 3, UP),
    "transposed-grouped": ("conv_transpose2d", (4, 3, 2, 3), 6, UP | {"groups": 2, "dilation": 2}),
    "transposed-depthwise": ("conv_transpose2d", (4, 1, 3, 3), 4, UP | {"groups": 4}),
}


def convolution(kind, device="cpu", dtype=torch.float64, layout=torch.contiguous_format):
    """Ours, PyTorch's, and their inputs."""
    name, weight, outputs, options = KINDS[kind]
    input, weight = (torch.randn(shape).to(device, dtype, memory_format=layout) for shape in ((2, 4, 6, 7), weight))
    inputs = leaves([input, weight / 3, torch.randn(outputs).to(input)])
    return partial(getattr(conv2d_gradfix, name), **options), partial(getattr(F, name), **options), inputs


def definition(kind):
    """In elementwise calls: PyTorch's own transposed convolution raises at the third order if it has output_padding."""
    name, _, _, options = KINDS[kind]
    parsed = _conv2d_gradfix.op.parse(transposed=name != "conv2d", **options)
    return lambda *inputs: _conv2d_gradfix.op.function(*inputs, parsed)


def three_orders(function, inputs, autocast=None):
    with torch.autocast(inputs[0].device.type, autocast, enabled=bool(autocast)):
        found = [function(*inputs)]
    value = found[0].to(inputs[0].dtype).pow(3).mean()
    for _ in range(3):
        found += (grads := torch.autograd.grad(value, inputs, create_graph=True))
        value = sum(grad.square().sum() for grad in grads)
    return found


@pytest.mark.parametrize("layout", FORMATS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_three_orders_equal_the_definitions(device, kind, layout):
    ours, theirs, inputs = convolution(kind, device, layout=layout)
    actual = three_orders(ours, inputs)
    assert_close(actual[0], theirs(*inputs))
    assert_close(actual, three_orders(definition(kind), inputs))
    assert actual[0].is_contiguous(memory_format=layout)


@pytest.mark.parametrize("layout", FORMATS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_three_orders_under_autocast(device, kind, layout):
    ours, _, inputs = convolution(kind, device, torch.float32, layout)
    actual = three_orders(ours, inputs, torch.bfloat16)
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16, *[torch.float32] * 9]
    expected = three_orders(definition(kind), leaves(tensor.bfloat16().double() for tensor in inputs))
    for low, high in zip(actual, expected, strict=True):  # some twenty roundings of 0.4% lie in between
        assert (low - high).norm() < 0.05 * high.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_per_sample_gradients(device, kind):
    ours, theirs, (input, *parameters) = convolution(kind, device)

    def per_sample(function):
        gradient = torch.func.grad(lambda *x: function(*x).sin().sum(), (0, 1, 2))
        return torch.vmap(gradient, (0, None, None))(input, *parameters)

    assert_close(per_sample(ours), per_sample(theirs))


@pytest.mark.parametrize("kind", ["plain", "pointwise", "transposed"])
def test_a_dense_convolution_picks_pytorchs_memory_format(kind):
    ours, theirs, (input, weight, _) = convolution(kind, dtype=torch.float32)
    for layouts in itertools.product(FORMATS, repeat=2):
        inputs = [tensor.to(memory_format=layout) for tensor, layout in zip((input, weight), layouts, strict=True)]
        assert ours(*inputs).stride() == theirs(*inputs).stride()


@pytest.mark.parametrize("groups", [1, 3])
def test_gradgradcheck_of_a_transposed_convolution_to_one_channel_a_group(device, groups):
    inputs = leaves(torch.randn(shape, dtype=torch.float64, device=device) for shape in ((1, 3, 8, 8), (3, 1, 3, 3)))
    function = partial(conv2d_gradfix.conv_transpose2d, padding=1, groups=groups)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def events(work):
    """Without the call on a diverted gradient, which computes nothing."""
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return [each for each in profile.events() if "PythonSubclass" not in [child.name for child in each.cpu_children]]


def calls(work):
    return Counter(event.name for event in events(work))


def asked_of_aten(work):
    """For each backward convolution, whether it gives the input's gradient, and whether it gives the weight's."""
    return [each.concrete_inputs[-1][:2] for each in events(work) if each.name == "aten::convolution_backward"]


@pytest.mark.parametrize("kind", ["plain", "grouped", "transposed"])
def test_no_weight_gradients_saves_a_convolution(kind):
    ours, _, inputs = convolution(kind)
    assert asked_of_aten(ours(*inputs).sum().backward) == [[True, True]]
    expected, (input, weight, bias) = [inputs[0].grad, None, inputs[2].grad], leaves(inputs)
    output = ours(input, weight, bias).sum()  # the flag is read when backward runs
    with no_weight_gradients():
        assert asked_of_aten(output.backward) == [[True, False]]
    assert_close([input.grad, weight.grad, bias.grad], expected)


@pytest.mark.accel("cpu", "cuda*", "rocm*")
def test_depthwise_shapes_use_our_kernels_which_skip_the_weight_too(backend):
    for kind, disable in itertools.product(["depthwise", "transposed-depthwise"], [False, True]):
        ours, _, inputs = convolution(kind, backend.device)
        with audited() as audit, no_weight_gradients(disable):
            ours(*inputs[:2]).sum().backward()
        assert all(kernel.startswith(f"{backend.name}:depthwise_conv2d") for kernel in audit.kernels)
        assert len(audit.fences) == 2 * (3 - disable)  # two for each tensor that a kernel wrote


@pytest.mark.accel("cuda*", "rocm*")
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(("dilation", "way"), [(1, "channels_last"), ((1, 200), "general")])
def test_no_channels_last_map_is_copied_for_a_depthwise_kernel(backend, name, dilation, way):
    options = {"stride": 2, "padding": (4, 0), "dilation": dilation, "groups": 4}
    input = torch.randint(-2, 3, (2, 4, 5, 201)).to(backend.device, torch.float32, memory_format=torch.channels_last)
    inputs = leaves([input, torch.randint(-2, 3, (4, 1, 9, 2)).to(input)])  # too large a kernel for cuDNN
    expected = getattr(F, name)(*(tensor.cpu() for tensor in inputs), **options).detach()
    grad = torch.ones_like(expected, device=backend.device, memory_format=torch.channels_last)
    with torch.autograd.profiler.profile() as profile, audited() as audit:
        output = getattr(conv2d_gradfix, name)(*inputs, **options)
        torch.autograd.grad(output, inputs, grad)
    assert all(kernel.endswith(way) for kernel in audit.kernels), audit.kernels
    assert "aten::copy_" not in {event.name for event in profile.function_events}
    assert torch.equal(output.cpu(), expected)


@pytest.mark.parametrize("activation", [F.softplus, F.leaky_relu])
@pytest.mark.parametrize("kind", KINDS)
def test_an_r1_penalty_reaches_the_weight_by_first_order_convolutions(device, kind, activation):
    def step(function):
        with no_weight_gradients():
            (grad,) = torch.autograd.grad(activation(function(*inputs)).sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs)

    ours, theirs, inputs = convolution(kind, device)
    assert_close(step(ours), step(theirs))
    assert "aten::_convolution_double_backward" in calls(lambda: step(theirs))
    assert "aten::_convolution_double_backward" not in calls(lambda: step(ours))


def test_a_gradient_of_zeros_runs_no_convolution_unless_it_would_meet_a_nan():
    ours, theirs, inputs = convolution("plain")
    zeros = torch.zeros_like(ours(*inputs))
    assert not calls(lambda: results(ours, zeros, inputs))["aten::convolution_backward"]
    for spoiled, value in (zeros, 0), (zeros, -1), (zeros, torch.nan), (inputs[0], torch.inf), (inputs[1], torch.nan):
        spoiled.detach()[-1, -1, 1, 1] = value
        assert_close(results(ours, zeros, inputs), results(theirs, zeros, inputs), equal_nan=True)
        spoiled.detach()[-1, -1, 1, 1] = 0


@pytest.mark.parametrize(**EACH_DTYPE)
def test_atens_node_gives_what_the_suite_checks_on_the_operators_own(device, dtype):
    """`verify` audits its calls, and an audited call has the operator's node. Both make the same calls of ATen."""
    op, borrowed = _conv2d_gradfix.op, 0
    for case in op.suite.cases:
        grad_output, *inputs = placed(op, case, drawn(op, case, dtype, 0), device)

        def call(*inputs, case=case):
            return op.suite.through(*op.filled(inputs), case.options)

        with determinism(True):
            actual = results(call, grad_output, inputs)
            with audited():
                expected = results(call, grad_output, inputs)
        assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=case.name)
        borrowed += type(call(*leaves(inputs)).grad_fn).__name__ == "ConvolutionBackward0"
    assert borrowed >= 10 or dtype.itemsize == 2 or accelops.backend().name in ("portable", "npu")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_a_contiguous_weight_of_one_tap_serves_a_channels_last_input(name, dtype):
    for groups, size in itertools.product([1, 2], [(2, 6, 5, 7), (1, 6, 1, 7), (1, 6, 5, 1), (3, 6, 1, 1)]):
        plain = [torch.randint(-3, 4, shape).double() for shape in (size, (6, 6 // groups, 1, 1))]
        grad_output = torch.randint(-3, 4, size).double()
        inputs = [plain[0].to(dtype, copy=True, memory_format=torch.channels_last), plain[1].to(dtype)]
        ours, theirs = (partial(getattr(module, name), groups=groups) for module in (conv2d_gradfix, F))
        actual = [each.double() for each in results(ours, grad_output.to(dtype), inputs)]
        assert all(map(torch.equal, actual, results(theirs, grad_output, plain))), (groups, size)


DENSE = [kind for kind in KINDS if "depthwise" not in kind]


@pytest.mark.parametrize("kind", DENSE)
def test_a_penalty_on_atens_node_runs_no_double_backward_and_no_convolution_of_zeros(kind):
    """The profiler starts after the forward call, which would otherwise record the operator's own node."""
    ours, theirs, inputs = convolution(kind)
    output = ours(*inputs)
    assert output.grad_fn.name() == "ConvolutionBackward0"
    found = []

    def penalise(output):
        (grad,) = torch.autograd.grad(F.leaky_relu(output).sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs)

    names = calls(lambda: found.extend(penalise(output)))
    assert (names["aten::_convolution_double_backward"], names["aten::convolution_backward"]) == (0, 2)
    assert_close(found, penalise(theirs(*inputs)))


def _checkpointed(function, inputs):
    return torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False)


@pytest.mark.parametrize("layout", FORMATS, ids=str)
@pytest.mark.parametrize("way", ["checkpoint", "saved on the cpu", "edited in place", "twice", "anomaly detection"])
def test_a_diverted_backward_pass_works_with_autograds_tools(way, layout):
    ours, theirs, inputs = convolution("plain", layout=layout)
    inputs[1] = inputs[1].detach().contiguous().requires_grad_()
    around = {
        "saved on the cpu": torch.autograd.graph.save_on_cpu,
        "anomaly detection": torch.autograd.set_detect_anomaly,
    }

    def step(function):
        with around[way](True) if way in around else nullcontext():
            output = _checkpointed(function, inputs) if way == "checkpoint" else function(*inputs)
            loss = (output.mul_(3) if way == "edited in place" else output).sin().sum()
            first = torch.autograd.grad(loss, inputs, retain_graph=True) if way == "twice" else ()
            grads = torch.autograd.grad(loss, inputs, create_graph=True)
            return *first, *grads, *torch.autograd.grad(sum(each.square().sum() for each in grads), inputs)

    assert_close(step(ours), step(theirs))


@pytest.mark.parametrize("watcher", ["batched", "mode", "compiled autograd"])
def test_a_backward_pass_that_something_watches_still_skips_the_weight(watcher):
    torch.compiler.reset()
    ours, theirs, inputs = convolution("plain")
    grad_output = torch.randn_like(ours(*inputs))
    expected = results(theirs, grad_output, inputs)[1:]
    for disable in False, True, False:
        output = ours(*inputs)
        watching = {
            "mode": lambda: FlopCounterMode(display=False),
            "compiled autograd": lambda: torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")),
        }
        batched = watcher == "batched"
        with no_weight_gradients(disable), watching.get(watcher, nullcontext)():
            seed = grad_output[None] if batched else grad_output
            found = torch.autograd.grad(output, inputs, seed, allow_unused=True, is_grads_batched=batched)
        found = [each[0] if batched and each is not None else each for each in found]
        assert_close(found[::2], expected[::2])
        if disable:
            assert found[1] is None or not found[1].any()
        else:
            assert_close(found[1], expected[1])


def test_atens_node_lets_go_of_its_input_after_a_diverted_pass():
    ours, _, (input, *parameters) = convolution("plain")
    hidden = input * 2
    storage = weakref.ref(hidden.untyped_storage())
    loss = ours(hidden, *parameters).sum()
    del hidden
    assert storage() is not None
    with no_weight_gradients():
        loss.backward()
    assert storage() is None


def test_the_block_nests_restores_and_holds_for_every_thread():
    def disabled():
        return ThreadPoolExecutor(1).submit(lambda: conv2d_gradfix.weight_gradients_disabled).result()

    assert (conv2d_gradfix.enabled, disabled()) == (True, False)
    with no_weight_gradients(False):
        assert not disabled()
    with pytest.raises(KeyError), no_weight_gradients():  # noqa: PT012
        for inner in False, True:
            with no_weight_gradients(inner):
                assert disabled()
            assert disabled()
        raise KeyError
    assert not disabled()


def test_blocks_that_overlap_in_two_threads_hold_until_the_last_has_ended():
    first, second = no_weight_gradients(), no_weight_gradients()
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        a.submit(first.__enter__).result()
        b.submit(second.__enter__).result()
        a.submit(first.__exit__, None, None, None).result()
        assert conv2d_gradfix.weight_gradients_disabled
        b.submit(second.__exit__, None, None, None).result()
    assert not conv2d_gradfix.weight_gradients_disabled


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("odd", ["an image from HWC", "a weight with a new axis"])
def test_the_stride_of_an_axis_of_size_one_changes_nothing(device, odd, name, dtype):
    if odd == "an image from HWC":
        inputs = [torch.randn(7, 9, 6).permute(2, 0, 1)[None], torch.randn(6, 3, 3, 3)]
    else:
        inputs = [torch.randn(2, 6, 7, 9), torch.randn(6, 3, 3).transpose(1, 2)[..., None]]
    plain = [tensor.double().clone(memory_format=torch.contiguous_format) for tensor in inputs]
    inputs = [
        each.new_empty_strided(each.shape, each.stride(), dtype=dtype, device=device).copy_(each) for each in inputs
    ]
    ours, theirs = (partial(getattr(module, name), groups=2) for module in (conv2d_gradfix, F))
    grad_output = torch.randn_like(theirs(*plain))
    actual = results(ours, grad_output.to(device, dtype), inputs)
    assert_close([each.cpu().double() for each in actual], results(theirs, grad_output, plain), rtol=0.01, atol=0.05)


@pytest.mark.parametrize(
    ("dtype", "input", "weight", "options"),
    [
        (torch.bfloat16, (2, 16, 9, 1), (16, 16, 3, 3), {"stride": 2, "padding": 1}),
        (torch.bfloat16, (1, 20, 3, 3), (3, 20, 1, 3), {"stride": (2, 4), "padding": (0, 2)}),
        (torch.bfloat16, (2, 20, 9, 1), (20, 20, 2, 2), {"stride": 2, "padding": (0, 3), "dilation": (1, 2)}),
        (torch.bfloat16, (1, 20, 21, 37), (3, 20, 3, 3), {"padding": 2, "dilation": (4, 1)}),
        (torch.float32, (2, 1, 9, 1), (20, 1, 3, 3), {"stride": (1, 3), "padding": 2}),
    ],
)
@pytest.mark.parametrize("layout", FORMATS, ids=str)
def test_shapes_that_onednn_gets_wrong_with_avx512(layout, dtype, input, weight, options):
    inputs = [torch.randn(shape).to(dtype, memory_format=layout) for shape in (input, weight)]
    wide = [tensor.double() for tensor in inputs]
    grad_output = torch.randn_like(F.conv2d(*wide, **options)).to(dtype)
    expected = results(partial(F.conv2d, **options), grad_output.double(), wide)
    for found, value in zip(results(partial(conv2d, **options), grad_output, inputs), expected, strict=True):
        assert (found - value).abs().max() <= 2 * torch.finfo(dtype).eps * value.abs().max()


def test_callers_may_assign_the_attributes(monkeypatch):
    ours, _, inputs = convolution("plain")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monkeypatch.setattr(conv2d_gradfix, "weight_gradients_disabled", True)
    assert torch.autograd.grad(ours(*inputs).sum(), inputs, allow_unused=True)[1] is None
    monkeypatch.setattr(conv2d_gradfix, "enabled", False)
    for kind in "plain", "transposed":
        ours, _, inputs = convolution(kind)
        assert torch.autograd.grad(ours(*inputs).sum(), inputs)[1].any()


@pytest.mark.parametrize("first", [False, True], ids=["traced without the flag", "traced with it"])
def test_a_compiled_backward_does_not_freeze_the_flag(first):
    torch.compiler.reset()
    ours, theirs, inputs = convolution("plain", dtype=torch.float32, layout=torch.channels_last)
    compiled = torch.compile(lambda *x: ours(*x).sin(), fullgraph=True)
    grad_output = torch.randn_like(ours(*inputs))
    for disable in first, not first, first:
        expected = results(lambda *x: theirs(*x).sin(), grad_output, inputs)
        expected[2] *= not disable
        with no_weight_gradients(disable):
            assert_close(results(compiled, grad_output, inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["plain", "depthwise"])
@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=2)))
def test_each_of_the_input_and_the_weight_is_saved_only_for_the_other(kind, needs):
    """ATen's node may keep a copy of the weight, which holds nothing of the caller's."""
    ours, _, (input, weight, bias) = convolution(kind)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ours(input.requires_grad_(needs[0]), weight.requires_grad_(needs[1]), bias)
    if kind == "plain" and needs == (False, True):
        copy = saved.pop()
        assert (copy.shape, copy.data_ptr() == weight.data_ptr()) == (weight.shape, False)
    assert [each.data_ptr() for each in saved] == [input.data_ptr()] * needs[1] + [weight.data_ptr()] * needs[0]


def test_a_first_layers_weight_may_be_edited_before_backward():
    ours, theirs, (input, weight, _) = convolution("plain")
    expected = torch.autograd.grad(theirs(input.detach(), weight).sum(), weight)
    loss = ours(input.detach(), weight).sum()
    weight.detach().zero_()
    assert_close(torch.autograd.grad(loss, weight), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("function", [accelops.depthwise_conv2d, partial(conv2d, groups=3)], ids=["depthwise", "fix"])
@pytest.mark.parametrize("shape", [(2, 3, 8, 9), (3, 8, 9)], ids=["batched", "unbatched"])
@pytest.mark.parametrize(
    "options",
    [{"padding": "same"}, {"padding": "same", "dilation": (3, 2)}, {"padding": "valid", "stride": [2]}],
    ids=str,
)
def test_named_padding_and_unbatched_inputs(device, function, shape, options):
    inputs = [torch.randn(each, dtype=torch.float64, device=device) for each in (shape, (6, 1, 2, 4), (6,))]
    theirs = partial(F.conv2d, groups=3, **options)
    grad_output = torch.randn_like(theirs(*inputs))
    assert_close(results(partial(function, **options), grad_output, inputs), results(theirs, grad_output, inputs))


@pytest.mark.parametrize("layout", FORMATS, ids=str)
@pytest.mark.parametrize("crop", [(), (..., slice(1, 4)), (..., slice(1)), (slice(None), slice(3))], ids=str)
def test_the_output_and_the_inputs_gradient_have_the_inputs_format(device, layout, crop):
    input = torch.randn(2, 9, 5, 6, device=device).to(memory_format=layout)[crop]
    for other in FORMATS:
        weight = torch.randn(input.shape[1], 1, 3, 3, device=device).to(memory_format=other)
        call = partial(accelops.depthwise_conv2d, weight=weight, padding=1)
        found = results(call, torch.ones(input.shape, device=device), [input])
        assert all(tensor.is_contiguous(memory_format=layout) for tensor in found)


def test_the_layer_is_a_conv2d_with_its_keys():
    layer, plain = accelops.nn.DepthwiseConv2d(4, 3, 2, 1, multiplier=2), torch.nn.Conv2d(4, 8, 3, 2, 1, groups=4)
    assert isinstance(layer, torch.nn.Conv2d)
    layer.load_state_dict(plain.state_dict(), strict=True)
    input = torch.randn(2, 4, 7, 8)
    with audited() as audit:
        assert_close(layer(input), plain(input))
    assert "depthwise_conv2d" in audit.kernels[0]
    layer.padding_mode = "reflect"
    with pytest.raises(ValueError, match="padding_mode is 'reflect'"):
        layer(input)
