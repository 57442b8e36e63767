"""Whole models through Inductor, `torch.export` and ONNX."""

import io
from functools import partial

import pytest
import torch
from onnx_runs import runtime_for, standard_operators
from samples import OPERATORS, SMALL_CASES, drawn, results
from torch import nn
from torch.testing import assert_close

import accelops
from accelops._core.dispatcher import _for_onnx
from accelops._core.signature import Call

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
assert_near = partial(assert_close, rtol=1e-4, atol=1e-4)


class Everything(nn.Module):
    has_flow = True

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.empty(2, 4, 2, 2))
        self.depthwise = accelops.accelerate(nn.Conv2d(4, 4, 3, 2, 1, groups=4))
        self.correlation = accelops.nn.Correlation(max_displacement=(1, 0), dilation_patch=2)
        self.deformable = accelops.nn.DCNv3(3, group=1, center_feature_scale=True, remove_center=True)
        self.dynamic = accelops.nn.DynamicconvLayer(3, 3, 1, weight_softmax=True, renorm_padding=True)
        self.light = accelops.nn.LightconvLayer(3, 2, num_heads=3, bias=True)
        self.packed = accelops.nn.DCNv4(3, group=1)
        self.attention = accelops.nn.MSDeformAttn(3, n_levels=2, n_heads=1, n_points=2)
        self.dense = nn.Parameter(torch.empty(2, 2, 1, 1))
        self.bias = nn.Parameter(torch.empty(2))
        self.register_buffer("taps", torch.tensor([0.25, 0.5, 0.375]))
        self.register_buffer("levels", torch.tensor([[2, 5], [5, 2]]))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        x = accelops.bias_act(accelops.upfirdn2d(x, self.taps, padding=1), self.bias, act="lrelu", clamp=1)
        x = accelops.filtered_lrelu(x, self.taps, self.taps, self.bias, up=2, down=2, padding=2)
        if self.has_flow:
            x = accelops.deform_conv2d(x, x.cos(), self.dense, self.bias)
            x = accelops.softsplat(x, x.sin() / 2, x[:, :1].cos())
            x = accelops.flow_lookup(x, x.cos(), x.sin() + 1.5, num_levels=2, radius=0)
        x = self.depthwise(accelops.conv2d_gradfix.conv_transpose2d(x, self.up, stride=2))
        x = self.deformable(self.correlation(x, x.sin())[:, :, 0].permute(0, 2, 3, 1))
        x = self.packed(x.flatten(1, 2), (4, 5))
        for levels in self.levels, [(4, 4), (2, 2)]:
            x = self.attention(x, x[:, :, None, :2].sigmoid(), x, levels)
        return self.light(self.dynamic(x.transpose(0, 1))).transpose(0, 1)


@pytest.fixture
def model():
    return Everything().eval()


def images(batch):
    return torch.randn(batch, 2, 4, 5)


def export(model):
    return torch.export.export(model, (images(2),), dynamic_shapes=({0: torch.export.Dim("batch", max=1024)},))


@pytest.mark.slow
def test_inductor_compiles_it_whole(model):
    each = torch.randn(2, 20, 3), [images(2)]
    assert_near(results(torch.compile(model, fullgraph=True), *each), results(model, *each))


def test_the_exported_program_keeps_our_operators_through_save_and_load(model):
    torch.export.save(export(model), file := io.BytesIO())
    program, x = torch.export.load(io.BytesIO(file.getvalue())), images(3)
    assert all(f"accelops.{name}.default" in program.graph_module.code for name in OPERATORS)
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize(
    "route", ["a module", pytest.param("an exported program", marks=pytest.mark.slow), "TorchScript"]
)
def test_onnx_has_standard_operators_any_batch_size_and_the_same_values(model, route, tmp_path):
    runtime = runtime_for(route)
    path = str(tmp_path / "model.onnx")
    model.has_flow = route != "a module"  # That takes a minute, and is among the slow tests of test_flow_onnx.py.
    if route == "TorchScript":
        torch.onnx.export(model, images(2), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    elif route == "a module":
        torch.onnx.export(model, (images(2),), path, dynamo=True, dynamic_shapes=({0: "batch"},))
    else:
        torch.onnx.export(export(model), (), path, dynamo=True)
    assert standard_operators(path)
    session = runtime.InferenceSession(path)
    for x in images(1), images(3):
        assert_near(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x))


def test_what_is_exported_equals_the_operator_in_every_case():
    for operator, case in SMALL_CASES:
        if case.exact and all(case.extent):
            inputs = operator.filled(drawn(operator, case, torch.float32, 0)[1:])
            expected = operator(*inputs, case.options)
            slack = 0
            if operator.parts or (callable(operator.gradient) and not operator.tangent):
                # GridSample's coordinates are relative to the map.
                slack = 1e-5 * max(*case.extent[2:], *getattr(case.options, "spatial_shapes", ()), 100)
            actual = _for_onnx(operator, Call(inputs, case.options))[0]
            assert_close(actual, expected, rtol=0, atol=slack, msg=f"{operator.name} {case.name}")
