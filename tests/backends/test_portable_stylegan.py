"""What is particular to the portable kernels of StyleGAN's operators: their sign bits, and their ways to convolve."""

import math
import random
from unittest import mock

import pytest
import torch
from samples import OPERATORS, SMALL_CASES, drawn, named, results

import accelops
from accelops._benchmark.measure import aten_calls, peak_bytes
from accelops._core.audit import audit as audited
from accelops._core.signature import Call
from accelops.extend import Extent
from accelops.ops._filtered_lrelu import Options, in_steps, kernels
from accelops.ops._fir import Resampling

pytestmark = pytest.mark.accel("portable")

ACTIVATIONS = "bias_act", "filtered_lrelu"


@pytest.mark.parametrize("halving", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_bit_is_the_definitions(backend, name, halving):
    operator, compared = OPERATORS[name], 0
    for case in (case for op, case in SMALL_CASES if op is operator and case.exact and all(case.extent)):
        operands = operator.filled(drawn(operator, case, torch.float32, 0)[1:])
        expected = operator.results(Call(operands, case.options), torch.float32)[1]
        if expected is not None:
            with audited(halving):
                assert torch.equal(operator.run(operands, case.options)[1], expected), case.name
            compared += 1
    assert compared > 10


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_inference_computes_no_bits(backend, name):
    def compares(requires_grad):
        with mock.patch("torch.le", wraps=torch.le) as le:
            call(torch.ones(1, 2, 8, 8, requires_grad=requires_grad))
        return le.called

    _, call = OPERATORS[name].suite.tiny
    assert compares(requires_grad=True)
    assert not compares(requires_grad=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_clamp_that_is_reached_keeps_within_the_calls(backend, name, dtype):
    """The benchmark's rows may never reach theirs, and the CPU then skips its bits."""
    x, b, f = torch.randn(6, 16, 64, 64, dtype=dtype, requires_grad=True), torch.ones(16), torch.rand(12)
    b.requires_grad_()

    def call():
        if name == "bias_act":
            return accelops.bias_act(x, b, act="lrelu", clamp=0.5)
        return accelops.filtered_lrelu(x, f, f, b, up=2, down=2, padding=(9, 8, 9, 8), clamp=0.5)

    y = call()
    grad = torch.ones_like(y)
    assert 20 < aten_calls(call) <= 40
    assert 20 < aten_calls(lambda: torch.autograd.grad(y, (x, b), grad, retain_graph=True)) <= 60


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_pass_of_a_second_gradient_keeps_within_the_calls(backend, name):
    operator = OPERATORS[name]
    case = named(operator, "fixed-signs")
    case = case.replace(extent=Extent(6, 16, 64, 64), exact=True)
    operands = drawn(operator, case, torch.bfloat16, 0)[1:]
    assert 20 < aten_calls(lambda: operator.run(operands, case.options)) <= 40


def test_the_fine_map_is_never_whole(backend):
    options = Options(up=2, down=2, padding=(9, 8, 9, 8), clamp=1)
    grad, x, f = torch.randn(1, 32, 62, 62), torch.randn(1, 32, 64, 64), torch.rand(12)
    ours = peak_bytes(
        lambda: results(lambda x: accelops.filtered_lrelu(x, f, f, None, *options[:-1]), grad, [x]), x.device
    )
    composed = peak_bytes(lambda: results(lambda x: in_steps(x, f, f, None, None, options)[0], grad, [x]), x.device)
    assert ours < composed / 3


@pytest.mark.parametrize("flip_filter", [False, True])
@pytest.mark.parametrize(("up", "taps"), [(1, 3), (2, 2), (2, 12), (3, 6), (4, 24)])
def test_an_accelerators_upsampling_is_the_definition_and_spreads_no_nan(backend, monkeypatch, up, taps, flip_filter):
    operator = OPERATORS["filtered_lrelu"]
    monkeypatch.setattr(kernels, "may_round", lambda plan: True)
    x, f = torch.randint(-3, 4, (2, 2, 9, 11)).float(), torch.randint(1, 4, (taps,)) * torch.tensor(0.25)
    x[0, 0, 4, 5], x[0, 1, 0, 0], x[1, 0, 8, 3] = math.nan, math.inf, -math.inf
    for before in range(-5, taps + 5):
        padding = before, taps, taps - before, before + 1
        options = operator.parse(up=up, padding=padding, gain=1, slope=0.5, clamp=8, flip_filter=flip_filter)
        operands = x, f, None, None, None
        expected = operator.results(Call(operands, options), torch.float32)
        torch.testing.assert_close(operator.run(operands, options), expected, rtol=0, atol=0, equal_nan=True)


def test_narrow_maps_with_any_strides_on_their_short_axes(backend):
    """PyTorch's convolution has faults there, and guesses a memory format from such strides."""
    choose = random.Random(0).choice
    for _ in range(200):
        shape = [choose(sizes) for sizes in ([1, 2], [1, 3, 16], [1, 2, 7], [1, 2, 33])]
        order = choose([(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 3, 2)])
        x = torch.empty_permuted(shape, order).random_(-3, 4)
        f = torch.randint(1, 4, choose([(1,), (3,), (1, 3), (3, 1), (2, 2)])).float()
        up, down = ((choose([1, 2]), choose([1, 2])) for _ in range(2))
        resampling = Resampling(up, down, (choose([1, 6]), choose([1, 5]), choose([1, 6]), 1), choose([False, True]))
        grad = torch.empty_permuted(resampling.output_shape(shape, f.shape), order).random_(-3, 4)
        actual = results(lambda x, f=f, each=resampling: accelops.upfirdn2d(x, f, *each), grad, [x])
        expected = results(lambda x, f=f, each=resampling: each.by_taps(x, f), grad, [x])
        assert all(map(torch.equal, actual, expected)), (shape, order, f.shape, resampling)


@pytest.mark.skipif(not hasattr(torch.backends.mkldnn, "conv"), reason="this torch cannot lower oneDNN's convolutions")
def test_a_lowered_convolution_is_declared(backend):
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        with audited() as audit:
            accelops.upfirdn2d(torch.ones(1, 2, 3, 3))
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    assert audit.kernels == ["portable:vendor_upfirdn2d"]


def test_a_value_at_a_rounded_clamp_has_no_gradient(backend):
    x = torch.tensor([0.7, 0.5])  # In float32, 0.7 is rounded down.
    assert results(lambda x: accelops.bias_act(x, clamp=0.7), torch.ones(2), [x])[1].tolist() == [0, 1]


def test_the_largest_clamp_is_taken_with_a_small_gain(backend):
    x = torch.rand(1, 2, 8, 8)
    assert torch.equal(accelops.filtered_lrelu(x, gain=0.25, clamp=3e38), x / 4)
