"""What the deformable convolution's cases cannot show."""

import math
import random
from functools import partial

import pytest
import torch
from samples import drawn, placed, results, results_on

import accelops
from accelops._benchmark.measure import peak_bytes
from accelops._core import audit, backends
from accelops.ops._deform_conv2d import op
from accelops.ops._deform_conv2d.cases import case

native = pytest.mark.accel("cpu", "cuda*", "rocm*")


@pytest.mark.parametrize(("open_border", "slope"), [(False, 5), (True, 0)])
@pytest.mark.parametrize("axis", [0, 1], ids=["y", "x"])
def test_a_tap_at_exactly_minus_one_has_the_slope_from_the_right_unless_the_border_is_open(
    device, axis, open_border, slope
):
    input = torch.tensor([[[[5.0, 7.0], [11.0, 13.0]]]], device=device)
    offset = torch.zeros(1, 2, 1, 1, device=device)
    offset[0, axis] = -1
    one = torch.ones(1, 1, 1, 1, device=device)
    call = partial(accelops.deform_conv2d, weight=one, stride=2, open_border=open_border)
    output, grad_input, grad_offset = results(call, one, [input, offset])
    assert not output.any()
    assert not grad_input.any()
    assert grad_offset.flatten().tolist() == [slope * (each == axis) for each in (0, 1)]


@native
@pytest.mark.parametrize("depth", [3, 8])
def test_a_nan_reaches_only_what_reads_it(device, depth):
    """The spoiled tap lies half a pixel outside a corner, beside pixels that a cell inside the map would cover."""
    input = torch.ones(1, depth, 4, 4, device=device)
    input[0, :, 1, 1] = math.nan
    offset = torch.full((1, 2, 2, 2), -0.5, device=device)
    grad = torch.ones(1, 1, 2, 2, device=device)
    grad[0, 0, 0, 0] = math.nan
    call = partial(accelops.deform_conv2d, weight=input.new_ones(1, depth, 1, 1), stride=2)
    output, grad_input, grad_offset = results(call, grad, [input, offset])
    assert output.isnan().nonzero().tolist() == [[0, 0, 1, 1]]
    assert grad_input[0, -1].isnan().nonzero().tolist() == [[0, 0]]
    assert grad_offset[0].isnan().any(0).tolist() == [[True, False], [False, True]]


@pytest.mark.accel("cuda*", "rocm*")
@pytest.mark.parametrize(
    ("options", "outlier"),
    [
        ({}, 0),
        ({"channels_last": True, "open_border": True}, 0),
        ({"stride": (2, 1), "dilation": (3, 1), "padding": (40, 1)}, 0),
        ({}, 50),
        ({}, math.nan),
    ],
    ids=["plain", "channels-last", "padded", "far", "nan"],
)
def test_many_tiles_give_the_values_of_one(backend, options, outlier):
    tall = case("tall", (2, 8, 64, 4), 3, offset_groups=2, **options).replace(exact=True)
    tensors = placed(op, tall, drawn(op, tall, torch.float32, 0), backend.device)
    tensors[2][-1, 0, 0, 0] = outlier
    expected = results_on(backends.KNOWN["reference"], op, tensors, tall.options)
    with audit.audit(halving=True) as record:
        actual = results_on(backend, op, tensors, tall.options)
    assert sum("columns_backward" in kernel for kernel in record.kernels) == 8
    assert all(map(torch.equal, actual, expected))


@pytest.mark.accel("cpu")
@pytest.mark.parametrize("seed", range(24))
def test_the_cpus_blocks_chunks_and_rounds_give_the_exact_values_for_any_gradients(backend, seed, set_threads):
    draw = random.Random(seed)
    groups, offset_groups = draw.choice([(1, 1), (1, 2), (1, 5), (2, 1), (3, 2), (4, 4)])
    channels = math.lcm(groups, offset_groups) * draw.choice([1, 3, 8, 37])
    extent = draw.choice([1, 2, 3, 9]), channels, draw.randint(3, 30), draw.choice([3, 17, 55])
    layer = case(
        "drawn",
        extent,
        outputs=groups * draw.choice([1, 7, 16, 70]),
        kernel_size=draw.choice([1, 3, (2, 5)]),
        groups=groups,
        offset_groups=offset_groups,
        stride=draw.choice([1, (2, 1), 3]),
        channels_last=draw.random() < 0.5,
    ).replace(exact=True)
    tensors = placed(op, layer, drawn(op, layer, torch.float64, seed), backend.device)
    with backends.using(backends.KNOWN["portable"]):
        expected = [*op.run(tensors[1:], layer.options), *op.run(tensors, layer.options, needs=[True] * 5)]
    for threads in 1, 2, 5:
        set_threads(threads)
        needs = [draw.random() < 0.6 for _ in range(5)]
        found = [*op.run(tensors[1:], layer.options), *op.run(tensors, layer.options, needs=needs)]
        assert [each is not None for each in found] == [True, *needs]
        assert all(each is None or torch.equal(each, right) for each, right in zip(found, expected, strict=True))


@native
def test_a_flow_may_carry_the_taps_anywhere(backend):
    """Pixels 16 rows or 32 columns apart share one of a GPU's lists."""
    scattered = case("scattered", (1, 4, 40, 70), 2, stride=(8, 4)).replace(exact=True)
    tensors = placed(op, scattered, drawn(op, scattered, torch.float32, 0), backend.device)
    tensors[2].add_(9)
    expected = results_on(backends.KNOWN["reference"], op, tensors, scattered.options)
    assert all(map(torch.equal, results_on(backend, op, tensors, scattered.options), expected))


@pytest.mark.accel("cpu", "portable")
@pytest.mark.parametrize(("channels", "outputs", "width"), [(1, 1, 150), (1, 5, 150), (3, 1, 150), (150, 3, 1)])
def test_thin_products_are_right_at_a_size_that_portable_gives_to_onednn(backend, channels, outputs, width):
    thin = case("thin", (1, channels, 150, width), outputs, kernel_size=1, padding=0).replace(exact=True)
    tensors = drawn(op, thin, torch.float32, 0)
    expected = results_on(backends.KNOWN["reference"], op, tensors, thin.options)
    assert all(map(torch.equal, results_on(backend, op, tensors, thin.options), expected))


@pytest.mark.accel("cpu")
@pytest.mark.parametrize("size", [(256, 256), (1, 2**16)], ids=["square", "one-row"])
def test_the_columns_never_exist_at_once(device, size, set_threads):
    set_threads(2)
    input, offset, weight = torch.ones(1, 32, *size), torch.zeros(1, 50, *size), torch.ones(1, 32, 5, 5)
    work = partial(results, partial(accelops.deform_conv2d, padding=2), input[:, :1], [input, offset, weight])
    assert peak_bytes(work, device) < 4 * (input.nbytes + offset.nbytes) < 25 * input.nbytes / 2


@pytest.mark.accel("cpu")
def test_a_map_of_more_than_2_to_the_31_elements(device):
    """Only its corners are read."""
    side = math.isqrt(2**31) + 2
    input = torch.empty(1, 1, side, side)
    input[..., :2, :2], input[..., :2, -2:], input[..., -2:, :2], input[..., -2:, -2:] = 1, 2, 3, 4
    output = accelops.deform_conv2d(input, torch.zeros(1, 2, 2, 2), torch.ones(1, 1, 1, 1), stride=side - 1)
    assert output.flatten().tolist() == [1, 2, 3, 4]
