"""Whatever PyTorch's tools can do with a plain model, they can do once accelops is in it."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from samples import needs_torchscript, python, results, sample
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import accelops
from accelops import conv2d_gradfix
from accelops._core.audit import audit as audited

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::UserWarning:torch.ao"
)


def ours_run(model, *inputs):
    with audited() as audit:
        model(*inputs)
    return bool(audit.kernels)


@pytest.fixture(params=["accelerated", "our layer"])
def models(request):
    """A plain model, and its twin on our kernels."""
    plain = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4))
    if request.param == "accelerated":
        return plain, accelops.accelerate(copy.deepcopy(plain))
    ours = nn.Sequential(accelops.nn.DepthwiseConv2d(4, 3, padding=1))
    ours.load_state_dict(plain.state_dict())
    return plain, ours


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("aware", [False, True], ids=["after training", "during training"])
def test_eager_quantization(fused, aware):
    layers = nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU()
    plain, x = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()), torch.randn(2, 8, 6, 6)

    def quantized(model):
        model.train(aware).qconfig = quantization.default_qat_qconfig if aware else quantization.default_qconfig
        if fused:
            model = (quantization.fuse_modules_qat if aware else quantization.fuse_modules)(model, ["1", "2", "3"])
        model = (quantization.prepare_qat if aware else quantization.prepare)(model)
        model(x)
        return quantization.convert(model.eval())

    ours, theirs = quantized(accelops.accelerate(copy.deepcopy(plain))), quantized(plain)
    assert type(ours[1]) is type(theirs[1])
    assert_close(ours(x), theirs(x), rtol=0, atol=0.05)  # a step of the output


def test_fx(models):
    plain, ours = models
    x = torch.randn(2, 4, 8, 8)
    for model in ours, ours[0]:
        assert_close(torch.fx.symbolic_trace(model)(x), plain(x))


@pytest.mark.parametrize("way", ["script", "trace"])
@needs_torchscript
def test_torchscript_gives_a_file_with_only_atens_operators(models, way):
    plain, ours = models
    x = torch.randn(2, 4, 8, 8)
    torch.jit.save(torch.jit.script(ours) if way == "script" else torch.jit.trace(ours, x), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "accelops::" not in str(loaded.inlined_graph)
    assert_close(loaded(x), plain(x))
    assert ours_run(ours, x)


def test_the_flop_counter_counts_as_for_the_plain_model(models):
    def count(model, backward):
        with FlopCounterMode(display=False) as counter:
            output = model(torch.randn(2, 4, 8, 8, requires_grad=True))
            if backward:
                output.sum().backward()
        return counter.get_total_flops()

    plain, ours = models
    assert count(ours, backward=False) == 9216
    assert count(ours, backward=True) == count(plain, backward=True)


def test_the_flop_counter_knows_every_operator(operator):
    call, grad_output, inputs = sample(operator)
    with FlopCounterMode(display=False) as counter:
        results(call, grad_output, inputs)
    forward, backward = counter.get_flop_counts()["Global"].values()
    if operator.name in ("upfirdn2d", "filtered_lrelu"):
        assert backward == forward > 0
    elif operator.name == "bias_act":
        assert backward == forward == 0
    else:
        assert backward >= 2 * forward > 0


def test_the_flop_counter_may_be_imported_later_and_is_not_imported_for_us():
    script = """
