"""Code that we did not write, with and without accelops. `ci/leg clients` runs it."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from models import BUILDERS, pair
from samples import python

from accelops._core.audit import audit as audited


def results(run, model):
    torch.manual_seed(0)
    output = run(model)
    parameters = [each for each in model.parameters() if each.requires_grad]
    grads = torch.autograd.grad(output, parameters, torch.randn_like(output), materialize_grads=True)
    return output.detach(), torch.cat([grad.flatten() for grad in grads])


@pytest.fixture(autouse=True)
def _steady_warp(monkeypatch):
    """LiteFlowNet masks each pixel whose four bilinear weights sum to less than 1, which the last bit decides."""
    lifted = SimpleNamespace(grid_sample=lambda *args, **named: F.grid_sample(*args, **named) * (1 + 1e-9))
    monkeypatch.setattr(import_module("ptlflow.models.liteflownet.warp"), "F", lifted)


@pytest.mark.parametrize("name", BUILDERS)
def test_accelerate_changes_no_output_and_no_gradient(name, monkeypatch):
    """In float64, since deep models with random weights magnify float32's rounding."""
    monkeypatch.setattr("models.SIZE", (192, 256))
    monkeypatch.setattr("models.BATCH", 2)
    original, accelerated, run = pair(name)
    with audited() as theirs:
        expected = results(run, original.double())
    with audited() as ours:
        actual = results(run, accelerated.double())
    assert not theirs.kernels
    operators = {"flow": "correlation", "classifier": "depthwise_conv2d", "detector": "ms_deform_attn"}
    wanted = operators[BUILDERS[name].__name__]
    assert f"cpu:{wanted}_backward" in " ".join(ours.kernels)
    for found, value in zip(actual, expected, strict=True):
        assert (found - value).abs().max() < 1e-8 * value.abs().max()


UNMODIFIED = """
import sys, torch, ptlflow, mmcv.ops, mmengine.utils.dl_utils
from ptlflow.utils.correlation import IterSpatialCorrelationSampler
from accelops import conv2d_gradfix
from accelops._core.audit import audit as audited

for name in "pwcnet", "liteflownet":
    with audited() as audit:
        ptlflow.get_model(name).eval()({"images": torch.rand(1, 2, 3, 128, 192)})
    assert audit.kernels == ["cpu:correlation_sweep"] * 5, audit.kernels

assert mmengine.utils.dl_utils.mmcv_full_available() and mmcv.ops.conv2d is conv2d_gradfix.conv2d
inputs = [torch.randn(2, 5, 9, 11, dtype=torch.float64, requires_grad=True) for _ in range(2)]
with audited() as audit:
    layers = mmcv.ops.Correlation(1, 2, 2, 1, 1, 3), IterSpatialCorrelationSampler(1, 5, 2, 1, 1, 3)
    outputs = [layer(*inputs) for layer in layers]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in outputs))
assert len(audit.kernels) == 2

x, b, taps = inputs[0], torch.randn(5, dtype=torch.float64), torch.rand(4)
for name, arguments in {
    "upfirdn2d": (taps, 2, 1, [2, 1, 3, 0]),
    "bias_act": (b, 1, "lrelu"),
    "filtered_lrelu": (taps, taps, b, 2, 2, 3),
}.items():
    found = []
    for use_custom_op in False, True:
        with audited() as audit:
            y = getattr(mmcv.ops, name)(x, *arguments, use_custom_op=use_custom_op)
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append([y, first, *torch.autograd.grad(first.square().sum(), x)])
        assert any(kernel.startswith(f"cpu:{name}") for kernel in audit.kernels) == use_custom_op, audit.kernels
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)  # The reference rounds its filter to float32.
"""


def test_ptlflow_and_mmcv_lite_run_on_the_stand_ins(tmp_path):
    (tmp_path / "script.py").write_text(UNMODIFIED)
    process = python("-m", "accelops", "run", tmp_path / "script.py")
    assert process.returncode == 0, process.stderr[-3000:]
