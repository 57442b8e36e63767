"""bias_act at its ties and its extremes, with values that follow from the formulas, and over shapes and axes."""

import math
import random

import pytest
import torch
from samples import assert_agrees, saved_results

import accelops
from accelops._core import backends
from accelops._core.definition import DTYPES
from accelops.ops._bias_act import cases, op
from accelops.ops._bias_act.activations import SMOOTH
from accelops_backends.cpu import Cpu

NATIVE = pytest.mark.accel("cpu", "cuda*", "rocm*")
SELU_SCALE = 1.0507009873554805
SELU_DEPTH = 1.7580993408473768  # the scale times alpha
HUGE = 2.0**100


def with_derivatives(t, device, dtype=torch.float32, **options):
    """The result at t and its first two derivatives. There are whole vectors of t, and a few more."""
    x = torch.full((1, 1, 3, 17), t - 1, dtype=dtype, device=device, requires_grad=True)
    b = torch.ones(1, dtype=dtype, device=device, requires_grad=True)
    y = accelops.bias_act(x, b, **{"gain": 1} | options)
    first, grad_b = torch.autograd.grad(y.sum(), (x, b), create_graph=True)
    (second,) = torch.autograd.grad(first.sum() + 0 * x.sum(), x)
    torch.testing.assert_close(grad_b, 51 * first[0, 0, 0, :1], equal_nan=True)
    for tensor in y, first, second:
        torch.testing.assert_close(tensor, tensor[0, 0, 0, 0].expand_as(tensor), equal_nan=True)
    return [tensor[0, 0, 0, 0].item() for tensor in (y, first, second)]


@pytest.mark.parametrize(
    ("act", "expected"),
    {
        "linear": [0, 1, 0],
        "relu": [0, 0, 0],
        "lrelu": [0, 0.2, 0],
        "tanh": [0, 1, 0],
        "sigmoid": [0.5, 0.25, 0],
        "elu": [0, 1, 1],
        "selu": [0, SELU_DEPTH, SELU_DEPTH],
        "softplus": [math.log(2), 0.5, 0.25],
        "swish": [0, 0.5, 0.5],
    }.items(),
)
def test_at_zero_the_derivatives_are_those_from_the_left(device, act, expected):
    assert with_derivatives(0, device, act=act) == pytest.approx(expected)


@pytest.mark.parametrize("gain", [2, -2])
@pytest.mark.parametrize(
    ("act", "t", "value", "slope"),
    [
        ("linear", -3, -3, 1),
        ("relu", 3, 3, 1),
        ("lrelu", -8, -2, 0.25),
        ("tanh", 0, 0, 1),
        ("sigmoid", 0, 0.5, 0.25),
        ("elu", 3, 3, 1),
        ("selu", 1, SELU_SCALE, SELU_SCALE),
        ("softplus", 64, 64, 1),
        ("swish", 64, 64, 1),
    ],
)
def test_the_gradient_ends_exactly_at_the_clamp(device, act, t, value, slope, gain):
    options = {"act": act, "alpha": 0.25, "gain": gain}
    tie = abs(gain * value)
    assert with_derivatives(t, device, clamp=tie, **options) == pytest.approx([gain * value, 0, 0])
    inside = with_derivatives(t, device, clamp=tie + 2**-14, **options)
    assert inside == pytest.approx([gain * value, gain * slope, 0])


def test_the_gradient_of_linear_knows_of_the_clamp(device):
    x = torch.tensor([[-9.0, -3, -2, 0, 1, 9]], device=device, requires_grad=True)
    b = torch.ones(1, device=device, requires_grad=True)
    y = accelops.bias_act(x, b, dim=0, clamp=2)
    grad_x, grad_b = torch.autograd.grad(y, (x, b), torch.full_like(y, 3))
    assert y.tolist() == [[-2, -2, -1, 1, 2, 2]]
    assert grad_x.tolist() == [[0, 0, 3, 3, 0, 0]]
    assert grad_b.tolist() == [6]


