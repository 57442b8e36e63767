"""Seeded searches over shapes, strides and arguments. `--hypothesis-profile long` searches further."""

import math
from functools import partial
from typing import get_args

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from samples import assert_agrees, drawn, is_composite, results_on

from accelops._core import backends
from accelops._core.audit import audit as audited
from accelops._core.definition import DTYPES
from accelops.ops import _flows
from accelops.ops._conv2d_gradfix import cases as _conv2d_gradfix
from accelops.ops._correlation import cases as _correlation
from accelops.ops._dcnv3 import cases as _dcnv3
from accelops.ops._dcnv4 import cases as _dcnv4
from accelops.ops._deform_conv2d import cases as _deform_conv2d
from accelops.ops._depthwise_conv2d import cases as _depthwise_conv2d
from accelops.ops._dynamic_conv1d import cases as _dynamic_conv1d
from accelops.ops._flow_lookup import cases as _flow_lookup
from accelops.ops._ms_deform_attn import cases as _ms_deform_attn
from accelops.ops._softsplat import Eps, Mode
from accelops.ops._softsplat import cases as _softsplat
from accelops.testing._parity import determinism


def sizes(most):
    """Often 1, since an axis of that size may have any stride."""
    return st.integers(1, most) | st.integers(1, most) | st.just(1)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def windows(most_kernel):
    return st.fixed_dictionaries(
        {"kernel_size": pairs(1, most_kernel), "stride": pairs(1, 3), "padding": pairs(0, 4), "dilation": pairs(1, 3)}
    )


def finish(draw, operator, case):
    try:
        drawn(operator, case, torch.float64, 0)
    except ValueError:  # an output with no height or width
        assume(False)
    layout = draw(st.sampled_from(["contiguous", "permuted", "sliced", "expanded", "shuffled", "shuffled"]))
    return operator, case.replace(exact=draw(st.booleans()), mixed=draw(st.booleans()), layout=layout)


@st.composite
def correlations(draw):
    extent = draw(st.tuples(st.integers(1, 3), sizes(70), sizes(14), sizes(40)))
    window = draw(st.just({}) | st.fixed_dictionaries({"stride": pairs(1, 2)}) | windows(3))
    case = _correlation.case("drawn", extent, patch_size=draw(pairs(1, 9)), dilation_patch=draw(pairs(1, 4)), **window)
    return finish(draw, _correlation.op, case)


@st.composite
def deformations(draw):
    groups, window = draw(st.integers(1, 6)), draw(windows(5))
    depth = draw(st.integers(1, 20) | st.integers(21, 130))
    extent = draw(st.integers(1, 2)), groups * depth, draw(sizes(12)), draw(sizes(12))
    odd = math.prod(window["kernel_size"]) % 2 and window["kernel_size"] != (1, 1)
    case = _dcnv3.case(
        "drawn",
        extent,
        partial(_dcnv3._draw, sigma=draw(st.sampled_from([0, 0.5, 2, 8]))),
        groups=groups,
        offset_scale=draw(st.sampled_from([1.0, 2.0, 0.5, -1.0, 0.0])),
        remove_center=bool(odd) and draw(st.booleans()),
        **window,
    )
    return finish(draw, _dcnv3.op, case.replace(deterministic=draw(st.booleans())))


@st.composite
def packed_deformations(draw):
    _, case = draw(deformations())
    return _dcnv4.op, _dcnv4.packed(case, padded=case.layout != "expanded" and draw(st.booleans()))


@st.composite
def pyramids(draw):
    levels = draw(st.lists(pairs(1, 9), min_size=1, max_size=5))
    points = [draw(st.integers(1, 5)) for _ in levels]
    depth = draw(st.integers(1, 20) | st.integers(21, 130) | st.just(32))
    shape = draw(st.integers(1, 2)), draw(sizes(70)), draw(st.integers(1, 4)), depth
    operator, case = finish(draw, _ms_deform_attn.op, _ms_deform_attn.case("drawn", shape, levels, points))
    if case.layout != "expanded" and draw(st.booleans()):
        case = case.replace(options=case.options._replace(spatial_shapes=()))
    return operator, case.replace(deterministic=draw(st.booleans()))


