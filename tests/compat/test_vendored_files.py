"""The Python files that repositories copy around their kernels, as small files with the same interfaces."""

import importlib
import sys
import warnings
from importlib.util import find_spec

import pytest
import torch
from samples import leaves, results
from torch.testing import assert_close

import accelops
from accelops.compat import _sources, _stand_in, _without_cupy

pytestmark = pytest.mark.usefixtures("stand_ins")

DCN_V2 = """
import torch
import _ext as _backend

class _DCNv2(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, offset, mask, weight, bias, stride, padding, dilation, deformable_groups):
        ctx.sizes = *weight.shape[2:], stride, stride, padding, padding, dilation, dilation, deformable_groups
        ctx.tensors = input, weight, bias, offset, mask
        return _backend.dcn_v2_forward(*ctx.tensors, *ctx.sizes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        grads = _backend.dcn_v2_backward(*ctx.tensors, grad, *ctx.sizes)
        return *grads, None, None, None, None

convolve = _DCNv2.apply
"""
DEFORM_CONV = """
import torch
from . import deform_conv_ext as native

class DeformConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, offset, weight, stride=1, padding=0, dilation=1, groups=1, deformable_groups=1):
        if not input.is_cuda:
            raise NotImplementedError
        ctx.sizes = *weight.shape[:1:-1], *[stride] * 2, *[padding] * 2, *[dilation] * 2, groups, deformable_groups
        ctx.tensors = input, offset, weight
        output = input.new_empty(len(input), len(weight), *offset.shape[2:])
        native.deform_conv_forward(input, weight, offset, output, None, None, *ctx.sizes, 1)
        return output

    @staticmethod
    def backward(ctx, grad):
        grads = [torch.zeros_like(each) for each in ctx.tensors]
        native.deform_conv_backward_input(*ctx.tensors[:2], grad, *grads[:2], ctx.tensors[2], None, *ctx.sizes, 1)
        native.deform_conv_backward_parameters(*ctx.tensors[:2], grad, grads[2], None, None, *ctx.sizes, 1, 1)
        return *grads, None, None, None, None, None
"""
WITH_CUPY = """
import os, cupy
import torch

KERNELS = {kernels!r}

@cupy.util.memoize(for_each_device=True)
def launch(name):
    return cupy.RawKernel(name)

class {node}(torch.autograd.Function):
    @staticmethod
    def forward(self, first, second):
        first = first.contiguous()
        output = first.new_zeros(first.shape)
        launch(0)(first, second, output)
        return output
"""
AROUND = """
def {function}(image, flow, metric, name):
    mode = {modes}.index(name.partition("-")[0])
    if mode == 0:
        return {node}.apply(image, flow)
    share = torch.ones_like(image[:, :1]) if mode == 1 else metric if mode == 2 else metric.exp()
    total = {node}.apply(share, flow)
    divisors = dict(addeps=total + 1e-7, zeroeps=total + (total == 0), clipeps=total.clamp(min=1e-7))
    return {node}.apply(image * share, flow) / divisors[name.partition("-")[2] or "{eps}"]
"""
NEW, OLD = ["sum", "avg", "linear", "soft"], ["summation", "average", "linear", "softmax"]
BODIES = ["atomicAdd(x, 1); " * 4, "*x = 2;", "*x = 3;"]


def kernels(*names):
    return [f"__global__ void {name}(float* x) {{ {body} }}" for name, body in zip(names, BODIES, strict=False)]


KERNELS = {
    "softsplat_func": kernels("softsplat_out", "softsplat_ingrad", "softsplat_flowgrad"),
    "_FunctionSoftsplat": kernels(*(f"kernel_Softsplat_update{each}" for each in "ABC")),
    "_FunctionCorrelation": kernels("kernel_Correlation_a"),
}


def splatting(node="softsplat_func", eps="addeps"):
    function, modes = ("softsplat", NEW) if node == "softsplat_func" else ("FunctionSoftsplat", OLD)
    return (WITH_CUPY + AROUND).format(kernels=KERNELS[node], node=node, function=function, modes=modes, eps=eps)