@pytest.mark.parametrize("act", ["linear", "lrelu", "swish"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_result_that_rounds_to_the_clamp_keeps_its_gradient(device, dtype, act):
    options = {"act": act, "gain": math.sqrt(2), "clamp": 256}
    assert with_derivatives(181, device, dtype, **options)[:2] == [256, 1.4140625]  # from 255.97
    assert with_derivatives(182, device, dtype, **options)[:2] == [256, 0]


@pytest.mark.parametrize("t", [HUGE, math.inf])
@pytest.mark.parametrize(
    ("act", "left", "right"),  # Each end is a line, with its value at 0 and its slope.
    [
        ("linear", (0, 1), (0, 1)),
        ("relu", (0, 0), (0, 1)),
        ("lrelu", (0, 0.2), (0, 1)),
        ("tanh", (-1, 0), (1, 0)),
        ("sigmoid", (0, 0), (1, 0)),
        ("elu", (-1, 0), (0, 1)),
        ("selu", (-SELU_DEPTH, 0), (0, SELU_SCALE)),
        ("softplus", (0, 0), (0, 1)),
        ("swish", (0, 0), (0, 1)),
    ],
)
def test_huge_and_infinite_arguments_reach_the_asymptotes(device, act, left, right, t):
    for end, (offset, slope) in (-t, left), (t, right):
        expected = [end * slope if slope else offset, slope, 0]
        if act == "swish" and t == math.inf:  # Its formulas multiply the infinity by 0.
            expected = [math.nan if end < 0 else end, math.nan, math.nan]
        assert with_derivatives(end, device, act=act) == pytest.approx(expected, nan_ok=True)
        if slope:
            assert with_derivatives(end, device, act=act, clamp=5) == [math.copysign(5, end), 0, 0]


@pytest.mark.parametrize("act", ["linear", "relu", "lrelu", *SMOOTH])
def test_a_nan_survives_the_clamp(device, act):
    assert math.isnan(with_derivatives(math.nan, device, act=act, clamp=5)[0])


@pytest.mark.parametrize("act", SMOOTH)
@pytest.mark.parametrize("isa", Cpu().runnable)
def test_each_instruction_sets_own_exponential_is_within_a_few_roundings_even_of_a_tiny_result(isa, act):
    sizes = torch.cat([torch.logspace(-30, 0, 2000), torch.linspace(1, 80, 20_000)])
    x = torch.cat([sizes, -sizes])
    with backends.using(Cpu(isa=isa)):
        actual = accelops.bias_act(x, act=act, gain=1)
    torch.testing.assert_close(actual.double(), SMOOTH[act](x.double(), 0), rtol=6 * 2.0**-24, atol=0)


@pytest.mark.accel("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_output_too_large_for_the_cache_equals_its_parts(device, set_threads, dtype):
    set_threads(2)
    sample = torch.randn(1, 4, 512, 515, dtype=dtype)
    b = torch.randn(4, dtype=dtype)

    def passes(x):
        y = accelops.bias_act(x.requires_grad_(), b, act="lrelu", clamp=2)
        return y, *torch.autograd.grad(y, x, x)

    wholes = passes(sample.repeat(32 // dtype.itemsize, 1, 1, 1))
    assert wholes[0].nbytes > 32 << 20
    for whole, part in zip(wholes, passes(sample), strict=True):
        assert torch.equal(whole, part.expand_as(whole))


@NATIVE
@pytest.mark.parametrize("seed", range(4))
def test_any_shape_axis_and_layout_agrees_with_float64(backend, seed):
    draw = random.Random(seed)
    for _ in range(25):
        shape = [draw.choice([1, 2, 3, 4, 5, 8]) for _ in range(draw.choice([1, 2, 3, 4, 4, 4, 5]))]
        for most in 24, 300:
            axis = draw.randrange(len(shape))
            shape[axis] = min(draw.randint(1, most), 20_000 * shape[axis] // math.prod(shape))
        act = draw.choice(["lrelu", "lrelu", "relu", "linear", draw.choice([*SMOOTH])])
        case = cases.case(
            "drawn",
            tuple(shape),
            bias=draw.random() < 0.9,
            fixed=act in ("relu", "lrelu") and draw.random() < 0.3,
            dim=draw.randrange(-len(shape), len(shape)),
            act=act,
            clamp=draw.choice([None, 2]),
            derivative=act in SMOOTH and draw.random() < 0.3,
            channels_last=len(shape) == 4 and draw.random() < 0.5,
            layout=draw.choice(["contiguous", "contiguous", "permuted", "sliced", "expanded", "shuffled"]),
        )
        case = case.replace(exact=act not in SMOOTH, mixed=draw.random() < 0.3)
        assert_agrees(backend, op, case, draw.choice(DTYPES), seed)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (2, 3, 5, 7), (4, 3, 5, 7), (1, 3, 17, 21), (8, 3, 17, 21)], ids=str)
def test_the_signs_have_the_definitions_bytes(device, shape, channels_last):
    options = op.parse(act="lrelu", clamp=2, channels_last=channels_last)
    x, b = torch.randint(-4, 4, shape).float(), torch.randint(-1, 2, shape[1:2]).float()
    (actual,) = saved_results(op, [x.to(device), b.to(device), None], options)
    with backends.using(backends.find("reference")):
        (expected,) = saved_results(op, [x, b, None], options)
    assert torch.equal(actual.cpu(), expected)