@st.composite
def sequences(draw):
    heads = draw(st.integers(1, 5))
    depth = draw(st.integers(1, 20) | st.integers(21, 140) | st.sampled_from([8, 16, 24, 64]))
    taps = draw(st.integers(1, 12) | st.integers(13, 140))
    shape = draw(sizes(20) | st.integers(21, 140)), draw(st.integers(1, 3)), heads * depth, heads
    assume(math.prod(shape[:3]) * taps < 2e6)
    options = {
        "padding_l": st.integers(0, taps - 1),
        "history": st.just(0) | st.integers(0, taps),
        "shared": st.booleans(),
    }
    case = _dynamic_conv1d.case("drawn", shape, taps, **draw(st.fixed_dictionaries(options)))
    return finish(draw, _dynamic_conv1d.op, case)


@st.composite
def depthwise(draw):
    extent = draw(st.tuples(st.integers(1, 3), sizes(45), sizes(20), sizes(34)))
    square = {"kernel_size": st.sampled_from([3, 5, 7]), "stride": st.integers(1, 2), "padding": pairs(0, 3)}
    unstrided = windows(11).map(lambda window: window | {"stride": 1})
    window = draw(windows(3) | windows(11) | unstrided | st.fixed_dictionaries(square))
    if draw(st.booleans()):  # wide maps under a 3x3 window have a kernel of their own
        extent = extent[0], extent[1] % 4 + 1, extent[2], 3 * extent[3] + draw(st.integers(20, 22))
        window = draw(st.fixed_dictionaries({"stride": st.integers(1, 2), "padding": pairs(0, 1)}))
    flags = draw(st.fixed_dictionaries({"bias": st.booleans(), "channels_last": st.booleans()}))
    case = _depthwise_conv2d.case("drawn", extent, multiplier=draw(st.sampled_from([1, 1, 2, 3])), **window, **flags)
    operator, case = finish(draw, _depthwise_conv2d.op, case)
    return operator, case.replace(layout="permuted") if flags["channels_last"] and draw(st.booleans()) else case


@st.composite
def convolutions(draw):
    groups, inputs, outputs = (draw(st.integers(1, most)) for most in (4, 3, 3))
    extent = draw(st.integers(1, 2)), groups * inputs, draw(sizes(9)), draw(sizes(9))
    options = draw(windows(4)) | draw(st.just({}) | st.fixed_dictionaries({"output_padding": pairs(0, 2)}))
    options |= {"transposed": "output_padding" in options, "groups": groups, "bias": draw(st.booleans())}
    case = _conv2d_gradfix.case("drawn", extent, groups * outputs, **options)
    case = case.replace(options=case.options._replace(channels_last=draw(st.booleans())))
    return finish(draw, _conv2d_gradfix.op, case)


def flows():
    kinds = st.sampled_from([_flows.smooth, _flows.rough])
    return st.builds(lambda kind, sigma: partial(kind, sigma=sigma), kinds, st.sampled_from([0, 0.5, 3, 12]))


@st.composite
def lookups(draw):
    channels = draw(st.sampled_from([1, 4, 16, 64]) | sizes(40))
    extent = draw(st.integers(1, 2)), channels, draw(sizes(9)), draw(sizes(19))
    second = draw(st.none() | pairs(1, 12))
    levels = draw(st.integers(1, min(3, min(second or extent[2:]).bit_length())))
    case = _flow_lookup.case("drawn", extent, draw(flows()), second, num_levels=levels, radius=draw(st.integers(0, 5)))
    operator, case = finish(draw, _flow_lookup.op, case.replace(deterministic=draw(st.booleans())))
    return operator, case.replace(exact=case.exact and channels in (1, 4, 16, 64))


@st.composite
def deformable_convolutions(draw):
    groups, offset_groups = draw(st.sampled_from([1, 1, 2, 3])), draw(st.integers(1, 3))
    channels = math.lcm(groups, offset_groups) * draw(sizes(9) | st.sampled_from([8, 16, 33]))
    extent = draw(st.integers(1, 2)), channels, draw(sizes(9)), draw(sizes(12))
    flags = {name: draw(st.booleans()) for name in ("bias", "mask", "open_border", "channels_last")}
    outputs = groups * draw(sizes(3))
    case = _deform_conv2d.case(
        "drawn", extent, outputs, groups=groups, offset_groups=offset_groups, **flags, **draw(windows(3))
    )
    return finish(draw, _deform_conv2d.op, case.replace(deterministic=draw(st.booleans())))


