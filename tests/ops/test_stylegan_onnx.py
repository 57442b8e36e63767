"""A model of StyleGAN's three operators, exported to ONNX by each route and run in onnxruntime."""

from typing import get_args

import pytest
import torch
from onnx_runs import runtime_for, standard_operators
from torch import nn
from torch.testing import assert_close

from accelops import bias_act, filtered_lrelu, upfirdn2d
from accelops.ops._bias_act.activations import Name

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Constant folding"
)


class Uses(nn.Module):
    """Each use is an output of its own, so that a failure names it. The filters stay float32, as in StyleGAN."""

    def __init__(self):
        super().__init__()
        self.register_buffer("planar", torch.randn(3, 4) / 4)
        self.register_buffer("separable", torch.randn(6) / 2)
        self.bias = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return tuple(self.uses(x).values())

    def uses(self, x):
        return self.in_any_dtype(x) | self.in_any_dtype(x.half()) | self.others(x)

    def in_any_dtype(self, x):
        planar, separable, b = self.planar, self.separable, self.bias
        return {
            f"up and down in {x.dtype}": upfirdn2d(x, planar, up=(3, 2), down=(2, 3), padding=(4, -1, -2, 3), gain=2),
            f"clamped in {x.dtype}": bias_act(x, b, act="lrelu", clamp=1),
            f"fused in {x.dtype}": filtered_lrelu(x, separable, planar, b, 2, 2, padding=(5, 4, -1, 6), clamp=1),
        }

    def others(self, x):
        planar, separable, b = self.planar, self.separable, self.bias
        wide = x * 10  # This reaches into the activations' flat ends.
        return {
            "blurred": upfirdn2d(x, planar, padding=(2, 1, 1, 1), flip_filter=True),
            "separable up": upfirdn2d(x, separable, up=2, padding=(3, 2, 3, 2), gain=4),
            "separable down": upfirdn2d(x, separable, down=2, padding=(-1, 3)),
            "no filter": upfirdn2d(x, up=(1, 2), down=(3, 1), padding=(1, -1, 0, 2)),
            "fused with no filter": filtered_lrelu(x, slope=0),
            "no bias": bias_act(x, clamp=0.5),
            "last axis": bias_act(x.movedim(1, 3), b, dim=-1, act="lrelu", alpha=-2, gain=-1),
            **{act: bias_act(wide, b, act=act) for act in get_args(Name)},
        }


def images(batch):
    return torch.randn(batch, 3, 8, 9)


def export(model, route, path):
    if route == "TorchScript":
        torch.onnx.export(model, images(2), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    elif route == "a module":
        torch.onnx.export(model, (images(2),), path, dynamo=True, dynamic_shapes=({0: "batch"},))
    else:
        program = torch.export.export(model, (images(2),), dynamic_shapes=({0: torch.export.Dim("batch", max=1024)},))
        torch.onnx.export(program, (), path, dynamo=True)


@pytest.mark.parametrize("route", ["a module", "an exported program", "TorchScript"])
def test_onnx_has_standard_operators_any_batch_size_and_the_same_values(route, tmp_path):
    runtime = runtime_for(route)
    model, path = Uses().eval(), str(tmp_path / "model.onnx")
    export(model, route, path)
    assert standard_operators(path)
    session = runtime.InferenceSession(path)
    for x in images(1), images(3):
        outputs = map(torch.from_numpy, session.run(None, {"x": x.numpy()}))
        for actual, (name, expected) in zip(outputs, model.uses(x).items(), strict=True):
            tolerance = 1e-5 if expected.dtype == torch.float32 else 4e-3  # Each exported step rounds to the half type.
            assert_close({name: actual}, {name: expected}, rtol=tolerance, atol=tolerance)
