"""The forms of the CPU's depthwise kernels that depend on a vector's width or on a tensor's size."""

import pytest
import torch
import torch.nn.functional as F
from samples import results

import accelops
from accelops._core import backends
from accelops_backends.cpu import Cpu

EACH_ISA = pytest.mark.parametrize("isa", Cpu().runnable)
DTYPES = torch.float32, torch.bfloat16, torch.float16
LAST, FIRST = torch.channels_last, torch.contiguous_format

FORMS = {  # Each has its extent, window, stride, dilation and memory format.
    "less-than-a-vector": ((2, 5, 6, 17), 5, 1, 1, LAST),
    "pairs-on-a-narrow-map": ((2, 24, 5, 7), 3, 1, 1, LAST),
    "pairs-and-an-odd-vector": ((1, 136, 6, 31), 5, 2, 1, LAST),
    "a-short-last-group": ((1, 65, 1, 3), 3, 1, 1, LAST),
    "runs-of-a-long-row": ((1, 17, 3, 30), (1, 13), 1, 1, LAST),
    "runs-of-a-dilated-row": ((1, 17, 7, 33), 3, 1, 2, LAST),
    "two-planes-and-an-odd-one": ((2, 5, 7, 8), 3, 1, 1, FIRST),
    "two-planes-with-a-stride": ((2, 5, 9, 15), 3, 2, 1, FIRST),
    "half-of-a-second-half": ((1, 3, 4, 11), 3, 1, 1, FIRST),
}


def small_integers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape))).float()


@EACH_ISA
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_exact_on_integers(isa, name):
    extent, window, stride, dilation, layout = FORMS[name]
    channels, window = extent[1], window if isinstance(window, tuple) else (window, window)
    geometry = stride, [side // 2 * dilation for side in window], dilation
    operands = small_integers(*extent), small_integers(channels, 1, *window), small_integers(channels)
    grad = small_integers(*F.conv2d(*operands, *geometry, channels).shape)
    wide = [tensor.double() for tensor in (grad, *operands)]
    expected = results(lambda *each: F.conv2d(*each, *geometry, channels), wide[0], wide[1:])
    for dtype in DTYPES:
        maps = [tensor.to(dtype, memory_format=layout) for tensor in (grad, operands[0])]
        parameters = [tensor.to(dtype) for tensor in operands[1:]]
        with backends.using(Cpu(isa=isa)):
            actual = results(lambda *each: accelops.depthwise_conv2d(*each, *geometry), maps[0], [maps[1], *parameters])
        torch.testing.assert_close(actual, [tensor.to(dtype) for tensor in expected], rtol=0, atol=0)


@EACH_ISA
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_half_value_is_read_in_place_and_rounded_as_torch_does(isa, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 32, 32, 64).permute(0, 3, 1, 2)
    for factor in 1, 1.5, 1.0078125, 3 * 2.0**-11, 255:
        with backends.using(Cpu(isa=isa)):
            actual = accelops.depthwise_conv2d(values, values.new_full((64, 1, 1, 1), factor))
        torch.testing.assert_close(actual, (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_batch_that_is_stored_past_the_cache_equals_its_samples(dtype):
    sample = small_integers(1, 160, 30, 31).to(dtype, memory_format=LAST)
    weight = small_integers(160, 1, 3, 3).to(dtype)
    batch = sample.expand(2**24 // sample.nbytes + 1, -1, -1, -1)

    def convolve(input):
        return results(lambda each: accelops.depthwise_conv2d(each, weight, padding=1), input, [input])

    with backends.using(Cpu()):
        for many, one in zip(convolve(batch), convolve(sample), strict=True):
            assert torch.equal(many, one.expand_as(many))