import sys, torch, accelops
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import flop_registry
assert torch.ops.accelops.dcnv3 in flop_registry
"""
    process = python("-c", script)
    assert process.returncode == 0, process.stderr


def test_compiled_autograd_inside_autocast():
    torch.compiler.reset()
    plain = torch.nn.Conv2d(4, 4, 3, groups=4)
    models = plain, accelops.accelerate(copy.deepcopy(plain))
    x = torch.randint(-2, 3, (2, 4, 6, 6)).float()
    for model in models:
        with torch.autocast("cpu"), torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            model(x).sum().backward()
    assert_close(*[model.weight.grad for model in models])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_autograd(operator, backend):
    torch.compiler.reset()
    call, grad_output, inputs = sample(operator)
    expected = results(call, grad_output, inputs)[1:]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    output = call(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
        output.backward(grad_output)
    assert_close([tensor.grad for tensor in inputs], expected)


def test_an_accelerated_convolution_keeps_its_class_and_follows_later_edits():
    conv, x = accelops.accelerate(nn.Conv2d(4, 4, 3, padding=1, groups=4)), torch.randn(2, 4, 8, 8)
    assert type(conv) is nn.Conv2d
    assert isinstance(conv, accelops.nn.DepthwiseConv2d)
    assert not isinstance(nn.Conv2d(4, 4, 3, groups=4), accelops.nn.DepthwiseConv2d)
    compiled = torch.compile(conv, fullgraph=True, backend="eager")
    for twin in copy.copy(conv), copy.deepcopy(conv), pickle.loads(pickle.dumps(conv)):
        twin.stride = 2, 2
        assert ours_run(twin, x)
        assert_close(twin(x), F.conv2d(x, conv.weight, conv.bias, 2, 1, groups=4))
    assert ours_run(compiled, x)
    assert_close(compiled(x), F.conv2d(x, conv.weight, conv.bias, 1, 1, groups=4))


class Doubled(nn.Conv2d):
    def _conv_forward(self, *arguments):
        return 2 * super()._conv_forward(*arguments)


EDITS = {
    "another padding mode": lambda conv: setattr(conv, "padding_mode", "reflect"),
    "another class": lambda conv: setattr(conv, "__class__", Doubled),
    "complex": lambda conv: conv.to(torch.complex64),
    "parametrized": lambda conv: nn.utils.parametrizations.weight_norm(conv),
    "dense": lambda conv: vars(conv).update(groups=1, _parameters={"weight": torch.ones(4, 4, 3, 3), "bias": None}),
}


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_accelerate_has_the_effect_that_it_has_without(edit):
    plain = nn.Conv2d(4, 4, 3, padding=1, groups=4)
    ours = accelops.accelerate(copy.deepcopy(plain))
    for conv in plain, ours:
        EDITS[edit](conv)
    x = torch.randn(2, 4, 8, 8, dtype=plain.weight.dtype)
    assert_close(ours(x), plain(x))
    assert_close(copy.deepcopy(ours)(x), plain(x))


@needs_torchscript
def test_a_trace_follows_the_levels_shapes():
    layer = accelops.nn.MSDeformAttn(4, n_levels=2, n_heads=2, n_points=2).requires_grad_(False)
    locations, weights, query = torch.rand(1, 5, 2, 2, 3, 2), torch.rand(1, 5, 2, 2, 3), torch.randn(1, 5, 4)

    def attend(features):
        value = F.pad(features.flatten(2), (0, 2)).transpose(1, 2)
        levels = [features.shape[2:], (1, 2)]
        by_function = accelops.ms_deform_attn(value.unflatten(2, (2, 2)), levels, locations, weights)
        return by_function, layer(query, locations[:, :, 0, :, 0], value, levels)

    traced, other = torch.jit.trace(attend, torch.randn(1, 4, 4, 6)), torch.randn(1, 4, 6, 4)
    assert_close(traced(other), attend(other))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: conv2d_gradfix.conv2d(x, w, groups=x.shape[1], padding=[w.shape[2] // 2] * 2),
        lambda x, w: conv2d_gradfix.conv_transpose2d(x, w, groups=x.shape[1], padding=[w.shape[2] - 1] * 2),
        lambda x, w: accelops.depthwise_conv2d(x, w, padding=w.shape[2] // 2),
        lambda x, w: accelops.correlation(x, x, kernel_size=w.shape[2:]),
    ],
)
@needs_torchscript
def test_a_traced_size_may_be_an_option(function):
    inputs = torch.randn(2, 4, 5, 6), torch.randn(4, 1, 3, 3)
    assert_close(torch.jit.trace(function, inputs)(*inputs), function(*inputs))
