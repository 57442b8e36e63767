"""The paths of the CPU's correlation and dynamic convolution that depend on a tensor's values or its size."""

import pytest
import torch

import accelops
from accelops._core import backends
from accelops_backends.cpu import Cpu


@pytest.fixture(params=Cpu().runnable, autouse=True)
def _each_instruction_set(request):
    with backends.using(Cpu(isa=request.param)):
        yield


@pytest.mark.parametrize(("first", "second"), [(-56, -56), (-64, -64), (-130, 100), (100, -130)])
@pytest.mark.parametrize("channel", [0, 1, 2])
def test_tiny_bfloat16_products_are_not_flushed_to_zero(first, second, channel):
    maps = torch.ones(2, 1, 3, 12, 20, dtype=torch.bfloat16)
    maps[..., 9, 17] = 0
    maps[0, 0, channel, 9, 17], maps[1, 0, channel, 9, 17] = 2.0**first, -(2.0**second)
    volume = accelops.correlation(*maps, max_displacement=1)
    assert volume[0, 1, 1, 9, 17].item() == -(2.0 ** (first + second))
    assert torch.equal(volume, accelops.correlation(*maps.float(), max_displacement=1).bfloat16())


def test_bfloat16_products_that_cancel_keep_their_subnormal_sum():
    input1 = torch.tensor([1 + 2.0**-7, -1 - 2.0**-6]).view(1, 2, 1, 1) * 2.0**-57
    input2 = torch.tensor([1 + 2.0**-7, 1]).view(1, 2, 1, 1) * 2.0**-57
    assert accelops.correlation(input1.bfloat16(), input2.bfloat16(), max_displacement=0).item() == 2.0**-128


def test_a_sequence_that_is_stored_past_the_cache_equals_its_halves():
    def results(input, weight, grad):
        output = accelops.dynamic_conv1d(input.requires_grad_(), weight.requires_grad_(), padding_l=4)
        return output, *torch.autograd.grad(output, [input, weight], grad)

    generator = torch.Generator().manual_seed(0)
    shapes = (30, 100, 1056), (30, 100, 22, 9), (30, 100, 1056)  # 12.1 MiB of features
    tensors = [torch.randint(-4, 5, shape, generator=generator, dtype=torch.float32) for shape in shapes]
    halves = [results(*half) for half in zip(*(each.chunk(2, 1) for each in tensors), strict=True)]
    for whole, *parts in zip(results(*tensors), *halves, strict=True):
        assert torch.equal(whole, torch.cat(parts, 1))
