"""`accelops.testing.assert_matches_cpu`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from samples import Altered, sample

import accelops
from accelops import _backend
from accelops._dispatch import OPERATORS
from accelops.testing import assert_matches_cpu


def test_a_layer_matches_and_is_left_as_it_was(accel_device, accel_dtype):
    layer, x = accelops.nn.DynamicconvLayer(16, 3, weight_softmax=True, num_heads=2), torch.randn(9, 2, 16)
    before = copy.deepcopy((layer.state_dict(), x))
    assert_matches_cpu(layer, x, device=accel_device, dtype=accel_dtype)
    torch.testing.assert_close((layer.state_dict(), x), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize(("backward", "name"), [(False, "output"), (True, r"the gradient of input\[0\] at ")])
def test_the_worst_element_is_named_and_the_cpu_is_not_the_backend_in_effect(backward, name):
    def nudged(run, plan, inputs):
        outputs = run(plan, inputs)
        if plan.backward == backward:
            outputs[0][1, 0, 1] += 0.01
            outputs[0][0, 1, 0] += 0.5
        return outputs

    call, _, inputs = sample(OPERATORS["dynamic_conv1d"])
    with _backend.using(Altered("faulty", nudged)):
        with pytest.raises(AssertionError, match=rf"float32 on cpu .* 0\.0001:\n  {name}\[0, 1, 0\] is .*\(2 wrong"):
            assert_matches_cpu(call, *inputs, dtype=torch.float32)
        for tolerance in 2, {torch.float32: 2}:
            assert_matches_cpu(call, *inputs, dtype=torch.float32, tolerance=tolerance)
        assert_matches_cpu(call, *inputs, device="portable")
        if backward:
            assert_matches_cpu(call, *inputs, gradients=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.detach() if x.dtype == torch.float32 else x, r"the gradient of input\[0\] at \[\d\] is 0\.0"),
        (lambda x: x * math.nan, r"output\[0\] is nan"),
        (lambda x: x * 1e38 * 1e3, r"output\[\d\] is inf"),
        (lambda x: x[: x.itemsize // 4], r"the shapes are {'output': \[1\]}, expected {'output': \[2\]}"),
        (lambda x: {"a": (x, torch.tensor(x.itemsize))}, r"output\['a'\]\[1\]\[\] is 4, expected 8"),
    ],
)
def test_each_kind_of_difference_fails(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_cpu(function, torch.tensor([1.0, 2.0, 3.0]), device="cpu")


def test_what_ordinary_code_does_is_no_mismatch():
    x = torch.randn(8, 4, 6, 6)
    assert_matches_cpu(torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4)), x, device="cpu")
    assert_matches_cpu(torch.nn.Linear(6, 2).forward, x, device="cpu", dtype=torch.bfloat16)
    assert_matches_cpu(lambda x: x.relu_().masked_fill(x > 1, -math.inf), x, device="cpu")
    assert_matches_cpu(lambda x: (torch.fft.rfft(x), x.argmax(), x[:0], None), x, device="cpu")
    logits, labels, weights = torch.randn(5, 3, requires_grad=True), torch.arange(5) % 3, torch.rand(3)
    assert_matches_cpu(F.cross_entropy, logits, labels, kwargs={"weight": weights}, device="cpu")
    assert x.min() < 0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (torch.nn.Dropout(), {}, r"draws random numbers; call \.eval\(\)"),
        (lambda x: 1, {}, "returns no tensor"),
        (torch.sin, {"device": "cuda:99"}, "device 'cuda:99' is not usable"),
        (torch.sin, {"dtype": "half"}, "dtype is 'half'; pass one of"),
        (torch.sin, {"tolerance": math.nan}, "tolerance is nan; pass a finite number"),
    ],
)
def test_a_check_that_could_say_nothing_is_refused(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        assert_matches_cpu(function, torch.ones(4), **arguments)