@pytest.fixture
def imported(repository, monkeypatch):
    """Writes a module and imports it. There is no cupy, and this file's kernels count as published."""
    monkeypatch.setitem(sys.modules, "cupy", None)
    digests = {node: _sources.digest("".join(sorted(texts))) for node, texts in KERNELS.items()}
    known = [each._replace(published=digests[each.function]) for each in _without_cupy._FILES]
    monkeypatch.setattr(_without_cupy, "_FILES", known)

    def write(name, text):
        repository({f"{name.replace('.', '/')}.py": text})
        return importlib.import_module(name)

    return write


def test_only_dcnv2_gets_its_ext_and_leaves_the_name_to_others(imported):
    assert _stand_in.is_ours(imported("any_name", DCN_V2)._backend)
    assert find_spec("_ext") is None
    with pytest.raises(ModuleNotFoundError, match="No module named '_ext'"):
        imported("other", "import _ext")
    assert imported("_ext", "real = True").real


def test_an_installed_ext_wins_unless_forced_and_then_only_for_dcnv2(imported):
    imported("_ext", "real = True")
    del sys.modules["_ext"]
    assert imported("first.dcn_v2", DCN_V2)._backend.real
    del sys.modules["_ext"]
    accelops.compat.install(force=True)
    assert _stand_in.is_ours(imported("second.dcn_v2", DCN_V2)._backend)
    assert imported("other", "import _ext")._ext.real


def convolution():
    return leaves(
        [torch.randn(shape).double() for shape in [(1, 2, 3, 3), (1, 2, 3, 3), (1, 1, 3, 3), (1, 2, 1, 1), 1]]
    )


def test_dcnv2s_function_gets_second_gradients_and_compiles_but_a_subclass_stays(imported):
    module, tensors = imported("vendor.dcn_v2", DCN_V2), convolution()
    assert torch.autograd.gradgradcheck(lambda *x: module._DCNv2.apply(*x, 1, 0, 1, 1), tensors, fast_mode=True)
    compiled = torch.compile(lambda *x: module.convolve(*x, 1, 0, 1, 1), fullgraph=True, backend="eager")
    assert_close(compiled(*tensors), module.convolve(*tensors, 1, 0, 1, 1))

    class Doubling(module._DCNv2):
        forward = staticmethod(lambda ctx, x: 2 * x)

    assert Doubling.apply(torch.ones(())) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return _backend", "return 2 * _backend"),
        ("grad, *ctx", "grad * 2, *ctx"),
        ("return *grads", "return grads[0].clamp(-1, 1), *grads[1:]"),
        ("return _backend", "return (1 if len(input) < 8 else 2) * _backend"),
        ("deformable_groups):", "deformable_groups, gain=1):"),
    ],
)
def test_an_edited_function_runs_as_it_is_written(imported, old, new):
    module = imported("vendor.dcn_v2", DCN_V2.replace(old, new))
    assert module.convolve(*convolution(), 1, 0, 1, 1).grad_fn.name() == "_DCNv2Backward"


@pytest.mark.parametrize("extension", ["deform_conv_ext", "deform_conv_cuda"])
def test_basicsrs_function_runs_on_every_device(device, imported, extension):
    text = DEFORM_CONV if extension == "deform_conv_ext" else DEFORM_CONV.replace("_ext", "_cuda")
    for entry in ("forward", "input", "parameters") * (extension == "deform_conv_cuda"):
        text = text.replace(f"_{entry}(", f"_{entry}_cuda(")
    function = imported("vendor.ops.dcn.deform_conv", text).DeformConvFunction.apply
    grad, *tensors = (
        torch.randn(each).to(device) for each in [(2, 3, 4, 4), (2, 2, 4, 4), (2, 18, 4, 4), (3, 2, 3, 3)]
    )
    expected = results(lambda *x: accelops.deform_conv2d(*x, padding=1, open_border=True), grad, tensors)
    assert_close(results(lambda *x: function(*x, 1, 1), grad, tensors), expected)


def assert_splats(function, names, eps, device="cpu"):
    grad, *tensors = (torch.randn(1, channels, 4, 5).to(device) for channels in (3, 3, 2, 1))
    tensors[2] = tensors[2] - 16  # The sums are then near eps.
    for name, mode in zip(names, NEW, strict=True):
        given = tensors if mode in ("linear", "soft") else tensors[:2]
        actual = results(lambda x, flow, metric=None, name=name: function(x, flow, metric, name), grad, given)
        assert_close(actual, results(lambda *x, mode=mode: accelops.softsplat(*x, mode=mode, eps=eps), grad, given))