@st.composite
def splats(draw):
    extent = draw(st.integers(1, 2)), draw(sizes(40)), draw(sizes(14)), draw(sizes(40))
    mode, eps = (draw(st.sampled_from(get_args(each))) for each in (Mode, Eps))
    case = _softsplat.case(
        "drawn", extent, draw(flows()), (0.1, 2), mode=mode, eps=eps, channels_last=draw(st.booleans())
    )
    operator, case = finish(draw, _softsplat.op, case.replace(deterministic=draw(st.booleans())))
    return operator, case.replace(exact=case.exact and mode == "sum")


each_search = pytest.mark.parametrize(
    "search",
    [
        *(correlations, deformations, packed_deformations, pyramids, sequences, depthwise, convolutions),
        *(lookups, deformable_convolutions, splats),
    ],
)
COORDINATES = "offset", "offset_mask", "sampling_locations", "shapes", "coords", "flow"


@each_search
@given(data=st.data(), dtype=st.sampled_from(DTYPES), threads=st.sampled_from([1, 2, 3, 16]))
def test_any_valid_call_agrees_with_float64(tuned, search, set_threads, data, dtype, threads):
    operator, case = data.draw(search())

    class Threaded(type(tuned)):
        def run(self, plan, inputs):
            set_threads(threads)
            try:
                return tuned.run(plan, inputs)
            finally:
                set_threads(1)

    assert_agrees(Threaded(), operator, case, dtype)


@each_search
@given(data=st.data(), dtype=st.sampled_from(DTYPES), poison=st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_non_finite_value_shows_in_what_reads_it_and_nowhere_else(tuned, search, data, dtype, poison):
    operator, case = data.draw(search())
    case = case.replace(exact=False, layout="contiguous")
    tensors = drawn(operator, case, dtype, seed=0)
    names = ["grad_output", *(operand.name for operand in operator.operands)]
    present = [index for index, tensor in enumerate(tensors) if tensor is not None]
    which = data.draw(st.sampled_from([index for index in present if names[index] not in COORDINATES]))
    element = data.draw(st.integers(0, tensors[which].numel() - 1))

    def on(device):
        return [None if tensor is None else tensor.to(device) for tensor in tensors]

    def run(backend, value):
        tensors[which].view(-1)[element] = value
        return [t.cpu() for t in results_on(backend, operator, on(backend.device), case.options)]

    reference = backends.find("reference")
    with audited() as audit, determinism(case.deterministic):
        clean, spoiled = run(tuned, 0), run(tuned, poison)
    # It must show wherever a finite change of the value would, and may show only where it does in the definition.
    must = [low != high for low, high in zip(run(reference, 0), run(reference, 1024), strict=True)]
    may = [~tensor.isfinite() for tensor in run(reference, poison)]
    if names[which] == "metric":  # The definition itself can stay finite, since exp(-inf) and 1/inf are zero.
        must = [reads & might for reads, might in zip(must, may, strict=True)]
    if (
        is_composite(operator) or ":vendor_" in audit.kernels[0] or tuned.any_device
    ):  # ATen's sums may spread it further
        may = [torch.ones_like(each) for each in may]
    elif (operator.name, names[which]) == ("depthwise_conv2d", "weight"):  # times the padding of `grad_output`
        may[1][:, element // tensors[which][0].numel() * case.extent.channels // len(tensors[which])] = True
    elif (operator.name, names[which]) == ("flow_lookup", "grad_output"):  # times a sample of the padding
        sample, _, row, column = torch.unravel_index(torch.tensor(element), tensors[0].shape)
        may[3][sample, :, row, column] = True
    for before, after, reads, might in zip(clean, spoiled, must, may, strict=True):
        assert not after[reads].isfinite().any()
        torch.testing.assert_close(after[~might], before[~might])


@pytest.mark.accel("cpu", "cuda*", "rocm*")
def test_a_nan_that_no_window_reads_reaches_no_gradient(tuned):
    input1, input2 = torch.ones(2, 1, 3, 8, 12, device=tuned.device)
    input1[..., 2] = input2[..., 5, :] = math.nan  # the windows cover 0, 1, 3, 4, 6, 7...
    options = _correlation.Options(kernel_size=(2, 2), patch_size=(1, 1), stride=(3, 3))
    tensors = [input1.new_ones(1, 1, 1, 3, 4), input1, input2]
    assert all(tensor.isfinite().all() for tensor in results_on(tuned, _correlation.op, tensors, options))
