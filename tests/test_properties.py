"""Seeded searches over shapes, strides and arguments. `--hypothesis-profile long` searches further."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from samples import assert_agrees

from accelops import _backend
from accelops._arguments import window_output
from accelops._plan import DTYPES
from accelops.ops import _correlation, _dcnv3
from accelops.testing import _inputs
from accelops.testing._parity import _results


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def windows(most_kernel):
    return st.fixed_dictionaries(
        {"kernel_size": pairs(1, most_kernel), "stride": pairs(1, 3), "padding": pairs(0, 4), "dilation": pairs(1, 3)}
    )


def finish(draw, operator, case):
    try:
        window_output(*case.extent[2:], case.options)
    except ValueError:
        assume(False)
    layout = draw(st.sampled_from(["contiguous", "permuted", "sliced", "expanded"]))
    return operator, replace(case, exact=draw(st.booleans()), mixed=draw(st.booleans()), layout=layout)


@st.composite
def correlations(draw):
    extent = draw(st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 14), st.integers(1, 40)))
    window = draw(st.just({}) | st.fixed_dictionaries({"stride": pairs(1, 2)}) | windows(3))
    case = _correlation.case("drawn", extent, patch_size=draw(pairs(1, 9)), dilation_patch=draw(pairs(1, 4)), **window)
    return finish(draw, _correlation.OPERATOR, case)


@st.composite
def deformations(draw):
    groups, window = draw(st.integers(1, 6)), draw(windows(5))
    depth = draw(st.integers(1, 20) | st.integers(21, 130))
    extent = draw(st.integers(1, 2)), groups * depth, draw(st.integers(1, 12)), draw(st.integers(1, 12))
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
    return finish(draw, _dcnv3.OPERATOR, case)


STRATEGIES = {"correlation": correlations(), "dcnv3": deformations()}


@pytest.fixture
def tuned(backend):
    if backend.name == "reference":
        pytest.skip("the reference is what the others are held to")
    return backend


@given(data=st.data(), dtype=st.sampled_from(DTYPES), threads=st.sampled_from([1, 2, 3, 16]))
def test_any_valid_call_agrees_with_float64(tuned, operator, set_threads, data, dtype, threads):
    _, case = data.draw(STRATEGIES[operator.name])

    class Threaded(type(tuned)):
        def run(self, plan, inputs):
            set_threads(threads)
            try:
                return tuned.run(plan, inputs)
            finally:
                set_threads(1)

    assert_agrees(Threaded(), operator, case, dtype)


@given(data=st.data(), dtype=st.sampled_from(DTYPES), poison=st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_non_finite_value_shows_in_what_reads_it_and_nowhere_else(tuned, operator, data, dtype, poison):
    _, case = data.draw(STRATEGIES[operator.name])
    case = replace(case, exact=False, layout="contiguous")
    tensors = _inputs.draw(operator, case, dtype, seed=0)
    names = ["grad_output", *(operand.name for operand in operator.operands)]
    which = data.draw(st.sampled_from([index for index, name in enumerate(names) if name != "offset"]))
    element = data.draw(st.integers(0, tensors[which].numel() - 1))

    def run(backend, value):
        tensors[which].view(-1)[element] = value
        return [t.cpu() for t in _results(backend, operator, [t.to(backend.device) for t in tensors], case.options)]

    reference = _backend.find("reference")
    clean, spoiled = run(tuned, 0), run(tuned, poison)
    # It must show wherever a finite change of the value would, and may show only where it does in the definition.
    must = [low != high for low, high in zip(run(reference, 0), run(reference, 1024), strict=True)]
    may = [~tensor.isfinite() for tensor in run(reference, poison)]
    for before, after, reads, might in zip(clean, spoiled, must, may, strict=True):
        assert not after[reads].isfinite().any()
        torch.testing.assert_close(after[~might], before[~might])


def test_a_nan_that_no_window_reads_reaches_no_gradient(tuned):
    input1, input2 = torch.ones(2, 1, 3, 8, 12, device=tuned.device)
    input1[..., 2] = input2[..., 5, :] = math.nan  # the windows cover 0, 1, 3, 4, 6, 7...
    options = _correlation.Options(kernel_size=(2, 2), patch_size=(1, 1), stride=(3, 3))
    tensors = [input1.new_ones(1, 1, 1, 3, 4), input1, input2]
    assert all(tensor.isfinite().all() for tensor in _results(tuned, _correlation.OPERATOR, tensors, options))
