"""Seeded searches over the geometries of `upfirdn2d` and `filtered_lrelu`. `--hypothesis-profile long` goes further."""

import math

import pytest
import torch
from samples import assert_agrees, drawn, results, results_on

import accelops
from accelops._core import backends
from accelops._core.definition import DTYPES
from accelops.ops._filtered_lrelu import cases as _filtered_lrelu
from accelops.ops._upfirdn2d import cases as _upfirdn2d

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

FACTORS = st.sampled_from([1, 1, 2, 2, 3, 4, 5])
TAPS = st.integers(1, 9) | st.sampled_from([4, 12])
FILTERS = st.none() | st.tuples(TAPS) | st.tuples(st.integers(1, 6), TAPS)
PADDINGS = st.tuples(*[st.integers(-4, 13)] * 4)
LAYOUTS = st.sampled_from(["contiguous", "contiguous", "permuted", "permuted", "sliced", "expanded", "shuffled"])
# Many channels of a small map, a few of a wide one, or a tall one.
EXTENTS = st.one_of(
    st.tuples(st.integers(1, 2), st.integers(1, 35), st.integers(1, 7), st.integers(1, 11)),
    st.tuples(st.just(1), st.integers(1, 4), st.integers(1, 11), st.integers(12, 140)),
    st.tuples(st.just(1), st.integers(1, 2), st.integers(12, 90), st.integers(1, 20)),
)


def spanning(padding, extent, up, taps):
    """With as much more on the far sides as an output needs."""
    x0, x1, y0, y1 = padding
    return x0, max(x1, taps[0] - extent[3] * up[0] - x0), y0, max(y1, taps[1] - extent[2] * up[1] - y0)


def sides(f):
    return (1, 1) if f is None else (f[-1], f[0])


def options_for_all(draw):
    return {"flip_filter": draw(st.booleans()), "layout": draw(LAYOUTS), "channels_last": draw(st.booleans())}


@st.composite
def resamplings(draw):
    usual = st.tuples(st.sampled_from([(4, 4), (12,)]), st.sampled_from([(1, 1), (2, 1), (1, 2)]))
    usual = usual.map(lambda each: (each[0], *[(factor, factor) for factor in each[1]]))
    f, up, down = draw(usual | st.tuples(FILTERS, st.tuples(FACTORS, FACTORS), st.tuples(FACTORS, FACTORS)))
    extent = draw(EXTENTS)
    padding = spanning(draw(PADDINGS), extent, up, sides(f))
    options = {"up": up, "down": down, "padding": padding, "gain": draw(st.sampled_from([1, 4, -0.5]))}
    return _upfirdn2d.op, _upfirdn2d.case("drawn", extent, f, **options, **options_for_all(draw))


@st.composite
def activations(draw):
    usual = st.tuples(st.sampled_from([2, 4]), st.sampled_from([(12,), (12, 12)]))
    usual = usual.map(lambda each: ((6 * each[0],), each[1], each[0], 2))
    fu, fd, up, down = draw(usual | st.tuples(FILTERS, FILTERS, FACTORS, FACTORS))
    extent = draw(EXTENTS)
    span = [first + second - 1 for first, second in zip(sides(fu), sides(fd), strict=True)]
    options = {
        "up": up,
        "down": down,
        "padding": spanning(draw(PADDINGS), extent, (up, up), span),
        "slope": draw(st.sampled_from([0.25, 0, 1, 2])),
        "clamp": draw(st.sampled_from([4, None, 0.5])),
        "bias": draw(st.booleans()),
        "fixed": draw(st.integers(0, 3)) == 0,
    }
    return _filtered_lrelu.op, _filtered_lrelu.case("drawn", extent, fu, fd, **options, **options_for_all(draw))


each_search = pytest.mark.parametrize("search", [resamplings, activations])


@each_search
@hypothesis.given(data=st.data(), dtype=st.sampled_from([torch.float32, *DTYPES]), exact=st.booleans())
def test_any_geometry_agrees_with_float64(tuned, search, data, dtype, exact):
    operator, case = data.draw(search())
    assert_agrees(tuned, operator, case.replace(exact=exact, mixed=data.draw(st.booleans())), dtype)


@each_search
@hypothesis.given(data=st.data(), which=st.sampled_from([0, 1]))
def test_a_nan_reaches_only_the_outputs_that_read_it(tuned, search, data, which):
    """It is put in `grad_output` or in `x`."""
    if tuned.any_device:
        pytest.skip("ATen's sums may spread it further")
    operator, case = data.draw(search())
    tensors = drawn(operator, case.replace(layout="contiguous"), torch.float32, seed=0)
    tensors[which].view(-1)[data.draw(st.integers(0, tensors[which].numel() - 1))] = math.nan
    if case.options.channels_last:
        tensors[which] = tensors[which].contiguous(memory_format=torch.channels_last)
    on_device = [None if tensor is None else tensor.to(tuned.device) for tensor in tensors]
    actual = results_on(tuned, operator, on_device, case.options)
    expected = results_on(backends.find("reference"), operator, tensors, case.options)
    assert torch.equal(actual[1 - which].isnan().cpu(), expected[1 - which].isnan())


@pytest.mark.accel("cpu")
@pytest.mark.parametrize(
    ("f", "up", "down", "padding", "width"),
    [
        ((4, 4), 1, 1, (2, 1), 192),
        ((4, 4), 1, 1, (2, 1), 1024),
        ((4, 4), 2, 1, (2, 1), 1152),
        ((4, 4), 1, 2, (1, 1), 1024),
        ((12,), 2, 1, (6, 5), 192),
        ((12,), 1, 2, (5, 5), 384),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_output_that_is_written_past_the_caches_equals_that_of_each_plane(
    backend, f, up, down, padding, width, layout
):
    generator = torch.Generator().manual_seed(0)
    f = torch.randint(-3, 4, f, generator=generator).float()
    plane = torch.randint(-3, 4, (1, 1, 70, width), generator=generator).float()
    grad = torch.randint(-3, 4, (1, 1, 70 * up // down, width * up // down), generator=generator).float()
    planes = 2**21 // (plane.nbytes + grad.nbytes) * 16 + 16

    def call(x):
        return accelops.upfirdn2d(x, f, up=up, down=down, padding=padding * 2)

    with backends.using(backend):
        grads, x = (each.expand(1, planes, -1, -1).contiguous(memory_format=layout) for each in (grad, plane))
        actual = results(call, grads, [x])
        expected = results(call, grad, [plane])
    assert all(torch.equal(many, one.expand_as(many)) for many, one in zip(actual, expected, strict=True))
