"""The lookup, the deformable convolution and splatting, exported to ONNX by each route and run in onnxruntime."""

import math

import pytest
import torch
from onnx_runs import runtime_for, standard_operators
from torch import nn
from torch.testing import assert_close

from accelops import deform_conv2d, flow_lookup, softsplat
from accelops.nn import CorrBlock

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Constant folding"
)


class Uses(nn.Module):
    """Each use is an output of its own, so that a failure names it."""

    def __init__(self):
        super().__init__()
        self.grouped = nn.Parameter(torch.randn(6, 2, 1, 3))
        self.dense = nn.Parameter(torch.randn(3, 4, 2, 1))
        self.bias = nn.Parameter(torch.randn(6))

    def forward(self, x, moves):
        return tuple(self.uses(x, moves).values())

    def uses(self, x, moves):
        other, flow = x.sin(), moves[:, :2]
        block = CorrBlock(x, other, num_levels=3, radius=1)
        return {
            "lookup": flow_lookup(x, other[:, :, 1:], flow, num_levels=1, radius=2),
            "block": block(flow + 2),
            "DCNv2": deform_conv2d(x, moves, self.grouped, self.bias, 1, (0, 2), (1, 2), x[:, 1:].repeat(1, 2, 1, 1)),
            "DCNv1 in half": deform_conv2d(x.half(), moves[:, :4, 1:, ::2], self.dense.half(), stride=(1, 2)),
            "soft": softsplat(x, flow, other[:, :1], eps="zeroeps"),
            "sum": softsplat(x, flow, mode="sum"),
        }


def inputs(batch, height, width):
    """Some moves are not finite, and some of the others meet in one pixel."""
    moves = 2 * torch.randn(batch, 12, height, width)
    moves[0, 0, 1, :3] = torch.tensor([math.nan, math.inf, -3e38])
    return torch.randn(batch, 4, height, width), moves


def export(model, route, path):
    example = inputs(2, 11, 14)
    if route == "TorchScript":
        axes = dict.fromkeys(["x", "moves"], {0: "batch", 2: "height", 3: "width"})  # noqa: RUF024
        torch.onnx.export(model, example, path, dynamo=False, input_names=[*axes], dynamic_axes=axes)
        return
    shapes = [dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)] * 2
    if route == "a module":
        torch.onnx.export(model, example, path, dynamo=True, dynamic_shapes=shapes)
    else:
        torch.onnx.export(torch.export.export(model, example, dynamic_shapes=shapes), (), path, dynamo=True)


NEWER = [pytest.param(route, marks=pytest.mark.slow) for route in ("a module", "an exported program")]


@pytest.mark.parametrize("route", [*NEWER, "TorchScript"])
def test_onnx_has_standard_operators_any_size_and_the_same_values(route, tmp_path):
    runtime = runtime_for(route)
    model, path = Uses().eval(), str(tmp_path / "model.onnx")
    export(model, route, path)
    kinds = standard_operators(path)
    assert (kinds.count("GridSample"), kinds.count("ScatterElements")) == (6, 8)
    session = runtime.InferenceSession(path)
    for x, moves in inputs(1, 5, 7), inputs(3, 12, 9):  # The first one's last level is a single pixel.
        outputs = map(torch.from_numpy, session.run(None, {"x": x.numpy(), "moves": moves.numpy()}))
        for actual, (name, expected) in zip(outputs, model.uses(x, moves).items(), strict=True):
            tolerance = 1e-4 if expected.dtype == torch.float32 else 4e-3
            assert_close({name: actual}, {name: expected}, rtol=tolerance, atol=tolerance)