@pytest.mark.parametrize("eps", ["addeps", "zeroeps"])
def test_an_old_softsplat_keeps_its_eps(imported, eps):
    module = imported("vendor.softsplat", splatting("_FunctionSoftsplat", eps))
    assert_splats(module.FunctionSoftsplat, OLD, eps)
    assert module.FunctionSoftsplat.__wrapped__


def test_a_new_softsplat_runs_without_cupy_and_keeps_its_other_code(device, imported):
    module = imported("vendor.my_splatting", splatting())
    for eps in "addeps", "zeroeps", "clipeps":
        assert_splats(module.softsplat, [f"{mode}-{eps}" for mode in NEW], eps, device)
    x = torch.randn(1, 2, 4, 5).to(device)
    with torch.autocast(device.type, torch.float16):
        output = module.softsplat(name="avg", metric=None, flow=x, image=x.half())
    assert_close(output, module.softsplat.__wrapped__(x.half().float(), x, None, "avg"))
    assert module.os.path
    with pytest.raises(ImportError, match="accelops stands in only for this file's published function; install cupy"):
        module.launch(0)


@pytest.mark.parametrize(
    ("old", "new"), [("total + 1e-7", "total + 1e-4"), ("metric.exp()", "metric.clamp(-4, 4).exp()")]
)
def test_a_softsplat_with_an_edited_function_keeps_it_around_our_kernels(imported, old, new):
    module, x = imported("vendor.softsplat", splatting().replace(old, new)), torch.randn(1, 2, 4, 5)
    assert not hasattr(module.softsplat, "__wrapped__")
    assert_close(module.softsplat(x, x, None, "sum"), accelops.softsplat(x, x, mode="sum"))


def test_edited_kernels_are_a_warning_without_cupy_and_win_with_it(imported):
    edited = splatting().replace("*x = 2", "*x = 4").replace("@cupy", "#")
    with pytest.warns(RuntimeWarning, match="They differ from every version that accelops knows"):
        assert imported("first.softsplat", edited).softsplat.__wrapped__
    del sys.modules["cupy"]
    cupy = imported("cupy", "")
    assert imported("second.softsplat", edited).cupy is cupy
    accelops.compat.install(force=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert imported("third.softsplat", edited).softsplat.__wrapped__


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("atomicAdd", "atomicMax"),
        ("first, second):", "first, second, size):"),
        ("first.contiguous()", "first * 2"),
        ("first = first.contiguous()", "second[:, 0] = 0"),
        ("return output", "return output.relu()"),
        ("return output", "return None"),
    ],
)
def test_another_operator_of_that_name_stays_untouched_even_if_forced(imported, old, new):
    accelops.compat.install(force=True)
    with pytest.raises(ModuleNotFoundError, match="import of cupy halted"):
        imported("softsplat", splatting().replace(old, new))


def test_a_bare_softsplat_is_served_only_if_nothing_has_the_name(imported):
    module = importlib.import_module("softsplat")
    assert_splats(module.softsplat, NEW, "addeps")
    assert_splats(lambda *x: module.ModuleSoftsplat(x[3])(*x[:3]), OLD, "zeroeps")
    with pytest.raises(ValueError, match="strMode is 'max'; pass one of 'sum', 'avg'"):
        module.softsplat(None, None, None, strMode="max")
    del sys.modules["softsplat"]
    accelops.compat.install(force=True)
    assert imported("softsplat.inside", "own = True").own


def test_pwc_nets_correlation_is_served_only_as_published(imported):
    text = WITH_CUPY.format(kernels=KERNELS["_FunctionCorrelation"], node="_FunctionCorrelation")
    maps = torch.randn(2, 1, 3, 4, 5)
    output = imported("correlation.correlation", text)._FunctionCorrelation.apply(*maps)
    assert_close(output, accelops.correlation(*maps, max_displacement=4).flatten(1, 2) / 3)
    with pytest.raises(ModuleNotFoundError, match="import of cupy halted"):
        imported("vendor.correlation", text.replace("x, 1", "x, 2"))
